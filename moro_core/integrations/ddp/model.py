"""A model in DistributedDataParallel: whether it can be healed, and the wrapper's work, done at moro's own time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from moro_core.model.layers import replaced

_BUCKET_BYTES = 25 * 2**20  # as DDP's own


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def wrapper_in(model: nn.Module) -> DistributedDataParallel | None:
    """Return a model's DDP wrapper, if it has one and there are several ranks."""
    wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
    return next(wrappers, None) if world_size() > 1 else None


def obstacle_in_a_loop(model: nn.Module, optimizer: torch.optim.Optimizer, total_steps: int) -> str:
    """Return why a plain loop on several ranks can only be monitored, or nothing. Every rank has to call this."""
    if not (ddp := wrapper_in(model)):
        return "a loop with several processes whose model is not a DistributedDataParallel"
    synchronised = {
        id(weight) for name, weight in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore
    }
    trained = (weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad)
    steps = torch.tensor([total_steps, -total_steps], device=ddp.device)
    dist.all_reduce(steps, dist.ReduceOp.MAX)
    obstacles = {
        "DDP over only some of the ranks": ddp.process_group.size() != world_size(),
        "DDP with a communication hook": bool(getattr(ddp, "_comm_hooks", None)),
        "DDP beside weights that it does not synchronise": any(id(each) not in synchronised for each in trained),
        "DDP with a sharded optimizer": hasattr(optimizer, "consolidate_state_dict"),
        "ranks with unequal numbers of batches": bool(steps.sum()),
    }
    return next((name for name, applies in obstacles.items() if applies), obstacle_in_the_weights(model))


def obstacle_in_the_weights(model: nn.Module) -> str:
    """Return why moro cannot average a model's gradients, or nothing."""
    if any(hasattr(weight, "to_local") for weight in model.parameters()):
        return "a model with sharded weights"
    is_sparse = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in model.modules())
    return "DDP with sparse gradients" if is_sparse else ""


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
        bucket, size = list[Tensor](), 0
        for tensor in (each for each in tensors if (each.dtype, each.device) == kind):
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket
