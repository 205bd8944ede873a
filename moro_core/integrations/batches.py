"""A script's batch, and the pieces that can be cut from it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moro_core.model.inputs import IGNORED
from moro_core.run.events import ClampMode

_SAMPLES_PROBED = 8


class Span(NamedTuple):
    """A sample, or one window of it."""

    place: int  # of the sample in its batch
    start: int
    end: int
    first_target: int
    target_tokens: int


class ScriptBatch:
    """Tensors, in any nest of tuples, lists and dicts, whose first dimension is that of the samples."""

    is_text = is_packed = False

    def __init__(self, content: Any) -> None:
        self.content = content
        sizes = {len(array) for array in _arrays(content)}
        self.is_divisible = len(sizes) == 1 and 0 not in sizes
        self.samples = self._find_samples(sizes.pop()) if self.is_divisible else [Span(0, 0, 1, 0, 1)]

    def piece(self, spans: Sequence[Span]) -> Any:
        """`spans` are in the batch's order."""
        if spans == self.samples:
            given, self.content = self.content, _cloned(self.content)  # a loss may change its batch in place
            return given
        return self.cut(spans)

    def cut(self, spans: Sequence[Span]) -> Any:
        return select(self.content, [span.place for span in spans], len(self.samples))

    def windows(self, sample: Span, length: int, mode: ClampMode) -> list[Span]:
        return [sample]

    def probes(self) -> list[Span]:
        """A few that a loss is most likely to weigh differently: by a class, an ignored label, a mask or padding."""
        arrays = sorted((each for each in _arrays(self.content) if isinstance(each, Tensor)), key=Tensor.numel)
        marks = [_marks(each) for each in arrays if each.numel()]
        extremes = [each.index(pick(each)) for each in marks if min(each) != max(each) for pick in (min, max)]
        of_each_kind = {mark: place for each in marks[:1] for place, mark in enumerate(each)}.values()
        places = dict.fromkeys([*extremes, *of_each_kind, *range(len(self.samples))])
        return [self.samples[place] for place in places][:_SAMPLES_PROBED]

    def _find_samples(self, size: int) -> list[Span]:
        fields = self.content if isinstance(self.content, Mapping) else {}
        ids, named = fields.get("input_ids"), fields.get("labels")
        length = ids.shape[1] if isinstance(ids, Tensor) and ids.ndim == 2 else 1
        tensors = (each for each in _arrays(self.content) if isinstance(each, Tensor) and each.dtype == torch.long)
        labels = next((each for each in tensors if each is named or bool((each == IGNORED).any())), None)
        targets = [] if labels is None else (labels != IGNORED).reshape(size, -1).sum(1).tolist()
        return [Span(place, 0, length, 0, count) for place, count in enumerate(targets if any(targets) else [1] * size)]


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


def _cloned(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value.clone() if isinstance(value, Tensor) else value.copy()
    if isinstance(value, Mapping):
        return like(value, {name: _cloned(part) for name, part in value.items()})
    return getattr(value, "_make", type(value))(map(_cloned, value)) if isinstance(value, list | tuple) else value


def _marks(tensor: Tensor) -> list[int]:
    """For each row: its class, or how much of it is padding, or else how much is zero or missing."""
    rows = tensor.reshape(len(tensor), -1)
    if rows.is_floating_point() or rows.is_complex() or rows.dtype == torch.bool:
        return ((rows == 0) | rows.isnan()).sum(1).tolist()
    return (rows[:, 0] if rows.shape[1] == 1 else (rows == rows[:, -1:]).sum(1)).tolist()
