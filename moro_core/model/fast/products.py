"""Matrix products. On AMD's processors, PyTorch's oneDNN uses AVX-512 and its default, MKL, does not."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import linear

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""As `torch.nn.functional.linear`, with no gradient."""

_NARROWEST = 128  # below this, setting up a product takes longer than it saves


def fastest(dtype: torch.dtype, device_type: str) -> Multiply:
    has_avx512 = device_type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if has_avx512 and dtype == torch.float32 and hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        with suppress(OSError), Path("/proc/cpuinfo").open() as processor:
            if "AuthenticAMD" in processor.read(200):
                return by_onednn
    return linear


def by_onednn(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if min(matrix.shape) >= _NARROWEST and rows.numel():
        with suppress(RuntimeError):  # it does not say so when it is out of memory, and the usual product does
            product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix, bias, "none", [], "")
            return product
    return linear(rows, matrix, bias)


def has_a_matrix(layer: Any) -> bool:
    """Return whether a layer is a plain product. One in 8 bits is not, since it quantizes its inputs too."""
    return type(layer) in (nn.Linear, transformers.Conv1D) or _is_in_4_bits(layer)


def matrix_of(layer: Any) -> Tensor:
    """Return such a layer's matrix, with a row for each output. One in 4 bits is unpacked."""
    matrix: Tensor = layer.weight
    if _is_in_4_bits(layer):
        from bitsandbytes.functional import dequantize_4bit

        matrix = dequantize_4bit(matrix.data, layer.weight.quant_state)
    return matrix.T if type(layer) is transformers.Conv1D else matrix


def linear_forward(multiply: Multiply, layer: Any) -> Callable[[Tensor], Tensor] | None:
    if multiply is linear or not has_a_matrix(layer) or _is_in_4_bits(layer) or min(layer.weight.shape) < _NARROWEST:
        return None
    return partial(_linear, multiply, layer)


def _is_in_4_bits(layer: Any) -> bool:
    return type(layer).__name__ == "Linear4bit" and isinstance(layer, nn.Linear)


def _linear(multiply: Multiply, layer: Any, inputs: Tensor) -> Tensor:
    product: Tensor = _Linear.apply(multiply, inputs, matrix_of(layer), layer.bias)  # type: ignore[no-untyped-call]
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, multiply: Multiply, inputs: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        context.multiply = multiply
        context.save_for_backward(inputs if context.needs_input_grad[2] else None, matrix)
        return multiply(inputs, matrix, bias)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, matrix), (_, of_inputs, of_matrix, of_bias) = context.saved_tensors, context.needs_input_grad
        rows = upstream[0].flatten(0, -2)
        return (
            None,
            context.multiply(upstream[0], matrix.T, None) if of_inputs else None,
            rows.T @ inputs.flatten(0, -2) if of_matrix else None,
            rows.sum(0) if of_bias else None,
        )
