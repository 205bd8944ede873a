"""Layers with a backward pass of their own, which makes fewer tensors and keeps fewer.

Each `*_forward` gives a replacement for a layer's forward method, or None if the layer is not of its kind.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from moro_core.model.fast.products import Multiply, matrix_of

Forward = Callable[[Tensor], Tensor]
_ADAPTER = "default"


class _Factors(NamedTuple):
    """A norm's output as a product of what the norm keeps anyway, so that the next layer need not keep the output."""

    values: Tensor
    by_row: Tensor
    by_column: Tensor


def lora_forward(multiply: Multiply, layer: nn.Module) -> Forward | None:
    return partial(_adapted, multiply, layer) if _is_plain_lora(layer) else None


def gated_forward(multiply: Multiply, layer: Any) -> Forward | None:
    if not _computes_as(layer, LlamaMLP) or "silu" not in type(layer.act_fn).__name__.lower():
        return None
    return partial(_gated, multiply, layer) if _is_plain_lora(layer.down_proj) else None


def norm_forward(layer: Any) -> Forward | None:
    return partial(_normed, layer) if _computes_as(layer, LlamaRMSNorm) else None


def _computes_as(layer: nn.Module, known: Any) -> bool:
    """Return whether a layer has the same code as Llama's.

    A probe could miss a small change, such as a limit on large values.
    """
    one, other = getattr(type(layer).forward, "__code__", None), known.forward.__code__
    return one is not None and all(getattr(one, part) == getattr(other, part) for part in ("co_code", "co_names"))


def _is_plain_lora(layer: Any) -> bool:
    if type(layer) is not peft.tuners.lora.Linear or matrix_of(layer.base_layer) is None:
        return False
    is_frozen = not any(weight.requires_grad for weight in layer.base_layer.parameters())
    return is_frozen and isinstance(layer.lora_dropout[_ADAPTER], nn.Identity)


def _gated(multiply: Multiply, layer: Any, inputs: Tensor) -> Tensor:
    return _adapted(multiply, layer.down_proj, layer.up_proj(inputs), layer.gate_proj(inputs))


def _adapted(multiply: Multiply, layer: Any, inputs: Tensor, gate: Tensor | None = None) -> Tensor:
    base, down, up = layer.base_layer, layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight
    dtype = base.weight.dtype
    is_as_normed = gate is None and inputs._version == 0 and inputs.dtype == dtype
    outputs: Tensor = _Adapted.apply(  # type: ignore[no-untyped-call]
        inputs.to(dtype),
        gate,
        down.to(dtype),
        up.to(dtype),
        matrix_of(base),
        base.bias,
        layer.scaling[_ADAPTER],
        multiply,
        getattr(inputs, "moro_factors", None) if is_as_normed else None,
    )
    return outputs.view(*inputs.shape[:-1], -1)


class _Adapted(torch.autograd.Function):
    """A frozen product, with the adapter's added in place. With a gate, its input is `silu(gate) * inputs`, which is
    computed again in the backward pass: two of the widest tensors of a layer are then not kept."""

    @staticmethod
    def forward(context: Any, *arguments: Any) -> Tensor:
        inputs, gate, down, up, matrix, bias, context.scale, context.multiply, factors = arguments
        rows = (inputs if gate is None else silu(gate).mul_(inputs)).flatten(0, -2)
        narrow = rows @ down.T
        context.save_for_backward(*factors or (inputs, None, None), gate, down, up, matrix, narrow)
        outputs: Tensor = context.multiply(rows, matrix, bias).addmm_(narrow, up.T, alpha=context.scale)
        return outputs

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, by_row, by_column, gate, down, up, matrix, narrow = context.saved_tensors
        opened = None if gate is None else silu(gate)
        of_narrow = (upstream[0] @ up).mul_(context.scale)
        if by_row is None:
            of_down = of_narrow.T @ (inputs if opened is None else opened * inputs).flatten(0, -2)
        else:
            of_down = ((of_narrow * by_row.flatten(0, -2)).to(inputs.dtype).T @ inputs.flatten(0, -2)).mul_(by_column)
        of_up = (narrow.T @ upstream[0]).mul_(context.scale).T
        of_inputs = of_gate = None
        if any(context.needs_input_grad[:2]):
            of_inputs = context.multiply(upstream[0], matrix.T, None).addmm_(of_narrow, down).view(inputs.shape)
        if opened is not None and of_inputs is not None:
            opened.mul_(of_inputs)
            of_inputs, of_gate = opened, torch.ops.aten.silu_backward(of_inputs.mul_(inputs), gate)
        return of_inputs, of_gate, of_down, of_up, None, None, None, None, None


def _normed(layer: Any, inputs: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(inputs.detach(), dim=-1, keepdim=True, dtype=torch.float32)
    scale = lengths.square_().div_(inputs.shape[-1]).add_(layer.variance_epsilon).rsqrt_()
    outputs: Tensor = _Norm.apply(inputs, layer.weight, scale)  # type: ignore[no-untyped-call]
    if outputs.dtype == inputs.dtype != torch.float16:  # whose range is too small to reorder the product
        outputs.moro_factors = _Factors(inputs, scale, layer.weight)  # type: ignore[attr-defined]
    return outputs


class _Norm(torch.autograd.Function):
    """An RMSNorm that keeps only its input for the backward pass, and in its own precision."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        context.save_for_backward(inputs, weight, scale)
        outputs: Tensor = (inputs * scale).to(inputs.dtype) * weight
        return outputs

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = context.saved_tensors
        normed, of_normed = inputs * scale, (upstream[0] * weight).float()
        of_weight = (upstream[0] * normed).flatten(0, -2).sum(0) if context.needs_input_grad[1] else None
        along = (of_normed * normed).mean(-1, keepdim=True)
        return of_normed.addcmul_(normed, along, value=-1).mul_(scale), of_weight, None
