"""The set-ups with several ranks that moro cannot heal, and so only monitors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moro_core.integrations.model import is_a_shard, is_sharded
from moro_core.integrations.ranks.ddp import world_size, wrapper_in
from moro_core.integrations.ranks.fsdp_internals import missing_in_torch, obstacle_in_the_units

_PARALLEL_OTHERWISE = "a Trainer whose processes are parallel in another way than DDP or FSDP2"


def obstacle_in_a_loop(model: nn.Module, optimizer: torch.optim.Optimizer, total_steps: int) -> str:
    """Return why a plain loop on several ranks can only be monitored, or nothing. Every rank has to call this."""
    steps = [total_steps] * world_size()
    dist.all_gather_object(steps, total_steps)
    if len(set(steps)) > 1:
        return "ranks with unequal numbers of batches"
    trained = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
    if is_sharded(model):
        if not all(map(is_a_shard, trained)):
            return "FSDP2 beside trained weights that it does not shard"
        return missing_in_torch() or obstacle_in_the_units(model)
    if not (ddp := wrapper_in(model)):
        return "a loop with several processes whose model uses neither DistributedDataParallel nor fully_shard"
    synchronised = {id(each) for name, each in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
    obstacles = {
        "DDP over only some of the ranks": ddp.process_group.size() != world_size(),
        "DDP with a communication hook": bool(getattr(ddp, "_comm_hooks", None)),
        "DDP beside weights that it does not synchronise": any(id(each) not in synchronised for each in trained),
        "DDP with a sharded optimizer": hasattr(optimizer, "consolidate_state_dict"),
    }
    return _first_of(obstacles) or _obstacle_to_averaging(model)


def obstacle_in_a_trainer(trainer: Any) -> str:
    """Return why a Trainer's way to use its processes can only be monitored, or nothing."""
    accelerator, ranks = trainer.accelerator, trainer.args.world_size
    parallelism = getattr(accelerator, "parallelism_config", None)
    if getattr(trainer, "is_distributed_loading_by_transformers", False):
        return "a model that was sharded while it was loaded"
    if trainer.is_fsdp_enabled:
        plugin = accelerator.state.fsdp_plugin
        obstacles = {
            "FSDP1": plugin.fsdp_version != 2,
            _PARALLEL_OTHERWISE: parallelism is not None and parallelism.dp_shard_size != ranks,
            "FSDP2 with CPU offload": type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy",
            "FSDP2 with ignored modules": bool(plugin.ignored_modules),
        }
        return _first_of(obstacles) or missing_in_torch()
    if ranks == 1:
        return ""
    uses_ddp = accelerator.distributed_type in ("MULTI_CPU", "MULTI_GPU")
    if not uses_ddp or (parallelism is not None and parallelism.dp_replicate_size != ranks):
        return _PARALLEL_OTHERWISE
    return _obstacle_to_averaging(trainer.model)


def _obstacle_to_averaging(model: nn.Module) -> str:
    if any(map(is_a_shard, model.parameters())):
        return "DDP with sharded weights"
    is_sparse = any(isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.sparse for each in model.modules())
    return "DDP with sparse gradients" if is_sparse else ""


def _first_of(obstacles: dict[str, bool]) -> str:
    return next((name for name, applies in obstacles.items() if applies), "")
