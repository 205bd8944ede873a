"""A model whose weights are split among workers by FSDP2, with every collective handed to a `ShardGroup`.

Each decoder layer is one FSDP unit, and all that lies outside the layers is another. A worker's shard of a weight is a
run of its rows. An adapter is small, and stays whole on every worker.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from moro_core.config.settings import Settings
from moro_core.device.host import trim_heap
from moro_core.errors import BadInput
from moro_core.model.layers import layers_of, names_by_layer
from moro_core.model.offloading import Offloader
from moro_core.model.sizes import Sizes, fewest_workers, plan_streaming
from moro_core.model.source import ModelSource
from moro_core.model.streaming import is_supported_on
from moro_core.run.faults import Halt


@dataclass
class Unit:
    """One worker's shards of the weights that are gathered together. They are flat, and as long on every worker."""

    weights: list[Tensor]  # as bytes
    gradient: Tensor | None = None  # of those that are trained
    starting_weights: list[Tensor] = field(default_factory=list)  # for the reference model of DPO and KTO


class ShardGroup(Protocol):
    """The workers that hold the other shards. Each method returns once they have done their part."""

    position: int

    @property
    def size(self) -> int: ...

    @property
    def is_accumulating(self) -> bool:
        """Whether a backward pass is for the step's gradient, and not for a check that this worker makes alone."""

    def register_unit(self, unit: Unit) -> int:
        """Serve a unit to the others from now on, and return its number."""

    def begin_a_pass(self) -> None: ...

    def all_gather(self, unit: int, into: Tensor, *, starting_weights: bool) -> None:
        """Fill a buffer of bytes, which has a row for each worker."""

    def reduce_scatter(self, unit: int, gradient: Tensor) -> None:
        """Add each row of a buffer to the unit's gradient on that row's worker."""


@dataclass(frozen=True)
class Shard:
    """This worker's rows of one trained weight."""

    values: Tensor
    gradient: Tensor
    rows: range
    whole_shape: torch.Size


def objection_to_sharding(source: ModelSource, settings: Settings, device_type: str) -> str | None:
    """Return why a model cannot be sharded, or None."""
    layers = layers_of(source.outline)
    uses = Counter(weight for layer in layers for weight in layer.parameters())
    shares_weights = (
        any(uses[weight] for weight in _weights_outside(layers, source.outline)) or max(uses.values(), default=0) > 1
    )
    objections = {
        "that needs PyTorch 2.13 or later": not hasattr(FSDPModule, "reset_iter_state"),
        "that needs Linux, and GPUs or the CPU": not is_supported_on(device_type),
        "it is quantized": source.quantization(settings) != "none",
        "that needs training.optimizer: adamw_torch": settings.training.optimizer != "adamw_torch",
        "model.offload is true": settings.model.offload is True,
        "it has no layers that run one after another": any(type(each).forward is nn.Module.forward for each in layers)
        or not layers,
        "its layers share weights": shares_weights,
        "it has weights that are single numbers": any(not each.ndim for each in source.outline.parameters()),
    }
    return next((why for why, applies in objections.items() if applies), None)


def least_shards(
    source: ModelSource, sizes: Sizes, settings: Settings, room_mb: float, device_type: str, most_workers: int
) -> int:
    """Return among how few workers a model may be sharded, or 0 if each of `most_workers` is to hold all of it."""
    if settings.cluster.sharding == "none" or most_workers == 1:
        return 0
    fewest = fewest_workers(sizes, room_mb, device_type, most_workers)
    if settings.cluster.sharding == "full":
        if objection := objection_to_sharding(source, settings, device_type):
            raise BadInput(
                f"cluster.sharding: {settings.model.name} cannot be sharded, since {objection}. Set it to auto."
            )
        return fewest or most_workers
    if fewest == 1 or objection_to_sharding(source, settings, device_type):
        return 0
    if fewest:
        return fewest
    thinnest = sizes.on_each_of(most_workers)  # which may still do, with the exact rungs
    would_stream = plan_streaming(sizes, settings, room_mb, device_type) is not None
    return 0 if would_stream or thinnest.total_mb + thinnest.gathered_mb >= sizes.total_mb else most_workers


