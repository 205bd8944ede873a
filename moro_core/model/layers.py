"""The layers of a model from transformers: activation checkpointing, and hooks between them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moro_core.run.events import CheckpointingMode


class LayerCheckpointing:
    """Switches transformers' activation checkpointing on and off, layer by layer."""

    def __init__(self, model: Any, device_type: str, *, always: bool = False) -> None:
        self._model, self.modes = model, checkpointing_modes(model, device_type, always=always)
        self.mode, self._switched_on = "off", 0
        self._switches = [layer for layer in layers_of(model) if hasattr(layer, "gradient_checkpointing")]
        self.layers = max(1, len(self._switches))

    def switch(self, mode: CheckpointingMode, layers: int) -> None:
        """Checkpoint the activations of the first `layers` layers.

        By the time these run again, the others have freed memory.
        """
        if (mode, layers) == (self.mode, self._switched_on):
            return
        if mode == "off":
            _checkpointing(self._model, "disable")()
        elif mode != self.mode:
            options = {"offload": True} if mode == "offload" else {}
            _checkpointing(self._model, "enable")({"use_reentrant": False}, **options)
            self._model.disable_input_require_grads()  # each enable adds a hook that only the reentrant form needs
        for place, layer in enumerate(self._switches):
            layer.gradient_checkpointing = place < layers  # type: ignore[assignment]
        self.mode, self._switched_on = mode, layers


def check_in_after(layers: Iterable[nn.Module], check_in: Callable[[], None]) -> list[RemovableHandle]:
    """Have `check_in` called after each layer, in the forward pass and in the backward pass."""

    def after(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        check_in()
        hidden = output[0] if isinstance(output, tuple) and output else output
        if isinstance(hidden, Tensor) and hidden.grad_fn:
            hidden.register_hook(lambda _: check_in())

    return [layer.register_forward_hook(after) for layer in layers]


def checkpointing_modes(model: Any, device_type: str, *, always: bool) -> list[CheckpointingMode]:
    """Return the modes that a model can use, the fastest first. With `always`, "off" is one only if it has no other."""
    if not model.supports_gradient_checkpointing:
        return ["off"]
    offloads = "offload" in inspect.signature(_checkpointing(model, "enable")).parameters
    modes: list[CheckpointingMode] = ["on", "offload"] if offloads and device_type == "cuda" else ["on"]
    return modes if always else ["off", *modes]


def layers_of(model: nn.Module) -> nn.ModuleList:
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def _checkpointing(model: Any, verb: str) -> Any:
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")
