"""The layers of a model from transformers: activation checkpointing, and hooks between them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from moro_core.run.rungs import Mode


class LayerCheckpointing:
    """Switches transformers' activation checkpointing on and off, layer by layer."""

    def __init__(self, model: Any, *, always: bool = False) -> None:
        self._model, self.modes = model, checkpointing_modes(model, always=always)
        self.mode: Mode = "off"
        self._switched_on = 0
        self._switches = [layer for layer in layers_of(model) if hasattr(layer, "gradient_checkpointing")]
        self.layers = max(1, len(self._switches))

    def switch(self, mode: Mode, layers: int) -> None:
        """Checkpoint the activations of the first `layers` layers.

        By the time these run again, the others have freed memory.
        """
        if (mode, layers) == (self.mode, self._switched_on):
            return
        if mode == "off":
            _checkpointing(self._model, "disable")()
        elif mode != self.mode:
            _checkpointing(self._model, "enable")({"use_reentrant": False})
            self._model.disable_input_require_grads()  # each enable adds a hook that only the reentrant form needs
        for place, layer in enumerate(self._switches):
            layer.gradient_checkpointing = place < layers  # type: ignore[assignment]
        self.mode, self._switched_on = mode, layers


def check_in_after(layers: Iterable[nn.Module], check_in: Callable[[], None]) -> list[RemovableHandle]:
    """Have `check_in` called after each layer, in the forward pass and in the backward pass."""

    def after(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        check_in()
        before_the_backward_pass(output, check_in)

    return [layer.register_forward_hook(after) for layer in layers]


def before_the_backward_pass(output: Any, call: Callable[[], None]) -> None:
    """Have `call` called when the backward pass reaches the layer that has returned `output`."""
    hidden = output[0] if isinstance(output, tuple) and output else output
    if isinstance(hidden, Tensor) and hidden.grad_fn:
        hidden.register_hook(lambda _: call())


def checkpointing_modes(model: Any, *, always: bool) -> list[Mode]:
    """Return the modes that a model can use, the fastest first. With `always`, "off" is one only if it has no other."""
    if not model.supports_gradient_checkpointing:
        return ["off"]
    return ["on"] if always else ["off", "on"]


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on an object for a while. They hide its class's, so they wrap whatever that has overridden."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def dropout_rates(layer: nn.Module) -> list[str]:
    """Return the names of a layer's own attributes that are rates of dropout."""
    if isinstance(layer, nn.Dropout):
        return ["p"]
    return [name for name, value in vars(layer).items() if "drop" in name and isinstance(value, float)]


def has_towers(model: Any) -> bool:
    """Return whether a model has encoders for images or sound beside its language model."""
    config = getattr(model, "config", None)
    return any(getattr(config, name, None) is not None for name in ("vision_config", "audio_config"))


def decoder_of(model: Any) -> Any:
    """Return a model's language model, without its head and its towers."""
    return model.get_decoder() if has_towers(model) else model.base_model


def text_layers(model: Any) -> dict[str, nn.Module]:
    """Return the modules that text goes through, by their names."""
    if not has_towers(model):
        return dict(model.named_modules())
    reached = {*decoder_of(model).modules(), model.get_output_embeddings()}
    return {name: layer for name, layer in model.named_modules() if layer in reached}


def mixes_tokens_outside_attention(model: Any) -> bool:
    """Return whether a model has convolutions or recurrent layers, which know nothing of where a packed row ends."""
    return any(isinstance(layer, nn.Conv1d) or hasattr(layer, "A_log") for layer in text_layers(model).values())


def layers_of(model: nn.Module) -> nn.ModuleList:
    """Return the stack of decoder layers."""
    stacks = (module for module in text_layers(model).values() if isinstance(module, nn.ModuleList))
    return max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=nn.ModuleList())


def names_by_layer(model: nn.Module) -> Iterator[tuple[Any, list[str]]]:
    """Yield each decoder layer with the names of its tensors in the `state_dict`, and then the model with the rest."""
    left, paths = set(model.state_dict()), {module: name for name, module in model.named_modules()}
    for layer in layers_of(model):
        yield layer, (names := sorted(name for name in left if name.startswith(f"{paths[layer]}.")))
        left.difference_update(names)
    yield model, sorted(left)


def _checkpointing(model: Any, verb: str) -> Any:
    return getattr(model, f"activation_checkpointing_{verb}", None) or getattr(model, f"gradient_checkpointing_{verb}")


def vocabulary_size_of(layer: nn.Module) -> int:
    """Return the rows of an embedding or a head. If peft trains some of them, its `weight` would merge them all."""
    return max(len(each) for name, each in layer.named_parameters() if name.endswith("weight") and "lora_" not in name)
