"""A model in DistributedDataParallel: the wrapper's work, done at moro's own time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moro_core.checkpoints.tensors import in_groups
from moro_core.model.layers import replaced

_BUCKET_BYTES = 25 * 2**20  # as DDP's own


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def wrapper_in(model: nn.Module) -> DistributedDataParallel | None:
    """Return a model's DDP wrapper, if it has one."""
    return next((each for each in model.modules() if isinstance(each, DistributedDataParallel)), None)


def without_communication(ddp: DistributedDataParallel | None) -> AbstractContextManager[None]:
    """Have calls of the wrapper go straight to its module. `no_sync` would still broadcast buffers in each forward."""
    if ddp is None:
        return nullcontext()

    def forward(*arguments: Any, **keywords: Any) -> Any:
        if ddp.device_ids and (arguments or keywords):  # the wrapper moves its inputs there
            (arguments,), (keywords,) = ddp.to_kwargs(arguments, keywords, ddp.device_ids[0])
        return ddp.module(*arguments, **keywords)

    return replaced(ddp, forward=forward)


def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor with its mean over all ranks."""
    _in_buckets(tensors, lambda flat: dist.all_reduce(flat.div_(world_size())))


def copy_from_rank_0(tensors: Sequence[Tensor]) -> None:
    """Give every rank the first one's values of these tensors."""
    _in_buckets(tensors, lambda flat: dist.broadcast(flat, 0))


@torch.no_grad()
def _in_buckets(tensors: Sequence[Tensor], collective: Callable[[Tensor], object]) -> None:
    for bucket in _buckets(tensors):
        if len(bucket) == 1 and bucket[0].is_contiguous():  # a large tensor needs no copy
            collective(bucket[0])
            continue
        collective(flat := torch.cat([each.reshape(-1) for each in bucket]))
        for tensor, part in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yield the tensors in groups of one type and device, each small enough to be copied."""
    for kind in dict.fromkeys((each.dtype, each.device) for each in tensors):
        alike = {place: each for place, each in enumerate(tensors) if (each.dtype, each.device) == kind}
        yield from ([alike[place] for place in places] for places in in_groups(alike, _BUCKET_BYTES))


def collectives_so_far() -> int:
    """Return how many collectives this process has called, in all its groups."""
    count = 0
    for group in dist.distributed_c10d._world.pg_map:
        with suppress(RuntimeError):  # its backend does not count
            count += cast("Any", group)._get_sequence_number_for_group()
    return count
