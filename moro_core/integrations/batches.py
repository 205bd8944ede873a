"""A script's batch, and the micro-batches that can be cut from it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moro_core.data.samples import windows
from moro_core.model.inputs import IGNORED
from moro_core.run.events import ClampMode

_SAMPLES_PROBED = 8
_BOUNDS, _LONGEST = {"cu_seq_lens_q", "cu_seq_lens_k"}, {"max_length_q", "max_length_k"}
_TOKEN_IDS = ("input_ids", "prompt_ids", "completion_ids")
_PROBE_LENGTHS = (24, 6, 15)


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

    def micro_batch(self, spans: Sequence[Span]) -> Any:
        """Return what the script's loss is given for some spans, which are in the batch's order."""
        if spans == self.samples:
            given, self.content = self.content, _cloned(self.content)  # a loss may change its batch in place
            return given
        return self.cut(spans)

    def cut(self, spans: Sequence[Span]) -> Any:
        return _select(self.content, [span.place for span in spans], len(self.samples))

    def windows(self, sample: Span, length: int, mode: ClampMode) -> list[Span]:
        return [sample]

    def probes(self) -> list[Span]:
        """Return a few samples that a loss is likely to weigh differently: by class, ignored label, mask or padding."""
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


class CoupledBatch(ScriptBatch):
    """A batch of sequences that is never cut, such as DPO's, whose first half belongs to its second."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content, self.is_divisible = content, True
        ids = [content[name] for name in _TOKEN_IDS if name in content]
        self.samples = [Span(place, 0, sum(each.shape[1] for each in ids), 0, 1) for place in range(len(ids[0]))]

    @staticmethod
    def can_read(content: Any) -> bool:
        ids = [content[name] for name in _TOKEN_IDS if name in content] if isinstance(content, Mapping) else []
        return bool(ids) and all(isinstance(each, Tensor) and each.ndim == 2 for each in ids)


def _select(value: Any, rows: list[int], size: int) -> Any:
    """Return those rows of everything in `value` that has `size` of them."""
    if isinstance(value, Tensor | np.ndarray):
        return value[rows] if value.ndim else value
    if isinstance(value, Mapping):
        return _like(value, {name: _select(part, rows, size) for name, part in value.items()})
    if not isinstance(value, list | tuple):
        return value
    is_by_row = len(value) == size and next(_arrays(value), None) is None
    parts = [value[row] for row in rows] if is_by_row else [_select(part, rows, size) for part in value]
    return getattr(value, "_make", type(value))(parts)


def _like(mapping: Any, fields: dict[str, Any]) -> Any:
    """Return a mapping of the same type with other fields. It may be transformers' `BatchEncoding`."""
    result = copy.copy(mapping)
    for name, value in fields.items():
        result[name] = value
    return result


def _arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor | np.ndarray):
        if value.ndim:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _arrays(part)


def _cloned(value: Any) -> Any:
    if isinstance(value, Tensor | np.ndarray):
        return value.clone() if isinstance(value, Tensor) else value.copy()
    if isinstance(value, Mapping):
        return _like(value, {name: _cloned(part) for name, part in value.items()})
    return getattr(value, "_make", type(value))(map(_cloned, value)) if isinstance(value, list | tuple) else value


def _marks(tensor: Tensor) -> list[int]:
    """Return for each row its class, or how much of it is padding, or else how much is zero or missing."""
    rows = tensor.reshape(len(tensor), -1)
    if rows.is_floating_point() or rows.is_complex() or rows.dtype == torch.bool:
        return ((rows == 0) | rows.isnan()).sum(1).tolist()
    return (rows[:, 0] if rows.shape[1] == 1 else (rows == rows[:, -1:]).sum(1)).tolist()


