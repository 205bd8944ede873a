"""The state of a rank under FSDP2, which holds one shard of the weights and of the optimizer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.utils._pytree import tree_map, tree_map_only

from moro_core.checkpoints.folder import Checkpoint, Saved
from moro_core.checkpoints.tensors import are_finite, read_tensors
from moro_core.device.budget import MB
from moro_core.engine.state import NoRoomForACopy
from moro_core.integrations.model import local_part
from moro_core.integrations.ranks.channel import Channel
from moro_core.integrations.ranks.fsdp_internals import reshard
from moro_core.integrations.ranks.state import RankState
from moro_core.integrations.ranks.task import ShardedTask
from moro_core.integrations.script import Script, Stateful

T = TypeVar("T")
_SHARD = "shard of a DTensor"


class FsdpState(RankState):
    """A checkpoint holds the whole state of each rank, under its number. The leader reads and writes them all."""

    needs_all_ranks = True

    def __init__(
        self, script: Script, parts: Mapping[str, Stateful], cleanup: ExitStack, channel: Channel, task: ShardedTask
    ) -> None:
        self._model, self._vote = script.model, task.vote
        super().__init__(script, parts, cleanup, channel, task)
        self._norm = 0.0
        self._copies: list[Tensor] = []

    # The gradient

    @contextmanager
    def running_a_share(self) -> Iterator[None]:
        with self._vote.in_force():
            yield

    def end_the_share(self) -> None:
        self._vote.end_the_share()

    def _begin_an_attempt(self) -> None:
        self.discard_gradients()
        self._vote.begin_gradient()
        super().discard_gradients()  # of the passes that this rank has served while it waited

    def end_gradient(self) -> None:
        self._vote.end_gradient()

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._vote.is_accumulating = False

    def finish_the_gradient(self) -> None:
        """Take the norm, which needs all ranks. FSDP has reduced the gradient already."""
        self._norm = super().unscaled_norm()

    def unscaled_norm(self) -> float:
        return self._norm

    # Saving and restoring

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        tensors = {_prefix(0) + name: tensor for name, tensor in super().tensors().items()}
        with self._while_the_followers(self._send_own_tensors):
            for rank in self._channel.followers:
                tensors |= {_prefix(rank) + name: tensor for name, tensor in self._channel.receive_tensors(rank)}
        return tensors

    def outline(self) -> Any:
        return self._on_every_rank(self._own_outline)

    def restore(self, saved: Saved) -> None:
        self.mark_dirty()
        with self._while_the_followers(self._load_own_shard, saved.checkpoint, saved.state.outline, saved.state.scaler):
            self._load_own_shard(saved.checkpoint, saved.state.outline, saved.state.scaler)
        self.load_history(saved.state.history)
        self.mark_clean()

    def _send_own_tensors(self) -> None:
        self._channel.send_tensors(super().tensors().items(), to=[0])

    def _own_outline(self) -> Any:
        self._task.undo_an_open_step()
        return super().outline()

    def _load_own_shard(self, checkpoint: Checkpoint, outlines: list[Any], scaler: dict[str, Any]) -> None:
        reshard(self._model)
        self._load_tensors(self._own_tensors_in(checkpoint, ""), outlines[self._channel.rank])
        self.load_scaler_state(scaler)

    def _own_tensors_in(self, checkpoint: Checkpoint, prefix: str) -> Iterator[tuple[str, Tensor]]:
        """Return this rank's tensors in a checkpoint. Every rank has to call this, and to read to the end."""

        def of_rank(rank: int) -> Iterator[tuple[str, Tensor]]:
            for name, tensor in read_tensors(checkpoint, _prefix(rank) + prefix):
                yield name.removeprefix(_prefix(rank)), tensor

        if self._channel.rank:
            return self._channel.receive_tensors(0)
        for rank in self._channel.followers:
            self._channel.send_tensors(of_rank(rank), to=[rank])
        return of_rank(0)

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = tree_map_only(DTensor, _taken_apart, super()._state())
        return state

    def _load_state(self, state: dict[str, Any]) -> None:
        def put_together(value: Any) -> Any:
            if not _is_taken_apart(value):
                return value
            local, shape, placement = value[_SHARD]
            placements = [{"replicated": Replicate(), "partial": Partial()}.get(placement) or Shard(placement)]
            whole = torch.empty(shape, device="meta")
            return DTensor.from_local(local, weight.device_mesh, placements, shape=whole.shape, stride=whole.stride())

        weight: Any = next(iter(self.weights.values()))
        super()._load_state(tree_map(put_together, state, is_leaf=_is_taken_apart))

    # Looking at the weights

    @property
    def is_finite(self) -> bool:
        if not self._channel.followers_listen:  # the script has left its loop
            return self._is_finite_here()
        return all(self._on_every_rank(self._is_finite_here))

    @property
    def weights_mb(self) -> float:
        return sum(shard.nbytes for shard in self._shards()) / MB

    def largest_change_since(self, checkpoint: Checkpoint) -> float:
        return max(self._on_every_rank(self._largest_change_here, checkpoint))

    def move_towards(self, checkpoint: Checkpoint, keep: float) -> None:
        self._on_every_rank(self._move_here, checkpoint, keep)

    @contextmanager
    def weights_put_back(self, spare_ram_mb: float) -> Iterator[None]:
        if self.weights_mb * self._channel.size > spare_ram_mb:  # the ranks may share one machine
            raise NoRoomForACopy
        was_dirty = self._is_dirty
        try:
            if not all(self._on_every_rank(self._copy_the_shards)):
                raise NoRoomForACopy
            yield
        finally:
            if self._channel.followers_listen:
                self._on_every_rank(self._put_the_shards_back)
                self.is_dirty = was_dirty

    def _is_finite_here(self) -> bool:
        return are_finite(self._shards())

    def _largest_change_here(self, checkpoint: Checkpoint) -> float:
        return super().largest_change_since(checkpoint)

    def _move_here(self, checkpoint: Checkpoint, keep: float) -> None:
        reshard(self._model)
        super().move_towards(checkpoint, keep)

    def _copy_the_shards(self) -> bool:
        with suppress(RuntimeError, MemoryError):
            self._copies = [shard.to("cpu", copy=True) for shard in self._shards()]
        return bool(self._copies)

    def _put_the_shards_back(self) -> None:
        for shard, copy in zip(self._shards(), self._copies, strict=False):
            shard.copy_(copy)
        self._copies = []

    def _beside(self, checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
        for key, saved in self._own_tensors_in(checkpoint, "weight/"):
            if (weight := self.weights.get(key.removeprefix("weight/"))) is not None:
                yield local_part(weight), saved

    def _shards(self) -> list[Tensor]:
        return list(map(local_part, self.weights.values()))

    def _on_every_rank(self, method: Callable[..., T], *arguments: Any) -> list[T]:
        """As the leader, call a method on all ranks, and return their results."""
        with self._while_the_followers(self._call_and_exchange, method.__name__, *arguments):
            return self._call_and_exchange(method.__name__, *arguments)

    def _call_and_exchange(self, method: str, *arguments: Any) -> list[Any]:
        return self._channel.exchange(getattr(self, method)(*arguments))


def _prefix(rank: int) -> str:
    return f"rank {rank}/"


def _taken_apart(tensor: DTensor) -> dict[str, Any]:
    [placement] = tensor.placements
    kind = placement.dim if isinstance(placement, Shard) else "partial" if placement.is_partial() else "replicated"
    return {_SHARD: [local_part(tensor), list(tensor.shape), kind]}


def _is_taken_apart(value: Any) -> bool:
    return isinstance(value, dict) and _SHARD in value
