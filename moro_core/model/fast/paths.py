"""The fast paths, and the models and devices that each is for."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama import modeling_llama

from moro_core.config.settings import Settings
from moro_core.model.attention import why_no_variable_length_kernel
from moro_core.model.fast import fused, products
from moro_core.model.inputs import Packer, Packing
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import decoder_of, layers_of, mixes_tokens_outside_attention, vocabulary_size_of
from moro_core.model.loss import ChunkedLoss, cross_entropy, has_a_plain_loss, positions_per_chunk

ForwardFor = Callable[[Any], fused.Forward | None]
_OWN_LOSS = "This model has a loss of its own, which needs more memory on long samples"
_PADDED = "Rows are sorted by length and padded, not packed"
_ROW_BY_ROW = "Packed rows attend one after another"
_NO_LIGER = "For fused kernels, which are faster, install moro with its extra: pip install '.[kernels]'"


@dataclass(frozen=True)
class FastPath:
    name: str
    without: str  # what the user is told if it fails its check
    apply: Callable[[ExitStack], None]  # the stack gets what undoes it
    fallback: "FastPath | None" = None  # to be tried if it fails


def candidates(model: LanguageModel, settings: Settings, device_type: str) -> tuple[list[FastPath], list[str]]:
    """Return the fast paths that might work here, and a notice for each important one that cannot.

    `device_type` differs from the model's own only in a plan, which traces the work of any device on the CPU.
    """
    notices: list[str] = []
    with_liger = _has_liger(model, notices)
    multiply = products.fastest(model.dtype, device_type)
    paths = [
        _loss(model, device_type, notices, with_liger=with_liger),
        _packing(model, settings, device_type, notices),
        _replacing(model, "oneDNN", "Linear layers use PyTorch's usual products", products.linear_forward, multiply),
        *_fused_layers(model, fused.Lora(multiply, model.dtype, {}), with_liger=with_liger),
        _rotary_embeddings(model) if with_liger else None,
    ]
    if paths[0] and paths[1]:
        # The backward pass of a prefix enters each layer at its keys and values, where FSDP gathers no weights.
        paths += [_last_layer(model), None if model.is_sharded else _shared_prefixes(model)]
    return [path for path in paths if path], notices


def _has_liger(model: LanguageModel, notices: list[str]) -> bool:
    if model.device.type == "cuda" and not find_spec("liger_kernel"):
        notices.append(_NO_LIGER)
        return False
    return model.device.type == "cuda"


def _liger() -> Any:
    """Import the kernels. That may fail in many ways, so it happens only inside a check."""
    return import_module("moro_core.model.fast.liger")


def _loss(model: LanguageModel, device_type: str, notices: list[str], *, with_liger: bool) -> FastPath | None:
    with model.autocast():
        is_plain = has_a_plain_loss(model.inner, model.device)
    if not is_plain:
        notices.append(_OWN_LOSS)
        return None
    size = positions_per_chunk(vocabulary_size_of(model.inner.get_output_embeddings()), device_type)

    def apply(undo: ExitStack, *, is_fused: bool = False) -> None:
        kernel = _liger().cross_entropy if is_fused else cross_entropy
        _set(model, "criterion", ChunkedLoss(model.inner, size, kernel, model.check_in), undo)

    plain = FastPath("chunked loss", _OWN_LOSS, apply)
    if not with_liger:
        return plain
    return FastPath("fused loss", "The loss has no fused kernel", partial(apply, is_fused=True), plain)


def _packing(model: LanguageModel, settings: Settings, device_type: str, notices: list[str]) -> FastPath | None:
    def apply(packing: Packing, undo: ExitStack) -> None:
        _set(model, "packer", packer := Packer(model.inner, packing), undo)
        undo.callback(packer.leave)

    if (
        model.inner.config.get_text_config()._attn_implementation != "sdpa"
        or not model.inner._supports_attention_backend
    ):
        notices.append(f"{_PADDED} (this model has an attention of its own)")
        return None
    unpacked = FastPath("padding without a mask", "Padded rows are given a mask", partial(apply, "not_at_all"))
    if getattr(model.inner.config.get_text_config(), "attn_temperature_tuning", False):
        notices.append(f"{_PADDED} (this model's attention depends on a token's place in the packed row)")
        return unpacked
    if mixes_tokens_outside_attention(model.inner):
        notices.append(f"{_PADDED} (this model's convolutions or recurrent layers would carry each row into the next)")
        return unpacked
    if device_type == "mps":
        notices.append(f"{_PADDED} (this PyTorch has no variable-length attention for the device)")
        return unpacked
    row_by_row = FastPath("packing", _PADDED, partial(apply, "row_by_row"), unpacked)
    if model.device.type != "cuda":
        return row_by_row
    why = why_no_variable_length_kernel(model.device, model.dtype)
    if why := why or ("the kernel for that is not deterministic" if settings.training.deterministic else None):
        notices.append(f"{_ROW_BY_ROW}, not all at once ({why})")
        return row_by_row
    return FastPath("packing in one kernel", _ROW_BY_ROW, partial(apply, "in_one_kernel"), row_by_row)


def _fused_layers(model: LanguageModel, lora: fused.Lora, *, with_liger: bool) -> list[FastPath | None]:
    def on_liger(name: str, forward_for: Callable[..., Any], fallback: FastPath | None = None) -> FastPath | None:
        def apply(undo: ExitStack) -> None:
            _replace_forwards(model, partial(forward_for, _liger().LigerKernels()), undo)

        if not (with_liger and any(forward_for(fused.Kernels(), layer) for layer in model.inner.modules())):
            return fallback
        return FastPath(f"fused {name}", f"The {name} have no fused kernel", apply, fallback)

    def on_the_best_kernels(name: str, without: str, forward_for: Callable[..., Any]) -> FastPath | None:
        return on_liger(name, forward_for, _replacing(model, f"lean {name}", without, forward_for, fused.Kernels()))

    adapted, casts = _replacing(model, "fused LoRA", "The adapter is computed by peft", lora.forward), None
    if adapted and model.dtype != torch.float32:
        casts = FastPath("joint casts", "Each weight is cast alone", partial(lora.cast_block_by_block, model.inner))
    return [
        adapted,
        casts,
        on_the_best_kernels("feed-forward layers", "Feed-forward layers keep all activations", lora.gated_forward),
        on_liger("activations", fused.activation_forward),
        on_the_best_kernels("norms", "The norms are computed by the model", fused.norm_forward),
    ]


def _rotary_embeddings(model: LanguageModel) -> FastPath | None:
    """The function belongs to the module that defines the model, so it is replaced there."""
    code: Any = sys.modules[type(decoder_of(model.inner)).__module__]
    if not fused.computes_as(getattr(code, "rotate_half", None), modeling_llama.rotate_half):
        return None

    def apply(undo: ExitStack) -> None:
        _set(code, "apply_rotary_pos_emb", _liger().rotate, undo)

    return FastPath("fused rotary embeddings", "The rotary embeddings have no fused kernel", apply)


def _last_layer(model: LanguageModel) -> FastPath | None:
    """Nothing attends to the last layer's output, so its feed-forward block can skip what predicts no target."""
    layer: Any = next(reversed(layers_of(model.inner)), None)
    if not (hasattr(layer, "self_attn") and hasattr(layer, "mlp")):
        return None
    # Only the attention is given the layout, so it leaves the positions here. With hooks and not a forward method of
    # its own, this stays outside the tiles that level 3 may cut the block into.
    positions: Tensor | None = None
    whole: torch.Size | None = None

    def note(_attention: nn.Module, _arguments: Any, keywords: dict[str, Any]) -> None:
        nonlocal positions
        positions = layout.read if (layout := keywords.get("moro_layout")) else None
        if positions is not None and not len(positions):
            positions = positions.new_zeros(1)  # not every block takes an empty input

    def select(_block: nn.Module, arguments: tuple[Tensor, ...], keywords: dict[str, Any]) -> Any:
        nonlocal whole
        if positions is None or len(arguments) != 1 or keywords:
            whole = None
            return None
        whole = arguments[0].shape
        return (arguments[0].flatten(0, -2).index_select(0, positions)[None],), keywords

    def spread(_block: nn.Module, _arguments: Any, computed: Tensor) -> Tensor | None:
        if whole is None or positions is None:
            return None
        return computed.new_zeros(whole).flatten(0, -2).index_copy(0, positions, computed.squeeze(0)).view(whole)

    def apply(undo: ExitStack) -> None:
        undo.enter_context(layer.self_attn.register_forward_pre_hook(note, with_kwargs=True))
        undo.enter_context(layer.mlp.register_forward_pre_hook(select, with_kwargs=True))
        undo.enter_context(layer.mlp.register_forward_hook(spread))

    return FastPath("last layer at targets only", "The last layer is computed for prompts too", apply)


def _shared_prefixes(model: LanguageModel) -> FastPath:
    def apply(undo: ExitStack) -> None:
        _set(model, "shares_prefixes", bool(model.has_chunked_loss and model.packer and model.packer.packs), undo)

    return FastPath("shared prefixes", "A beginning that rows share is computed for each of them", apply)


def _replacing(
    model: LanguageModel, name: str, without: str, forward_for: Callable[..., Any], *arguments: Any
) -> FastPath | None:
    """Return the path that replaces forward methods with `forward_for(*arguments, layer)`, if any layer gets one."""
    if not any(forward_for(*arguments, layer) for layer in model.inner.modules()):
        return None
    return FastPath(name, without, partial(_replace_forwards, model, partial(forward_for, *arguments)))


def _replace_forwards(model: LanguageModel, forward_for: ForwardFor, undo: ExitStack) -> None:
    for layer in model.inner.modules():
        if forward := forward_for(layer):
            _set(layer, "forward", forward, undo)


def _set(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, getattr(owner, name))
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
