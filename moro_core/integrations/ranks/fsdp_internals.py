"""What moro does with a model under FSDP2. This is the only module that uses private names of FSDP.

A unit is a group of weights that FSDP gathers together, and whose gradients it reduces together.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moro_core.integrations.model import sharded_modules
from moro_core.model.layers import replaced

Gate = Callable[[int, Callable[[], Any]], Any]
"""A function that runs a collective once the other ranks are ready, given the number of its unit or weight."""


def missing_in_torch() -> str:
    """Return why this version of FSDP2 cannot be healed, or nothing."""
    from torch.distributed.fsdp import FSDPModule  # slow, and missing from some builds of torch

    if hasattr(FSDPModule, "reset_iter_state"):
        return ""
    return f"the FSDP2 of torch {torch.__version__}, which lacks reset_iter_state (upgrade torch)"


def obstacle_in_the_units(model: nn.Module) -> str:
    """Return why the way in which a model is sharded rules out healing, or nothing."""
    for unit in _units_of(sharded_modules(model)):
        meshes = [each.sharded_param.device_mesh for each in unit.fsdp_params]
        if any(mesh.shape != (dist.get_world_size(),) for mesh in meshes):
            return "FSDP2 on a mesh with several dimensions, or over only some of the ranks"
        if unit._use_post_forward_mesh:
            return "FSDP2 with a number for reshard_after_forward"
        if type(unit.offload_policy).__name__ == "CPUOffloadPolicy":
            return "FSDP2 with CPU offload"
    return ""


def reshard(model: nn.Module) -> None:
    """Make a model's parameters its shards again. After a pass without a gradient, some are still gathered."""
    for module in sharded_modules(model):
        module.reshard()


class Units:
    """The units of some models. Between two passes, a rank can join in the collectives of another rank's pass."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._modules = list(dict.fromkeys(module for model in models for module in sharded_modules(model)))
        self._units = _units_of(self._modules)
        self._weights = [each.sharded_param for unit in self._units for each in unit.fsdp_params]
        self.being_reduced: list[bool] = []  # for each weight of the unit, whether it has a gradient

    @contextmanager
    def behind(self, all_gather: Gate, reduce_scatter: Gate, full_tensor: Gate) -> Iterator[None]:
        """Send every collective of the units through a gate."""
        with ExitStack() as patches:
            for number, unit in enumerate(self._units):
                gated = {
                    "_all_gather_comm": _Gated(unit._all_gather_comm, partial(all_gather, number)),
                    "_reduce_scatter_comm": _Gated(unit._reduce_scatter_comm, partial(reduce_scatter, number)),
                    "post_backward": partial(self._reduce, unit, unit.post_backward),
                }
                patches.enter_context(replaced(unit, **gated))
            for number, weight in enumerate(self._weights):  # TRL's losses gather the output layer themselves
                gathered = partial(_gathered, weight, partial(full_tensor, number))
                patches.enter_context(replaced(weight, full_tensor=gathered))
            yield

    @torch.no_grad()
    def join_a_full_tensor(self, number: int) -> None:
        """Send this rank's shard of one weight."""
        self._weights[number].full_tensor()

    def join_an_all_gather(self, number: int) -> None:
        """Send this rank's shard of a unit, and keep nothing of the others'."""
        for module in self._modules:  # the outermost first, as its first forward pass would
            module._get_fsdp_state()._lazy_init()
        unit = self._units[number]
        unit.unshard()
        unit.wait_for_unshard()
        self.end_a_pass()

    def join_a_reduce_scatter(self, number: int, being_reduced: list[bool]) -> None:
        """Add zeros to the other ranks' gradients of a unit, and accumulate this rank's shard of the result."""
        unit = self._units[number]
        for weight, has_a_gradient in zip(unit.fsdp_params, being_reduced, strict=True):
            if has_a_gradient:
                weight.unsharded_param.grad = torch.zeros_like(weight.unsharded_param)
        unit.post_backward()
        unit.finalize_backward()
        self.end_a_pass()

    def end_a_pass(self) -> None:
        """Leave only the shards and their gradients, however the last pass has ended."""
        for module in self._modules:
            if module._get_fsdp_state()._is_root:
                module.reset_iter_state()
        for unit in self._units:
            unit.reshard()
            for weight in unit.fsdp_params:
                if hasattr(weight, "_unsharded_param"):  # FSDP would add what a failed pass has left to the next one
                    weight.unsharded_param.grad = weight.unsharded_accumulated_grad = None

    def _reduce(self, unit: Any, post_backward: Callable[..., None], *arguments: Any) -> None:
        self.being_reduced = [
            hasattr(each, "_unsharded_param") and each.unsharded_param.grad is not None for each in unit.fsdp_params
        ]
        post_backward(*arguments)


class _Gated:
    """One of FSDP's collectives. Its buffers are allocated before the gate, so no OOM comes between the two."""

    def __init__(self, collective: Any, gate: Callable[[Callable[[], Any]], Any]) -> None:
        self._collective, self._gate = collective, gate
        self.allocate: Callable[..., Tensor] = collective.allocate

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        largest = max(filter(torch.is_tensor, (*arguments, *keywords.values())), key=torch.numel)
        if largest.is_cpu:  # gloo works on a copy, which has to fit too
            torch.empty_like(largest)
        return self._gate(partial(self._collective, *arguments, **keywords))


def _gathered(weight: Any, gate: Callable[[Callable[[], Any]], Any], **keywords: Any) -> Any:
    torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)  # so that an OOM comes before the gate
    return gate(partial(type(weight).full_tensor, weight, **keywords))


def _units_of(modules: Sequence[Any]) -> list[Any]:
    return list(dict.fromkeys(unit for module in modules for unit in module._get_fsdp_state()._fsdp_param_groups))
