"""A loaded model, and the few things that training asks of it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.data.samples import Sample
from moro_core.model.inputs import IGNORED, Packer, padded
from moro_core.model.layers import LayerCheckpointing, check_in_after, layers_of
from moro_core.model.loss import chunked_loss, chunked_token_losses, own_loss, own_token_losses


class LanguageModel:
    """A causal language model that gives the loss of tokenized rows."""

    def __init__(
        self,
        module: Any,
        device: torch.device,
        dtype: torch.dtype,
        check_in: Callable[[], None],
        *,
        always_checkpoints: bool = False,
    ) -> None:
        """`check_in` is called between layers, and may raise."""
        self.module, self.inner = module, module.get_base_model() if hasattr(module, "peft_config") else module
        self.device, self.dtype, self._check_in = device, dtype, check_in
        self.chunk: int | None = None
        self.packer: Packer | None = None
        self.checkpointing = LayerCheckpointing(self.inner, device.type, always=always_checkpoints)
        check_in_after(layers_of(self.inner), check_in)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def chunk_the_loss(self, positions: int | None) -> None:
        """Compute the logits for that many positions at a time. None goes back to the model's own loss."""
        self.chunk = positions

    def pack_rows(self, packer: Packer | None) -> None:
        """Have `packer` make the model's inputs. None goes back to padding."""
        if self.packer:
            self.packer.leave()
        self.packer = packer

    def loss(self, rows: Sequence[Sample]) -> Tensor:
        """Return the training loss of some rows, summed over their target tokens, with dropout."""
        if not self.inner.training:
            self.module.train()
        return self.loss_in_this_mode(rows)

    def loss_in_this_mode(self, rows: Sequence[Sample]) -> Tensor:
        ids, others, labels = self._inputs(rows)
        with self._autocast():
            if self.chunk:
                return chunked_loss(self.inner, ids, others, self._targets(labels), self.chunk, self._check_in)
            return own_loss(self.inner, ids, others, self._on_device(labels))

    @torch.no_grad()
    def row_losses(self, rows: Sequence[Sample]) -> Tensor:
        """Return the cross-entropy of each row, summed over its target tokens, without dropout."""
        if self.inner.training:
            self.module.eval()
        ids, others, labels = self._inputs(rows)
        with self._autocast():
            if self.chunk:
                losses = chunked_token_losses(
                    self.inner, ids, others, self._targets(labels), self.chunk, self._check_in
                )
            else:
                losses = own_token_losses(self.inner, ids, others, self._targets(labels))
        return torch.stack([row.sum() for row in losses.split([row.target_tokens for row in rows])])

    def _inputs(self, rows: Sequence[Sample]) -> tuple[Tensor, dict[str, Any], Any]:
        """Return the token ids, the model's other arguments, and the labels, which alone stay on the host."""
        inputs = self.packer.inputs(rows) if self.packer else padded(rows)
        ids, labels = inputs.pop("input_ids"), inputs.pop("labels")
        if self.chunk:
            inputs.pop("attention_mask", None)  # a causal model needs none for padding on the right
        others = {
            name: self._on_device(each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()
        }
        return self._on_device(ids), others, labels

    def _targets(self, labels: Any) -> Tensor:
        return self._on_device(np.flatnonzero(labels != IGNORED))

    def _autocast(self) -> torch.autocast:
        # Its cache would keep a second copy of every trained weight, even with activation checkpointing.
        return torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False)

    def _on_device(self, array: Any) -> Tensor:
        """Copy an array to the device.

        From pinned memory, a copy does not wait for the work that is queued on the GPU.
        """
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(self.device, non_blocking=True)
            if self.device.type == "cuda"
            else tensor.to(self.device)
        )
