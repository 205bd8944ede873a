"""The fast paths, and the models and devices that each is for."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from moro_core.config.settings import Settings
from moro_core.model.fast import fused, products
from moro_core.model.inputs import Packer, Packing
from moro_core.model.language_model import LanguageModel
from moro_core.model.loss import has_a_plain_loss, positions_per_chunk

_OWN_LOSS = "This model has a loss of its own, which needs more memory on long samples"
_PADDED = "Rows are sorted by length and padded, not packed"


@dataclass(frozen=True)
class FastPath:
    without: str  # what the user is told if it fails its check
    apply: Callable[[ExitStack], None]  # the stack gets what undoes it


def candidates(model: LanguageModel, settings: Settings, device_type: str) -> tuple[list[FastPath], list[str]]:
    """Return the fast paths that might work here, and a notice for each important one that cannot."""
    paths, notices = [], []
    if has_a_plain_loss(model.inner, model.device):
        paths.append(FastPath(_OWN_LOSS, partial(_chunk_the_loss, model, device_type)))
    else:
        notices.append(_OWN_LOSS)
    if model.inner.config._attn_implementation != "sdpa" or not model.inner._supports_attention_backend:
        notices.append(f"{_PADDED} (this model has an attention of its own)")
    elif why := _cannot_pack(model, settings, device_type):
        notices.append(f"{_PADDED} ({why})")
        paths.append(FastPath("Padded rows are given a mask", partial(_pack_rows, model, "not_at_all")))
    else:
        packing: Packing = "in_one_kernel" if model.device.type == "cuda" else "row_by_row"
        paths.append(FastPath(_PADDED, partial(_pack_rows, model, packing)))
    multiply = products.fastest(model.dtype, device_type)
    for without, forward_for in (
        ("Linear layers use PyTorch's usual products", partial(products.linear_forward, multiply)),
        ("The adapter is computed by peft", partial(fused.lora_forward, multiply)),
        ("The feed-forward layers keep all their activations", partial(fused.gated_forward, multiply)),
        ("The norms are computed by the model", fused.norm_forward),
    ):
        if forwards := [(layer, forward) for layer in model.inner.modules() if (forward := forward_for(layer))]:
            paths.append(FastPath(without, partial(_replace_forwards, forwards)))
    return paths, notices


def _cannot_pack(model: LanguageModel, settings: Settings, device_type: str) -> str | None:
    if getattr(model.inner.config.get_text_config(), "attn_temperature_tuning", False):
        return "this model's attention depends on a token's place in the packed row"
    if device_type == "cpu":
        return None
    if device_type != "cuda" or not find_spec("torch.nn.attention.varlen"):
        return "this PyTorch has no variable-length attention for the device"
    if model.dtype == torch.float32 or settings.training.deterministic:
        return "variable-length attention needs half precision, and is not deterministic"
    return None


def _chunk_the_loss(model: LanguageModel, device_type: str, undo: ExitStack) -> None:
    model.chunk_the_loss(positions_per_chunk(len(model.inner.get_output_embeddings().weight), device_type))
    undo.callback(model.chunk_the_loss, None)


def _pack_rows(model: LanguageModel, packing: Packing, undo: ExitStack) -> None:
    model.pack_rows(Packer(model.inner, packing))
    undo.callback(model.pack_rows, None)


def _replace_forwards(forwards: Iterable[tuple[nn.Module, Any]], undo: ExitStack) -> None:
    for layer, forward in forwards:
        layer.forward = forward
        undo.callback(delattr, layer, "forward")
