"""A script's batch, and the pieces that can be cut from it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moro_core.model.inputs import IGNORED
from moro_core.run.events import ClampMode

_SAMPLES_PROBED = 6


class Span(NamedTuple):
    """A sample, or one window of it."""

    place: int  # of the sample in its batch
    start: int
    end: int
    first_target: int
    target_tokens: int


class ScriptBatch:
    """Tensors, in any nest of tuples, lists and dicts, whose first dimension is that of the samples."""

    is_text = is_joined = False

    def __init__(self, content: Any) -> None:
        self.content = content
        sizes = {len(array) for array in _arrays(content)}
        self.is_divisible = len(sizes) == 1 and 0 not in sizes
        self.samples = self._find_samples(sizes.pop()) if self.is_divisible else [Span(0, 0, 1, 0, 1)]

    def piece(self, spans: Sequence[Span]) -> Any:
        """`spans` are in the batch's order."""
        if spans == self.samples:
            return copy.copy(self.content) if isinstance(self.content, Mapping) else self.content  # keys get popped
        return self.cut(spans)

    def cut(self, spans: Sequence[Span]) -> Any:
        return select(self.content, [span.place for span in spans], len(self.samples))

    def windows(self, sample: Span, length: int, mode: ClampMode) -> list[Span]:
        return [sample]

    @cached_property
    def classes(self) -> int:
        """How many different labels a probe of it would meet."""
        return min(_SAMPLES_PROBED, len(self._one_of_each_kind(by_padding=False)))

    def probes(self) -> list[Span]:
        """A few that differ in their class, or else in their padding."""
        distinct = (*self._one_of_each_kind(by_padding=False), *self._one_of_each_kind(by_padding=True))
        return [each for each in dict.fromkeys([*distinct, *self.samples]) if each.target_tokens][:_SAMPLES_PROBED]

    def _one_of_each_kind(self, *, by_padding: bool) -> list[Span]:
        arrays = [torch.as_tensor(each) for each in _arrays(self.content) if _is_integer(each)]
        rows = [each.reshape(len(each), -1) for each in arrays if (each.ndim > 1) == by_padding and each.numel()]
        marks = [((each == each[:, -1:]).sum(1) if by_padding else each[:, 0]).tolist() for each in rows]
        return list({tuple(mark[sample.place] for mark in marks): sample for sample in self.samples}.values())

    def _find_samples(self, size: int) -> list[Span]:
        fields = self.content if isinstance(self.content, Mapping) else {}
        ids, labels = fields.get("input_ids"), fields.get("labels")
        length = ids.shape[1] if isinstance(ids, Tensor) and ids.ndim == 2 else 1
        targets = [1] * size
        if isinstance(labels, Tensor) and labels.ndim > 1 and _is_integer(labels):
            targets = (labels != IGNORED).flatten(1).sum(1).tolist()
        return [Span(place, 0, length, 0, count) for place, count in enumerate(targets)]


def select(value: Any, rows: list[int], size: int) -> Any:
    """Those rows of everything in `value` that has `size` of them."""
    if isinstance(value, Tensor | np.ndarray):
        return value[rows] if value.ndim else value
    if isinstance(value, Mapping):
        return like(value, {name: select(part, rows, size) for name, part in value.items()})
    if not isinstance(value, list | tuple):
        return value
    is_by_row = len(value) == size and next(_arrays(value), None) is None
    parts = [value[row] for row in rows] if is_by_row else [select(part, rows, size) for part in value]
    return getattr(value, "_make", type(value))(parts)


def like(mapping: Any, fields: dict[str, Any]) -> Any:
    """A mapping of the same type, such as transformers' `BatchEncoding`."""
    result = copy.copy(mapping)
    for name, value in fields.items():
        result[name] = value
    return result


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        yield from [value] * bool(value.ndim)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)


def _is_integer(array: Any) -> bool:
    if isinstance(array, Tensor):
        return not (array.is_floating_point() or array.is_complex())
    return bool(array.dtype.kind == "i")