class ShardedModel:
    """Shards a model whose weights lie off the device, a layer at a time, so that they are never in memory together."""

    def __init__(self, module: Any, device: torch.device, group: ShardGroup, offloader: Offloader) -> None:
        has_an_adapter = hasattr(module, "peft_config")
        self._root = module.get_base_model() if has_an_adapter else module
        self._group, self._offloader, self._device = group, offloader, device
        self._mesh = _Mesh(device.type, group.position, group.size)
        self._adapter = {weight for weight in module.parameters() if has_an_adapter and weight.requires_grad}
        self._units: dict[Any, tuple[Unit, list[Any]]] = {}  # by module, with its sharded weights
        self._gathers_starting_weights = False
        for tensor in (*self._adapter, *module.buffers()):
            tensor.data = tensor.data.to(device)
        for owner in (*layers_of(self._root), self._root):
            self._shard(owner, dtype=None if has_an_adapter else torch.float32)
            offloader.release_all()
            trim_heap()
        self._root.set_reduce_scatter_unused_params(True)  # so that all workers reduce the same weights
        self._root.register_forward_pre_hook(self._begin_a_pass, prepend=True)
        self._has_run, self._ever_registered = False, set[nn.Parameter]()  # FSDP swaps shards and gathered weights

    def reset(self) -> None:
        """Free the weights that are gathered, and forget any pass that was cut short."""
        if not self._has_run:  # FSDP sets itself up in the first pass
            return
        if not self._adapter:
            # FSDP keeps the gradients of gathered weights, and would add the next pass to them, however much later.
            self._ever_registered.update(self._root.parameters())
            for weight in self._ever_registered:
                weight.grad = None
        self._root.reset_iter_state()

    def trained_shards(self) -> dict[str, Shard]:
        """Allocate the gradients, and return the trained shards by name. A short weight may have no row here."""
        self.reset()
        self._root.zero_grad()
        names, shards = {weight: name for name, weight in self._root.named_parameters()}, {}
        for unit, weights in self._units.values():
            trained = [weight for weight in weights if weight.requires_grad]
            lengths = [len(_padded(weight)) for weight in trained]
            unit.gradient = torch.zeros(sum(lengths), device=self._device)
            for weight, gradient in zip(trained, unit.gradient.split(lengths), strict=True):
                weight.register_post_accumulate_grad_hook(partial(_drop_fsdps_gradient, self._group))
                own, first = (
                    weight.to_local().detach(),
                    self._group.position * -(-len(weight) // self._group.size),
                )
                rows = range(first, first + len(own))
                shards[names[weight]] = Shard(own, gradient[: own.numel()].view_as(own), rows, weight.shape)
        return {name: shards[name] for name in names.values() if name in shards}

    def keep_the_starting_weights(self, offloader: Offloader) -> None:
        """Copy this worker's shards off the device."""
        self._offloader = offloader
        for unit, _ in self._units.values():
            copies = ((shard, self._offloader.offload(shard)) for shard in unit.weights)
            unit.starting_weights = [shard.to("cpu", copy=True) if copy is None else copy for shard, copy in copies]

    @contextmanager
    def with_the_starting_weights(self) -> Iterator[None]:
        """Have the model compute with the starting weights. No pass in here may take a gradient."""
        self._gathers_starting_weights = True
        try:
            yield
        finally:
            self._gathers_starting_weights = False
            self._offloader.release_all()

    def whole_units(self) -> Iterator[dict[str, Tensor]]:
        """Yield the model's `state_dict` in parts, each gathered from all workers and freed before the next."""
        self.reset()
        for owner, names in names_by_layer(self._root):
            owner.unshard()
            yield {name: self._root.get_parameter_or_buffer(name).detach() for name in names}
            owner.reshard()

    def _shard(self, owner: Any, dtype: torch.dtype | None) -> None:
        passed_over = self._adapter.union(*(weights for _, weights in self._units.values()))
        for weight in set(owner.parameters()) - passed_over:
            weight.data = weight.data.to(self._device, dtype).contiguous()
        fully_shard(owner, mesh=self._mesh, ignored_params=self._adapter)
        weights = list(dict.fromkeys(each for each in _children_first(owner) if each not in passed_over))
        unit = Unit([_padded(weight).view(torch.uint8) for weight in weights])
        self._units[owner], number = (unit, weights), self._group.register_unit(unit)
        owner.set_custom_all_gather(_AllGather(self, unit, number))
        owner.set_custom_reduce_scatter(_ReduceScatter(self._group, number))

    def _begin_a_pass(self, *_: Any) -> None:
        self.reset()  # after an evaluation FSDP keeps the outer weights, which an update has since made stale
        self._has_run = True
        self._group.begin_a_pass()

    def gather(self, number: int, into: Tensor) -> None:
        buffer = into.view(torch.uint8).view(self._group.size, -1)
        self._group.all_gather(number, buffer, starting_weights=self._gathers_starting_weights)


def without_saved_casts() -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context in which autocast's copies of weights are not saved, but cast again in the backward pass.

    FSDP frees a layer's weights after its pass. Their copies would stay, and add up to the whole model.
    """

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        copy: Any = saved if saved._base is None else saved._base
        is_a_cast = copy.grad_fn is not None and copy.grad_fn.name() == "ToCopyBackward0"
        weight = getattr(copy.grad_fn.next_functions[0][0], "variable", None) if is_a_cast else None
        if not isinstance(weight, nn.Parameter):
            detached = saved.detach()  # or an output would hold its own graph
            return lambda: detached
        dtype, view = saved.dtype, (saved.size(), saved.stride(), saved.storage_offset())
        return lambda: weight.detach().to(dtype).as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


class _FsdpCommunication:
    """What FSDP asks of any collective that stands in for its own."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


@dataclass
class _AllGather(_FsdpCommunication):
    model: ShardedModel
    unit: Unit
    number: int
    is_checked: bool = False

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        if not self.is_checked:  # the workers serve each other from their units, which must be laid out as FSDP's are
            expected = input_tensor.view(torch.uint8).split([len(each) for each in self.unit.weights])
            if not all(map(torch.equal, expected, self.unit.weights)):
                raise Halt(
                    f"PyTorch {torch.__version__} lays out shards in a way that moro does not know. Upgrade moro."
                )
            self.is_checked = True
        self.model.gather(self.number, output_tensor)


@dataclass
class _ReduceScatter(_FsdpCommunication):
    group: ShardGroup
    number: int

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        buffer = input_tensor.view(self.group.size, -1)
        if self.group.is_accumulating:
            self.group.reduce_scatter(self.number, buffer)
        else:
            output_tensor.copy_(buffer[self.group.position])


class _Mesh(DeviceMesh):
    """A mesh that only knows its shape. PyTorch's own needs the default process group, which cannot lose a worker."""

    def __init__(self, device_type: str, position: int, size: int) -> None:
        super().__init__(device_type, list(range(size)), _init_backend=False, _rank=position)
        self._group = dist.ProcessGroup(position, size)

    def get_group(self, mesh_dim: int | str | None = None) -> dist.ProcessGroup:
        return self._group


def _drop_fsdps_gradient(group: ShardGroup, weight: Tensor) -> None:
    """Free what FSDP has left on a weight. No collector sees into this hook, so it must not hold the model."""
    if group.is_accumulating:
        weight.grad = None


def _padded(weight: Any) -> Tensor:
    """Return a flat view of this worker's rows of a weight, with the zeros that make all workers' equally long."""
    own: Tensor = weight.to_local().detach()
    return own.new_empty(0).set_(own.untyped_storage())


def _children_first(module: nn.Module) -> Iterator[nn.Parameter]:
    """Yield a module's weights in the order in which FSDP lays them out."""
    for child in module.children():
        yield from _children_first(child)
    yield from module.parameters(recurse=False)


def _weights_outside(layers: nn.ModuleList, module: nn.Module) -> Iterator[nn.Parameter]:
    if module is not layers:
        yield from module.parameters(recurse=False)
        for child in module.children():
            yield from _weights_outside(layers, child)
