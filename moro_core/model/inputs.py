"""Rows as a model's inputs: padded to the longest, or packed end to end."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moro_core.data.samples import Sample

IGNORED = -100
_ROW_BY_ROW, _IN_ONE_KERNEL = "moro_row_by_row", "moro_variable_length"
Packing = Literal["row_by_row", "in_one_kernel", "not_at_all"]
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size")


def padded(rows: Sequence[Sample]) -> dict[str, Any]:
    """Pad rows to the longest. Padding is told by position, since the pad token is often the end token."""
    shape = len(rows), max(map(len, rows))
    ids, labels, mask = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64), np.zeros(shape, np.int64)
    for position, row in enumerate(rows):
        ids[position] = row.ids[-1]
        ids[position, : len(row)] = row.ids
        labels[position, : len(row)] = np.where(row.targets, row.ids, IGNORED)
        mask[position, : len(row)] = 1
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}


class Packer:
    """Packs rows into one long sequence, in which each row attends only to itself. The model must use SDPA.

    Rows that are not packed still do without a mask, for which transformers would wait for the GPU."""

    def __init__(self, model: Any, packing: Packing) -> None:
        self._config, self.packs = model.config.get_text_config(), packing != "not_at_all"
        self._attention = _IN_ONE_KERNEL if packing == "in_one_kernel" else _ROW_BY_ROW
        windows = (getattr(self._config, name, None) for name in _WINDOWS)
        self.longest_row: float = min(
            (each for each in windows if isinstance(each, int) and each > 0), default=math.inf
        )

    def inputs(self, rows: Sequence[Sample]) -> dict[str, Any]:
        """Return the model's inputs for some rows.

        The choice of attention holds until the next call, since the backward pass may run the layers again.
        """
        lengths = [len(row) for row in rows]
        if max(lengths) > self.longest_row:  # only the model knows the mask of its window
            self.leave()
            return padded(rows)
        self._config._attn_implementation = self._attention  # under a name of ours, transformers builds no mask
        if not self.packs:
            inputs = padded(rows)
            return {"input_ids": inputs["input_ids"], "labels": inputs["labels"], "row_lengths": [max(lengths)]}
        ids = np.concatenate([row.ids for row in rows]).astype(np.int64)[None]
        return {
            "input_ids": ids,
            "labels": np.where(np.concatenate([row.targets for row in rows]), ids, IGNORED),
            "position_ids": np.concatenate([np.arange(length) for length in lengths])[None],
            "row_lengths": lengths,
            "row_bounds": np.cumsum([0, *lengths], dtype=np.int32),
        }

    def leave(self) -> None:
        self._config._attn_implementation = "sdpa"


def _refuse(mask: Any) -> None:
    """Refuse a mask of the model's own, since it may hide nothing on rows as short as the probe's."""
    if mask is not None:
        raise ValueError("this model makes a mask of its own")


def _attend_row_by_row(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    _refuse(attention_mask)
    if len(lengths := options["row_lengths"]) == 1:
        return sdpa_attention_forward(layer, query, key, value, None, **options)[0], None
    rows = zip(*(each.split(lengths, dim=2) for each in (query, key, value)), strict=True)
    return torch.cat([sdpa_attention_forward(layer, *row, None, **options)[0] for row in rows], dim=1), None


def _attend_in_one_kernel(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    from torch.nn.attention import varlen

    _refuse(attention_mask)
    if options.get("dropout"):  # which the kernel lacks
        return _attend_row_by_row(layer, query, key, value, **options)
    query, key, value = (each[0].transpose(0, 1).to(value.dtype) for each in (query, key, value))
    bounds, longest = options["row_bounds"], max(options["row_lengths"])
    causal, is_grouped = (-1, 0), query.shape[1] != key.shape[1]
    attended: Any = varlen.varlen_attn(
        query, key, value, bounds, bounds, longest, longest,
        scale=options.get("scaling"), window_size=causal, enable_gqa=is_grouped,
    )  # fmt: skip
    return attended[None], None


transformers.AttentionInterface.register(_ROW_BY_ROW, _attend_row_by_row)
transformers.AttentionInterface.register(_IN_ONE_KERNEL, _attend_in_one_kernel)
