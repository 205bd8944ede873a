"""Rows as a model's inputs: padded to the longest, or packed end to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moro_core.data.samples import Sample
from moro_core.model.attention import IN_ONE_KERNEL, ROW_BY_ROW, Layout

IGNORED = -100
Packing = Literal["row_by_row", "in_one_kernel", "not_at_all"]
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")


@dataclass(frozen=True)
class Inputs:
    """What a model is called with, and what it has to predict."""

    arguments: dict[str, Any]
    positions: Tensor  # those of the flattened input that predict a target
    targets: Tensor

    @classmethod
    def of(cls, ids: NDArray[Any], next_labels: NDArray[Any], device: torch.device, **arguments: Any) -> "Inputs":
        positions = np.flatnonzero(next_labels != IGNORED)
        arguments |= {"input_ids": _on(device, ids), "use_cache": False}
        return cls(arguments, _on(device, positions), _on(device, next_labels.flatten()[positions]))


@dataclass(frozen=True, eq=False)
class Branch(Sample):
    """A whole row that begins as the row before it does. If the two are packed, that beginning is computed once."""

    shared: int  # tokens, none of which predicts a target


def shared_tokens(one: Sample, other: Sample) -> int:
    """Return how many tokens two rows begin with alike, up to the first that predicts a target in either."""
    most = max(0, int(min(one.targets.argmax(), other.targets.argmax())) - 1)
    differs = one.ids[:most] != other.ids[:most]
    return int(differs.argmax()) if differs.any() else most


def padded(rows: Sequence[Sample]) -> dict[str, NDArray[np.int64]]:
    """Pad rows to the longest. Padding is told by position, since the pad token is often the end token."""
    shape = len(rows), max(map(len, rows))
    ids, labels, mask = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64), np.zeros(shape, np.int64)
    for position, row in enumerate(rows):
        ids[position] = row.ids[-1]
        ids[position, : len(row)] = row.ids
        labels[position, : len(row)] = _labels(row)
        mask[position, : len(row)] = 1
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}


def padded_inputs(rows: Sequence[Sample], device: torch.device, *, with_mask: bool, **arguments: Any) -> Inputs:
    """Return the inputs for padded rows. Only a loss that counts every token needs a mask for padding on the right."""
    batch = padded(rows)
    if with_mask:
        arguments["attention_mask"] = _on(device, batch["attention_mask"])
    return Inputs.of(batch["input_ids"], np.roll(batch["labels"], -1, axis=1), device, **arguments)


class Packer:
    """Packs rows into one long sequence, in which each row attends only to itself. The model must use SDPA.

    Rows that are not packed still do without a mask, for which transformers would wait for the GPU.
    """

    def __init__(self, model: Any, packing: Packing) -> None:
        self._config, self.packs = model.config.get_text_config(), packing != "not_at_all"
        self._attention = IN_ONE_KERNEL if packing == "in_one_kernel" else ROW_BY_ROW
        self.longest_row = _longest_without_a_window(self._config)

    def enter(self) -> None:
        """Switch to an attention that takes a `Layout`. Under a name of ours, transformers builds no mask."""
        self._config._attn_implementation = self._attention

    def leave(self) -> None:
        """Switch back to the model's own attention."""
        self._config._attn_implementation = "sdpa"

    def inputs(self, rows: Sequence[Sample], start: int, ends: Sequence[int], device: torch.device) -> Inputs:
        """Return the inputs for each row's tokens from `start` to its end. Rows that are not packed stay whole."""
        if not self.packs:
            return padded_inputs(rows, device, with_mask=False, moro_layout=Layout([max(map(len, rows))]))
        borrowed = [row.shared if isinstance(row, Branch) else 0 for row in rows]
        spans = [(row, np.arange(start + shared, end)) for row, shared, end in zip(rows, borrowed, ends, strict=True)]
        ids = np.concatenate([row.ids[own] for row, own in spans], dtype=np.int64)
        next_labels = np.concatenate([np.roll(_labels(row), -1)[own] for row, own in spans], dtype=np.int64)
        positions = np.concatenate([own for _, own in spans])
        layout = Layout([len(own) for _, own in spans], start, borrowed=borrowed if any(borrowed) else ())
        if self._attention == IN_ONE_KERNEL:
            add_bounds(layout, device)
        return Inputs.of(ids[None], next_labels, device, position_ids=_on(device, positions[None]), moro_layout=layout)


def add_bounds(layout: Layout, device: torch.device) -> None:
    """Add to a layout what the variable-length kernel needs."""
    bounds, prefix = np.cumsum([0, *layout.lengths], dtype=np.int32), layout.prefix_length
    layout.query_bounds = layout.key_bounds = _on(device, bounds)
    if prefix:
        layout.key_bounds = _on(device, bounds + prefix * np.arange(len(bounds), dtype=np.int32))
    if layout.borrowed:
        layout.key_bounds = _on(device, bounds + np.cumsum([0, *layout.borrowed], dtype=np.int32))
        rows = np.split(np.arange(bounds[-1]), bounds[1:-1])
        for place, tokens in enumerate(layout.borrowed):
            rows[place] = np.concatenate([rows[place - 1][:tokens], rows[place]])
        layout.key_order = _on(device, np.concatenate(rows))
    if prefix and len(layout.lengths) > 1:
        rows = np.split(prefix + np.arange(bounds[-1]), bounds[1:-1])
        layout.key_order = _on(device, np.concatenate([part for row in rows for part in (np.arange(prefix), row)]))


def _longest_without_a_window(config: Any) -> float:
    """Return the length beyond which only the model knows a row's mask, or changes its rotary frequencies."""
    limits = [getattr(config, name, None) for name in _WINDOWS]
    if (rotary := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        limits.append(rotary.get("original_max_position_embeddings"))
    return min((each for each in limits if isinstance(each, int) and each > 0), default=math.inf)


def _labels(row: Sample) -> NDArray[np.int32]:
    return np.where(row.targets, row.ids, IGNORED)


def _on(device: torch.device, array: NDArray[Any]) -> Tensor:
    """Copy an array to a device. From pinned memory, a copy does not wait for the work that is queued on a GPU."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