class TextBatch(ScriptBatch):
    """A causal language model's batch. Its micro-batches lose their padding, and a sample can be cut into windows."""

    is_text = is_divisible = True

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content, self._shape = content, content["input_ids"].shape
        self._targets = content["labels"].cpu() != IGNORED
        self.is_packed = _is_packed(content, self._targets)
        self._extents = self._packed_extents() if self.is_packed else self._padded_extents()  # row, start and end
        self.samples = [self._span(place, 0, end - start, 1) for place, (_, start, end) in enumerate(self._extents)]

    @staticmethod
    def can_read(content: Any) -> bool:
        """Return whether a batch is plain text: no images, no mask with more dimensions, no shifted labels."""
        if not isinstance(content, Mapping) or "shift_labels" in content:
            return False
        shapes = {name: value.shape for name, value in content.items() if isinstance(value, Tensor) and value.ndim}
        if len(shape := shapes.get("input_ids", ())) != 2 or 0 in shape or shapes.get("labels") != shape:
            return False
        return all(each in (shape, shape[:1]) for name, each in shapes.items() if name not in _BOUNDS)

    def cut(self, spans: Sequence[Span]) -> Any:
        rows, lengths = [self._extents[span.place][0] for span in spans], [span.end - span.start for span in spans]
        fields: dict[str, Any] = {}
        for name, value in self.content.items():
            if name in _BOUNDS:
                fields[name] = torch.tensor([0, *lengths]).cumsum(0).to(value)
            elif name in _LONGEST:
                fields[name] = max(lengths)
            elif isinstance(value, Tensor) and value.shape == self._shape:
                parts = [self._tokens(name, span, number) for number, span in enumerate(spans)]
                padding = IGNORED if name == "labels" else 0
                fields[name] = torch.cat(parts)[None] if self.is_packed else pad_sequence(parts, True, padding)
            else:
                fields[name] = _select(value, rows[:1] if self.is_packed else rows, self._shape[0])
        return _like(self.content, fields)

    def windows(self, sample: Span, length: int, mode: ClampMode) -> list[Span]:
        spans = (self._span(sample.place, *window) for window in windows(sample.end, length, mode))
        return [span for span in spans if span.target_tokens]

    def probes(self) -> list[Span]:
        """Return a few short spans, which fit in memory and have different numbers of targets."""
        spans, usable = [], (sample for sample in self.samples if sample.target_tokens)
        for sample, length in zip(islice(cycle(usable), len(_PROBE_LENGTHS)), _PROBE_LENGTHS, strict=False):
            row, offset, end = self._extents[sample.place]
            end = int(self._targets[row, offset:end].nonzero()[-1]) + 1
            spans.append(self._span(sample.place, start := max(0, end - length), end, start + 1))
        return spans

    def ids_of(self, sample: Span) -> list[int]:
        ids = self._tokens("input_ids", sample, 0)
        if self.content.get("attention_mask") is not None:
            ids = ids[self._tokens("attention_mask", sample, 0).bool()]
        return ids.tolist()

    def _span(self, place: int, start: int, end: int, first_target: int) -> Span:
        row, offset, _ = self._extents[place]
        return Span(
            place, start, end, first_target, int(self._targets[row, offset + first_target : offset + end].sum())
        )

    def _tokens(self, name: str, span: Span, number: int) -> Tensor:
        row, offset, _ = self._extents[span.place]
        part: Tensor = self.content[name][row, offset + span.start : offset + span.end].clone()
        if name == "labels":
            part[: span.first_target - span.start] = IGNORED
        elif name == "position_ids" and span.start:
            part = (part - part[0]).clamp(min=0)
        elif name == "seq_idx":
            part.fill_(number if self.is_packed else 0)
        return part

    def _padded_extents(self) -> list[tuple[int, int, int]]:
        """Return each row without its padding on the right. That on the left stays, since it may count as positions."""
        mask = self.content.get("attention_mask")
        in_use = torch.ones_like(self._targets) if mask is None else mask.cpu().bool() | self._targets
        ends = (in_use * torch.arange(1, self._shape[1] + 1)).amax(1).clamp(min=1)
        return [(row, 0, end) for row, end in enumerate(ends.tolist())]

    def _packed_extents(self) -> list[tuple[int, int, int]]:
        starts = ((row == 0).nonzero().flatten().tolist() for row in self.content["position_ids"])
        return [(row, *ends) for row, each in enumerate(starts) for ends in pairwise([*each, self._shape[1]])]


def _is_packed(content: Mapping[str, Any], targets: Tensor) -> bool:
    """Return whether a sample begins wherever the position is 0, and none is predicted from another."""
    if content.get("attention_mask") is not None or not isinstance(positions := content.get("position_ids"), Tensor):
        return False
    starts = positions.cpu() == 0
    return starts.shape == targets.shape and bool(starts[:, 0].all()) and not (starts & targets)[:, 1:].any()
