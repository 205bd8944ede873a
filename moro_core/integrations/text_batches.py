"""A causal language model's batch. Its pieces lose their padding, and a long sample can be cut into windows."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moro_core.data.samples import windows
from moro_core.integrations.batches import ScriptBatch, Span, like, select
from moro_core.model.inputs import IGNORED
from moro_core.run.events import ClampMode

_BOUNDS, _LONGEST = {"cu_seq_lens_q", "cu_seq_lens_k"}, {"max_length_q", "max_length_k"}
_PROBE_LENGTHS = (24, 6, 15)


class TextBatch(ScriptBatch):
    is_text = is_divisible = True

    def __init__(self, content: Mapping[str, Any]) -> None:
        self.content, self._shape = content, content["input_ids"].shape
        self._targets = content["labels"].cpu() != IGNORED
        self.is_packed = _is_packed(content, self._targets)
        self._extents = self._packed_extents() if self.is_packed else self._padded_extents()  # row, start and end
        self.samples = [self._span(place, 0, end - start, 1) for place, (_, start, end) in enumerate(self._extents)]

    @staticmethod
    def can_read(content: Any) -> bool:
        """Not if it has images, a mask with more dimensions, or labels that are shifted already."""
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
                fields[name] = select(value, rows[:1] if self.is_packed else rows, self._shape[0])
        return like(self.content, fields)

    def windows(self, sample: Span, length: int, mode: ClampMode) -> list[Span]:
        spans = (self._span(sample.place, *window) for window in windows(sample.end, length, mode))
        return [span for span in spans if span.target_tokens]

    def probes(self) -> list[Span]:
        """Short, so that they fit, and with different numbers of targets."""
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
        """Padding on the left stays, since it may count as positions."""
        mask = self.content.get("attention_mask")
        in_use = torch.ones_like(self._targets) if mask is None else mask.cpu().bool() | self._targets
        ends = (in_use * torch.arange(1, self._shape[1] + 1)).amax(1).clamp(min=1)
        return [(row, 0, end) for row, end in enumerate(ends.tolist())]

    def _packed_extents(self) -> list[tuple[int, int, int]]:
        starts = ((row == 0).nonzero().flatten().tolist() for row in self.content["position_ids"])
        return [(row, *ends) for row, each in enumerate(starts) for ends in pairwise([*each, self._shape[1]])]


def _is_packed(content: Mapping[str, Any], targets: Tensor) -> bool:
    """Packed, or free of padding: a sample begins wherever the position is 0, and none is predicted from another."""
    if content.get("attention_mask") is not None or not isinstance(positions := content.get("position_ids"), Tensor):
        return False
    starts = positions.cpu() == 0
    return starts.shape == targets.shape and bool(starts[:, 0].all()) and not (starts & targets)[:, 1:].any()
