"""Working with the trained weights of a checkpoint, without going back to it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.tensors import read_tensors
from moro_core.device.memory import Memory
from moro_core.training.learner import Learner


class NoRoomForACopy(Exception):
    """RAM cannot hold a second copy of the trained weights."""


@contextmanager
def weights_put_back(learner: Learner, memory: Memory) -> Iterator[None]:
    """Let the trained weights be changed for a while, and then restore them bit for bit."""
    if learner.gradients_mb > memory.spare_ram_mb():
        raise NoRoomForACopy
    try:
        own = {name: weight.detach().to("cpu", copy=True) for name, weight in learner.weights.items()}
    except (RuntimeError, MemoryError):
        raise NoRoomForACopy from None
    was_torn = learner.torn
    try:
        yield
    finally:
        for name, value in own.items():
            learner.weights[name].detach().copy_(value)
        learner.torn = was_torn


@torch.no_grad()
def move_towards(learner: Learner, checkpoint: Checkpoint, keep: float) -> None:
    """Shrink each weight's distance from its value in `checkpoint` to the share `keep`, in place."""
    learner.torn = True
    for weight, saved in _pairs(learner, checkpoint):
        if keep:
            weight.lerp_(saved.to(weight), 1 - keep)
        else:
            weight.copy_(saved)


@torch.no_grad()
def largest_change(learner: Learner, checkpoint: Checkpoint) -> float:
    """Return the furthest that any one value has moved since `checkpoint`."""
    changes = ((weight - saved.to(weight)).abs_() for weight, saved in _pairs(learner, checkpoint) if weight.numel())
    return max((float(change.max()) for change in changes), default=0.0)


def _pairs(learner: Learner, checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
    for key, saved in read_tensors(checkpoint, prefix="weight/"):
        if (weight := learner.weights.get(key.removeprefix("weight/"))) is not None:
            yield weight, saved
