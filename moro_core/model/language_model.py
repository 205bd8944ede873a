"""A loaded model, and the few things that training asks of it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.config.settings import TrainingSettings
from moro_core.data.samples import Sample
from moro_core.model.inputs import IGNORED, Joiner, padded
from moro_core.model.loss import chunked_loss, own_loss
from moro_core.run.events import Recompute


class LanguageModel:
    def __init__(self, module: Any, device: torch.device, dtype: torch.dtype, check_in: Callable[[], None]) -> None:
        """`check_in` is called between layers."""
        self.module, self.inner = module, module.get_base_model() if hasattr(module, "peft_config") else module
        self.device, self.dtype, self._check_in = device, dtype, check_in
        self.chunk: int | None = None  # for how many positions logits are computed at once; None: by the model's loss
        self.joiner: Joiner | None = None
        self.recompute_modes, self._recompute = recompute_modes(self.inner, device.type), ("off", 0)
        self._switches = [layer for layer in layers_of(self.inner) if hasattr(layer, "gradient_checkpointing")]
        self.layers = max(1, len(self._switches))
        for layer in layers_of(self.inner):
            layer.register_forward_hook(self._after_layer)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def loss(self, rows: Sequence[Sample]) -> Tensor:
        """Summed over the target tokens. Dropout is on when gradients are."""
        if self.inner.training != torch.is_grad_enabled():
            self.module.train(torch.is_grad_enabled())
        return self.loss_in_this_mode(rows)

    def loss_in_this_mode(self, rows: Sequence[Sample]) -> Tensor:
        inputs = self.joiner.inputs(rows) if self.joiner else padded(rows)
        ids, labels = inputs.pop("input_ids"), inputs.pop("labels")
        if self.chunk:
            inputs.pop("attention_mask", None)  # a causal model needs none for padding on the right
        others = {
            name: self._on_device(each) if isinstance(each, np.ndarray) else each for name, each in inputs.items()
        }
        # Its cache would keep a second copy of every trained weight, even with activation checkpointing.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            if self.chunk:
                positions = self._on_device(np.flatnonzero(labels != IGNORED))
                return chunked_loss(self.inner, self._on_device(ids), others, positions, self.chunk, self._check_in)
            return own_loss(self.inner, self._on_device(ids), others, self._on_device(labels))

    def set_recompute(self, mode: Recompute, layers: int) -> None:
        """In the first `layers` layers: by the time that they are run again, the others have let go of their memory."""
        if (mode, layers) == self._recompute:
            return
        if mode == "off":
            _checkpointing(self.inner, "disable")()
        elif mode != self._recompute[0]:
            options = {"offload": True} if mode == "offload" else {}
            _checkpointing(self.inner, "enable")({"use_reentrant": False}, **options)
            self.inner.disable_input_require_grads()  # each enable adds a hook that only the reentrant form needs
        for place, layer in enumerate(self._switches):
            layer.gradient_checkpointing = place < layers  # type: ignore[assignment]
        self._recompute = mode, layers

    def _on_device(self, array: Any) -> Tensor:
        """From pinned memory, a copy does not wait for the work that is queued on the GPU."""
        tensor = torch.from_numpy(array)
        return (
            tensor.pin_memory().to(self.device, non_blocking=True)
            if self.device.type == "cuda"
            else tensor.to(self.device)
        )

    def _after_layer(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._check_in()
        hidden = output[0] if isinstance(output, tuple) else output
        if isinstance(hidden, Tensor) and hidden.requires_grad:
            hidden.register_hook(lambda _: self._check_in())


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


def _checkpointing(model: Any, verb: str) -> Any:
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")
