"""What moro looks up in a script's model, and what it changes there for a while."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from moro_core.checkpoints.tensors import is_finite
from moro_core.device.choice import DTYPES
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.task import ActivationCheckpointing
from moro_core.model.layers import LayerCheckpointing, has_towers, layers_of, replaced
from moro_core.model.offloading import Offloader
from moro_core.model.streaming import LayerStream
from moro_core.run.journal import Journal
from moro_core.run.rungs import Mode

_MOST_OF_A_COUNTER = 4096
_MIXTRAL = "transformers.models.mixtral.modeling_mixtral"  # TRL takes its balancing loss for every mixture
_checkpointed = partial(checkpoint, use_reentrant=False)


class BlockCheckpointing:
    """Activation checkpointing for any model: of each member of a `ModuleList`, and of stretches of a `Sequential`."""

    layers = 1

    def __init__(self, containers: list[nn.Module], modes: list[Mode]) -> None:
        self._containers, self.modes, self._patches = containers, modes, ExitStack()
        self.mode: Mode = "off"

    def switch(self, mode: Mode, layers: int) -> None:
        self._patches.close()
        self.mode = mode
        if mode == "off":
            return
        for container in self._containers:
            if isinstance(container, nn.Sequential):
                self._patches.enter_context(replaced(container, forward=partial(_in_stretches, list(container))))
            else:
                for block in container.children():
                    self._patches.enter_context(replaced(block, forward=partial(_checkpointed, block.forward)))


def checkpointing_for(
    model: nn.Module, precision: str, guard: MemoryGuard, journal: Journal
) -> ActivationCheckpointing:
    """Return level 3 for a model: transformers' own activation checkpointing, or else moro's.

    A causal language model from transformers gets the exact rungs too.
    """
    inner: Any = from_transformers(model)
    if is_sharded(model):
        return _checkpointing_within_units(model)
    if inner is None:
        containers = list(_containers(model))
        return BlockCheckpointing(containers, ["off", "on"] if containers else ["off"])
    has_its_own = any(getattr(each, "gradient_checkpointing", False) for each in inner.modules())
    plain = BlockCheckpointing([], ["on"]) if has_its_own else LayerCheckpointing(inner)  # its own is left as it is
    if not is_a_language_model(model) or any(weight.device != inner.device for weight in inner.parameters()):
        return plain
    from moro_core.model.rungs import ExactRungs  # only here, since other scripts need no transformers

    offloader = Offloader(journal.warn_once, may_use_ram=guard.memory.is_apart_from_ram)
    stream, dtype = LayerStream(inner, guard.memory.device, offloader), inner.dtype
    if precision != "fp32":
        dtype = DTYPES[precision]
    return ExactRungs(inner, plain, guard.memory, dtype, offloader, guard.between_layers, stream, in_a_script=True)


def from_transformers(model: nn.Module) -> nn.Module | None:
    return next((each for each in model.modules() if hasattr(type(each), "supports_gradient_checkpointing")), None)


def is_a_language_model(model: nn.Module) -> bool:
    """Return whether a model predicts the next token, as one with a vision tower does too."""
    inner: Any = from_transformers(model)
    if type(inner).__name__.endswith("ForConditionalGeneration"):
        return has_towers(inner) and not inner.config.is_encoder_decoder
    return type(inner).__name__.endswith(("ForCausalLM", "LMHeadModel"))


@contextmanager
def balancing_loss_times(factor: float, model: nn.Module) -> Iterator[list[Tensor]]:
    """Scale the loss with which a mixture balances its experts. Yield the list that gets each of its own values."""
    values: list[Tensor] = []

    def scaled(original: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        values.append(original(*arguments, **keywords))
        return factor * values[-1]

    inner = from_transformers(model)
    homes = {kind.__module__ for kind in type(inner).__mro__} | {_MIXTRAL}
    with ExitStack() as patches:
        for home in map(sys.modules.get, homes):
            if original := getattr(home, "load_balancing_loss_func", None):
                patches.enter_context(replaced(home, load_balancing_loss_func=partial(scaled, original)))
        yield values


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in model.modules())


def sharded_modules(model: nn.Module) -> list[Any]:
    """Return the modules that FSDP2's `fully_shard` was applied to, the outermost first."""
    return [each for each in model.modules() if hasattr(type(each), "set_reshard_after_backward")]


def is_sharded(model: nn.Module) -> bool:
    return bool(sharded_modules(model))


def is_a_shard(tensor: Tensor) -> bool:
    """Return whether a tensor is a DTensor, of which this process holds only a part."""
    return hasattr(tensor, "to_local")


def local_part(tensor: Any) -> Tensor:
    """Return the values of a tensor that this process holds, without a copy and without their graph."""
    with torch.no_grad():
        values: Tensor = tensor.to_local() if is_a_shard(tensor) else tensor
    return values.detach()


def layers_to_watch(model: nn.Module) -> list[nn.Module]:
    """Return the layers after which memory is checked."""
    if (inner := from_transformers(model)) and (layers := list(layers_of(inner))):
        return layers
    with_weights = (each for each in model.modules() if next(each.parameters(recurse=False), None) is not None)
    return [each for each in with_weights if not isinstance(each, torch.jit.ScriptModule)]


def changing_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return the buffers that a forward pass may change, such as running means: no quantized weight, and no mask."""
    found: dict[str, tuple[nn.Module, str]] = {}
    for prefix, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        if not any(not each.is_floating_point() and each.numel() > _MOST_OF_A_COUNTER for each in buffers.values()):
            kept = (name for name in buffers if name not in module._non_persistent_buffers_set)
            found |= {f"{prefix}.{name}": (module, name) for name in kept if is_finite(buffers[name])}
    return found


def normalises_by_batch(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


@contextmanager
def not_training(modules: list[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True


def _checkpointing_within_units(model: nn.Module) -> ActivationCheckpointing:
    """Return level 3 under FSDP2. A block with a sharded module inside would gather that again, unlike other ranks."""

    def has_none_inside(block: nn.Module) -> bool:
        return sharded_modules(block) in ([], [block])

    if inner := from_transformers(model):
        if any(getattr(each, "gradient_checkpointing", False) for each in inner.modules()):
            return BlockCheckpointing([], ["on"])
        if all(map(has_none_inside, layers_of(inner))):
            return LayerCheckpointing(inner)
        return BlockCheckpointing([], ["off"])
    blocks = nn.ModuleList(each for each in sharded_modules(model) if each is not model and has_none_inside(each))
    return BlockCheckpointing([blocks], ["off", "on"] if blocks else ["off"])


def _containers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward:
        yield module
    else:
        for child in module.children():
            yield from _containers(child)


def _in_stretches(layers: list[nn.Module], value: Any) -> Any:
    """Run layers in checkpointed stretches. None begins with a layer that overwrites the input which is kept."""
    starts = [place for place, layer in enumerate(layers) if not getattr(layer, "inplace", False)]
    starts = starts[:: math.isqrt(len(layers)) or 1] or [len(layers)]
    value = _through(layers[: starts[0]], value)
    for start, end in pairwise([*starts, len(layers)]):
        value = _checkpointed(partial(_through, layers[start:end]), value)
    return value


def _through(layers: list[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
