"""Level 3 for a script's model: transformers' own activation checkpointing, or else one of moro's for any blocks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from moro_core.integrations.patching import replaced
from moro_core.model.layers import ActivationCheckpointing
from moro_core.run.events import CheckpointingMode

_recomputed = partial(checkpoint, use_reentrant=False)


class BlockRecomputing:
    """Each member of a `ModuleList` is a block, and so is each of a few runs of a `Sequential`."""

    layers = 1

    def __init__(self, containers: list[nn.Module], modes: list[CheckpointingMode]) -> None:
        self._containers, self.modes, self._patches = containers, modes, ExitStack()

    def switch(self, mode: CheckpointingMode, layers: int) -> None:
        self._patches.close()
        for container in self._containers if mode != "off" else ():
            if isinstance(container, nn.Sequential):
                self._patches.enter_context(replaced(container, forward=partial(_in_runs, list(container))))
            else:
                for block in container.children():
                    self._patches.enter_context(replaced(block, forward=partial(_recomputed, block.forward)))


def recomputing_for(model: nn.Module, device_type: str) -> ActivationCheckpointing | BlockRecomputing:
    inner: Any = from_transformers(model)
    if inner is None:
        containers = list(_containers(model))
        return BlockRecomputing(containers, ["off", "on"] if containers else ["off"])
    if any(getattr(each, "gradient_checkpointing", False) for each in inner.modules()):
        return BlockRecomputing([], ["on"])  # the script's own, which is left as it is
    return ActivationCheckpointing(inner, device_type)


def from_transformers(model: nn.Module) -> nn.Module | None:
    return next((each for each in model.modules() if hasattr(type(each), "supports_gradient_checkpointing")), None)


def is_compiled(model: nn.Module) -> bool:
    return any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in model.modules())


def _containers(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, nn.ModuleList) or type(module).forward is nn.Sequential.forward:
        yield module
    else:
        for child in module.children():
            yield from _containers(child)


def _in_runs(layers: list[nn.Module], value: Any) -> Any:
    """A run cannot begin with a layer that overwrites its input, since that is what it is recomputed from."""
    starts = [place for place, layer in enumerate(layers) if not getattr(layer, "inplace", False)]
    starts = starts[:: math.isqrt(len(layers)) or 1] or [len(layers)]
    value = _through(layers[: starts[0]], value)
    for start, end in pairwise([*starts, len(layers)]):
        value = _recomputed(partial(_through, layers[start:end]), value)
    return value


def _through(layers: list[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value
