"""A loaded model, and the few things that training asks of it."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.data.samples import Sample
from moro_core.device.memory import Memory
from moro_core.files import atomic_folder
from moro_core.model.loss import IGNORED, chunked_loss, chunking_is_exact, own_loss
from moro_core.run.events import Recompute

_PROBE_TOKENS = 8


class LanguageModel:
    def __init__(
        self, module: Any, tokenizer: Any, memory: Memory, dtype: torch.dtype, beat: Callable[[], None]
    ) -> None:
        self.module = module
        self._tokenizer, self._memory, self._dtype, self._beat = tokenizer, memory, dtype, beat
        self._has_adapter = hasattr(module, "peft_config")
        self._model = module.get_base_model() if self._has_adapter else module
        self._recompute: Recompute = "off"

        self.module.eval()
        with self._autocast():
            self.chunks_loss = chunking_is_exact(self._model, torch.arange(_PROBE_TOKENS, device=memory.device)[None])
        for layer in _layers(self._model):
            layer.register_forward_hook(self._after_layer)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def loss(self, rows: Sequence[Sample]) -> Tensor:
        """Summed over the target tokens. Dropout is on when gradients are."""
        if self.module.training != torch.is_grad_enabled():
            self.module.train(torch.is_grad_enabled())
        ids, labels, mask = (torch.from_numpy(array).to(self._memory.device) for array in _padded(rows))
        with self._autocast():
            if self.chunks_loss:
                return chunked_loss(self._model, ids, labels, self._check_in)
            return own_loss(self._model, ids, labels, mask)

    @property
    def recompute_modes(self) -> list[Recompute]:
        if not self._model.supports_gradient_checkpointing:
            return ["off"]
        offloads = "offload" in inspect.signature(self._checkpointing("enable")).parameters
        return ["off", "on", "offload"] if offloads and self._memory.device.type == "cuda" else ["off", "on"]

    def set_recompute(self, mode: Recompute) -> None:
        if mode == self._recompute:
            return
        if mode == "off":
            self._checkpointing("disable")()
        else:
            self._checkpointing("enable")({"use_reentrant": False}, **({"offload": True} if mode == "offload" else {}))
            self._model.disable_input_require_grads()  # each enable adds a hook that only the reentrant form needs
        self._recompute = mode

    def export(self, folder: Path) -> None:
        # Left on "auto", peft asks the Hub whether the vocabulary has changed, and moro never changes it.
        options = {"save_embedding_layers": False} if self._has_adapter else {}
        with atomic_folder(folder) as partial:
            self.module.save_pretrained(partial, **options)
            self._tokenizer.save_pretrained(partial)

    def _checkpointing(self, verb: str) -> Any:
        newer = getattr(self._model, f"activation_checkpointing_{verb}", None)
        return newer or getattr(self._model, f"gradient_checkpointing_{verb}")

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._memory.device.type, self._dtype, enabled=self._dtype != torch.float32)

    def _check_in(self) -> None:
        self._beat()
        self._memory.check()

    def _after_layer(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._check_in()
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda _: self._check_in())


def _layers(model: nn.Module) -> nn.ModuleList:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def _padded(rows: Sequence[Sample]) -> tuple[Any, Any, Any]:
    """Token ids, labels and mask. Padding is told by position, since the pad token is often the end token."""
    shape = len(rows), max(map(len, rows))
    ids, labels, mask = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64), np.zeros(shape, np.int64)
    for position, row in enumerate(rows):
        ids[position] = row.ids[-1]
        ids[position, : len(row)] = row.ids
        labels[position, : len(row)] = np.where(row.targets, row.ids, IGNORED)
        mask[position, : len(row)] = 1
    return ids, labels, mask
