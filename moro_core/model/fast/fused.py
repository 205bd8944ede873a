"""Layers with a backward pass of their own, which launches fewer kernels and keeps fewer tensors.

Each `*_forward` gives a replacement for a layer's forward method, or None if the layer is not of its kind.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
from torch import Tensor, nn
from torch.nn.functional import silu
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from moro_core.model.fast.products import Multiply, has_a_matrix, matrix_of

Forward = Callable[[Tensor], Tensor]
_ADAPTER = "default"


class Kernels:
    """The elementwise parts of the layers below, in PyTorch's own operators."""

    def gate(self, gate: Tensor, inputs: Tensor) -> Tensor:
        """Return `silu(gate) * inputs`."""
        return silu(gate).mul_(inputs)

    def gate_backward(self, upstream: Tensor, gate: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradients for `gate` and `inputs`. Any of the three arguments may be overwritten."""
        of_inputs = silu(gate).mul_(upstream)
        return torch.ops.aten.silu_backward(upstream.mul_(inputs), gate), of_inputs

    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        """Return an RMSNorm's output, and the factor by which it has scaled each row."""
        lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True, dtype=torch.float32)
        scale = lengths.square_().div_(inputs.shape[-1]).add_(epsilon).rsqrt_()
        return (inputs * scale).to(inputs.dtype) * weight, scale

    def norm_backward(
        self, upstream: Tensor, inputs: Tensor, weight: Tensor, scale: Tensor, *, trains_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the gradients for an RMSNorm's input and weight."""
        normed, of_normed = inputs * scale, (upstream * weight).float()
        of_weight = (upstream * normed).flatten(0, -2).sum(0) if trains_weight else None
        along = (of_normed * normed).mean(-1, keepdim=True)
        return of_normed.addcmul_(normed, along, value=-1).mul_(scale), of_weight


def computes_as(function: Any, known: Any) -> bool:
    """Return whether a function has the same code as a known one.

    A probe could miss a small change, such as a limit on large values.
    """
    one, other = getattr(function, "__code__", None), known.__code__
    return one is not None and all(getattr(one, part) == getattr(other, part) for part in ("co_code", "co_names"))


# LoRA and the feed-forward layer


@dataclass(frozen=True)
class Lora:
    """Computes the adapted layers of one model."""

    multiply: Multiply
    dtype: torch.dtype
    cast: dict[Tensor, Tensor]  # the adapter's weights in `dtype`, while the block that holds them runs

    def forward(self, layer: nn.Module) -> Forward | None:
        return partial(self._adapted, layer) if _is_plain_lora(layer) else None

    def gated_forward(self, kernels: Kernels, layer: Any) -> Forward | None:
        return partial(self._gated, kernels, layer) if _is_gated(layer) and _is_plain_lora(layer.down_proj) else None

    def cast_block_by_block(self, model: nn.Module, undo: ExitStack) -> None:
        """Have the adapter's weights in each attention or feed-forward block cast in one kernel, and not one each."""

        def cast(weights: list[Tensor], *_: Any) -> None:
            self.cast.update(zip(weights, _CastTogether.apply(self.dtype, *weights), strict=True))  # type: ignore[no-untyped-call]

        for block in model.modules():
            weights = [weight for layer in block.children() if _is_plain_lora(layer) for weight in _matrices(layer)]
            if weights and block is not model:
                undo.enter_context(block.register_forward_pre_hook(partial(cast, weights)))
                undo.enter_context(block.register_forward_hook(lambda *_: self.cast.clear(), always_call=True))

    def _gated(self, kernels: Kernels, layer: Any, inputs: Tensor) -> Any:
        return self._adapted(layer.down_proj, layer.up_proj(inputs), layer.gate_proj(inputs), kernels)

    def _adapted(self, layer: Any, inputs: Tensor, gate: Tensor | None = None, kernels: Kernels | None = None) -> Any:
        down, up = (self.cast.get(weight, weight).to(self.dtype) for weight in _matrices(layer))
        is_as_normed = gate is None and inputs._version == 0 and inputs.dtype == self.dtype
        factors = getattr(inputs, "moro_factors", None) if is_as_normed else None
        product = _Product(layer.base_layer, layer.scaling[_ADAPTER], self.multiply, kernels)
        outputs = _Adapted.apply(inputs.to(self.dtype), gate, down, up, product, factors)  # type: ignore[no-untyped-call]
        return outputs.view(*inputs.shape[:-1], len(up))


def activation_forward(kernels: Kernels, layer: Any) -> Forward | None:
    """Fuse only the activation, in a feed-forward layer that `Lora.gated_forward` does not take."""
    return partial(_activated, kernels, layer) if _is_gated(layer) and not _is_plain_lora(layer.down_proj) else None


def _activated(kernels: Kernels, layer: Any, inputs: Tensor) -> Any:
    return layer.down_proj(_Gate.apply(layer.gate_proj(inputs), layer.up_proj(inputs), kernels))  # type: ignore[no-untyped-call]


def _is_gated(layer: Any) -> bool:
    return computes_as(type(layer).forward, LlamaMLP.forward) and "silu" in type(layer.act_fn).__name__.lower()


def _is_plain_lora(layer: Any) -> bool:
    is_linear = type(layer) is peft.tuners.lora.Linear or type(layer).__name__ == "Linear4bit"
    if not (is_linear and isinstance(layer, peft.tuners.lora.LoraLayer) and has_a_matrix(layer.base_layer)):
        return False
    is_frozen = not any(weight.requires_grad for weight in layer.base_layer.parameters())
    return (
        is_frozen
        and not layer.lora_variant
        and not layer.lora_bias[_ADAPTER]
        and isinstance(layer.lora_dropout[_ADAPTER], nn.Identity)
    )


def _matrices(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.lora_A[_ADAPTER].weight, layer.lora_B[_ADAPTER].weight


class _Product(NamedTuple):
    """What an adapted layer needs beside its tensors."""

    base: Any
    scale: float
    multiply: Multiply
    kernels: Any  # if it has a gate


class _Adapted(torch.autograd.Function):
    """A frozen product, with the adapter's added in place. A quantized matrix is unpacked in each pass.

    With a gate, the input is `silu(gate) * inputs`, which is computed again in the backward pass: two of the widest
    tensors of a layer are then not kept.
    """

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, gate: Tensor | None, down: Tensor, up: Tensor, product: _Product, factors: Any
    ) -> Tensor:
        """`factors` are those of `inputs`, if a norm has made them. They are then kept in its place."""
        base, scale, multiply, kernels = context.product = product
        rows = (inputs if gate is None else kernels.gate(gate, inputs)).flatten(0, -2)
        narrow, bias = rows @ down.T, None if base.bias is None else base.bias.to(rows.dtype)
        kept = factors or (inputs, None, None)
        context.save_for_backward(*kept, gate, down, up, narrow)
        outputs: Tensor = multiply(rows, matrix_of(base).to(rows.dtype), bias).addmm_(narrow, up.T, alpha=scale)
        return outputs

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs, by_row, by_column, gate, down, up, narrow = context.saved_tensors
        (base, scale, multiply, kernels), (of_outputs,) = context.product, upstream
        of_narrow = of_outputs @ up
        of_up = torch.addmm(up, of_outputs.T, narrow, beta=0, alpha=scale)
        if by_row is None:
            rows = (inputs if gate is None else kernels.gate(gate, inputs)).flatten(0, -2)
            of_down = torch.addmm(down, of_narrow.T, rows, beta=0, alpha=scale)
            del rows
        else:
            scaled = torch.mul(of_narrow, by_row.flatten(0, -2), out=torch.empty_like(of_narrow))
            of_down = torch.addmm(down, scaled.T, inputs.flatten(0, -2), beta=0, alpha=scale).mul_(by_column)
        of_inputs = of_gate = None
        if any(context.needs_input_grad[:2]):
            of_rows = multiply(of_outputs, matrix_of(base).to(inputs.dtype).T, None)
            of_inputs = of_rows.addmm_(of_narrow, down, alpha=scale).view(inputs.shape)
            if gate is not None:
                of_gate, of_inputs = kernels.gate_backward(of_inputs, gate, inputs)
        return of_inputs, of_gate, of_down, of_up, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, inputs: Tensor, kernels: Kernels) -> Tensor:
        context.kernels = kernels
        context.save_for_backward(gate, inputs)
        return kernels.gate(gate, inputs)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *context.kernels.gate_backward(upstream[0].contiguous(), *context.saved_tensors), None


