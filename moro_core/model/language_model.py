"""A loaded model, and the few things that training asks of it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.config.settings import TrainingSettings
from moro_core.data.samples import Sample
from moro_core.model.loss import IGNORED, chunked_loss, chunking_is_exact, own_loss, positions_per_chunk
from moro_core.run.events import Recompute

_PROBE_TOKENS = 8


class LanguageModel:
    def __init__(
        self, module: Any, device: torch.device, dtype: torch.dtype, check_in: Callable[[], None], chunk: int | None
    ) -> None:
        """`check_in` is called between layers. `chunk` is what `logits_chunk` gives."""
        self.module, self._model = module, _without_wrapper(module)
        self._device, self._dtype, self._check_in, self._chunk = device, dtype, check_in, chunk
        self._recompute: Recompute = "off"
        self.recompute_modes = recompute_modes(self._model, device.type)
        for layer in layers_of(self._model):
            layer.register_forward_hook(self._after_layer)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def loss(self, rows: Sequence[Sample]) -> Tensor:
        """Summed over the target tokens. Dropout is on when gradients are."""
        if self.module.training != torch.is_grad_enabled():
            self.module.train(torch.is_grad_enabled())
        ids, labels, mask = _padded(rows)
        with _autocast(self._device, self._dtype):
            if self._chunk:
                positions = self._on_device(np.flatnonzero(labels != IGNORED))
                return chunked_loss(self._model, self._on_device(ids), positions, self._chunk, self._check_in)
            return own_loss(self._model, *map(self._on_device, (ids, labels, mask)))

    def set_recompute(self, mode: Recompute) -> None:
        if mode == self._recompute:
            return
        if mode == "off":
            _checkpointing(self._model, "disable")()
        else:
            options = {"offload": True} if mode == "offload" else {}
            _checkpointing(self._model, "enable")({"use_reentrant": False}, **options)
            self._model.disable_input_require_grads()  # each enable adds a hook that only the reentrant form needs
        self._recompute = mode

    def _on_device(self, array: Any) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _after_layer(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._check_in()
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda _: self._check_in())


def logits_chunk(module: Any, device: torch.device, dtype: torch.dtype) -> int | None:
    """For how many positions to compute logits at once. None for a model that must compute its own loss."""
    model = _without_wrapper(module.eval())
    with _autocast(device, dtype):
        is_exact = chunking_is_exact(model, torch.arange(_PROBE_TOKENS, device=device)[None])
    return positions_per_chunk(len(model.get_output_embeddings().weight), device.type) if is_exact else None


def recompute_modes(model: Any, device_type: str) -> list[Recompute]:
    if not model.supports_gradient_checkpointing:
        return ["off"]
    offloads = "offload" in inspect.signature(_checkpointing(model, "enable")).parameters
    return ["off", "on", "offload"] if offloads and device_type == "cuda" else ["off", "on"]


def modes_in_use(modes: list[Recompute], training: TrainingSettings) -> list[Recompute]:
    return modes[1:] or modes if training.gradient_checkpointing else modes


def layers_of(model: nn.Module) -> nn.ModuleList:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def _without_wrapper(module: Any) -> Any:
    return module.get_base_model() if hasattr(module, "peft_config") else module


def _checkpointing(model: Any, verb: str) -> Any:
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Its cache would keep a second copy of every trained weight, even with activation checkpointing."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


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
