"""Liger's fused kernels for CUDA. Importing this needs liger-kernel, and Triton builds each kernel at its first use."""

from typing import Any

import torch
import triton
from liger_kernel.ops import cross_entropy as fused_loss
from liger_kernel.ops import rms_norm, rope, swiglu
from liger_kernel.ops.utils import calculate_settings
from torch import Tensor

from moro_core.model.fast.fused import Kernels
from moro_core.model.inputs import IGNORED

_AS_LLAMA = rms_norm._str_to_casting_mode["llama"]


class LigerKernels(Kernels):
    """The `Kernels`, each in one launch."""

    def gate(self, gate: Tensor, inputs: Tensor) -> Tensor:
        gated: Tensor = swiglu.swiglu_forward(gate, inputs)[-1]
        return gated

    def gate_backward(self, upstream: Tensor, gate: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        of_gate, of_inputs = swiglu.swiglu_backward(gate, inputs, upstream)
        return of_gate, of_inputs

    def norm(self, inputs: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        outputs, _, scale, *_ = rms_norm.rms_norm_forward(inputs.contiguous(), weight, epsilon, 0.0, _AS_LLAMA, True)
        return outputs, scale.view(*inputs.shape[:-1], 1)

    def norm_backward(
        self, upstream: Tensor, inputs: Tensor, weight: Tensor, scale: Tensor, *, trains_weight: bool
    ) -> tuple[Tensor, Tensor | None]:
        rows, launch = inputs.contiguous().flatten(0, -2), calculate_settings(inputs.shape[-1])
        of_inputs, of_weight = rms_norm.rms_norm_backward(
            upstream.contiguous(), rows, weight, scale.flatten(), 0.0, _AS_LLAMA, *launch,
            in_place=False, row_mode=True, needs_dw=trains_weight,
        )  # fmt: skip
        return of_inputs, of_weight


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """Apply rotary embeddings as Llama does, in place."""
    return rope.LigerRopeFunction.apply(query, key, cos, sin)


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A `CrossEntropy` in one launch. It starts the kernel itself, since Liger's wrappers wait for the GPU."""
    losses, vocabulary = logits.new_empty(len(targets), dtype=torch.float32), logits.shape[-1]
    fused_loss.liger_cross_entropy_kernel[(len(targets),)](
        X_ptr=logits, X_stride=logits.stride(0), Y_ptr=targets, Y_stride=1, loss_ptr=losses, loss_stride=1,
        n_cols=vocabulary, reduction="sum", ignore_index=IGNORED, HAS_GRADIENTS=True,
        BLOCK_SIZE=min(fused_loss.MAX_FUSED_SIZE, triton.next_power_of_2(vocabulary)),
        num_warps=16 if torch.version.hip else 32,
        # All that plain cross-entropy does without.
        n_non_ignore=1, sum_non_ignore_weight=1, weight_sum=0.0, lse_square_scale=0.0, label_smoothing=0.0,
        weight_ptr=None, z_loss_ptr=None, token_accuracy_ptr=None, predicted_tokens_ptr=None, softcap=None,
        token_accuracy_stride=0, predicted_tokens_stride=0, HAS_WEIGHT=False, HAS_SOFTCAPPING=False,
        RETURN_Z_LOSS=False, RETURN_TOKEN_ACCURACY=False, RETURN_PREDICTED_TOKENS=False,
    )  # fmt: skip
    return losses, logits