class _CastTogether(torch.autograd.Function):
    """Casts many weights in one kernel, and their gradients back in another."""

    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        context.dtype = weights[0].dtype
        context.set_materialize_grads(False)
        return tuple(_cast(list(weights), dtype))

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        cast = iter(_cast([each for each in upstream if each is not None], context.dtype))
        return None, *(None if each is None else next(cast) for each in upstream)


def _cast(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    copies = [torch.empty_like(each, dtype=dtype) for each in tensors]
    if copies:
        torch._foreach_copy_(copies, tensors)
    return copies


# The norm


class _Factors(NamedTuple):
    """A norm's output as a product of what the norm keeps anyway, so that the next layer need not keep the output."""

    values: Tensor
    by_row: Tensor
    by_column: Tensor


def norm_forward(kernels: Kernels, layer: Any) -> Forward | None:
    return partial(_normed, kernels, layer) if computes_as(type(layer).forward, LlamaRMSNorm.forward) else None


def _normed(kernels: Kernels, layer: Any, inputs: Tensor) -> Any:
    outputs, scale = _Norm.apply(inputs, layer.weight, layer.variance_epsilon, kernels)  # type: ignore[no-untyped-call]
    if outputs.dtype == inputs.dtype != torch.float16:  # whose range is too small to reorder the product
        outputs.moro_factors = _Factors(inputs, scale, layer.weight)
    return outputs


class _Norm(torch.autograd.Function):
    """An RMSNorm that keeps only its input for the backward pass, and in its own precision."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float, kernels: Kernels) -> tuple[Tensor, ...]:
        (outputs, scale), context.kernels = kernels.norm(inputs, weight, epsilon), kernels
        context.save_for_backward(inputs, weight, scale)
        context.mark_non_differentiable(scale)
        context.set_materialize_grads(False)
        return outputs, scale

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if upstream[0] is None:
            return None, None, None, None
        saved, trains_weight = context.saved_tensors, context.needs_input_grad[1]
        return *context.kernels.norm_backward(upstream[0], *saved, trains_weight=trains_weight), None, None
