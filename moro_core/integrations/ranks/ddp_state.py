"""The state of a rank under DDP, which has the same weights and optimizer as every other."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from moro_core.checkpoints.folder import Checkpoint, Saved
from moro_core.checkpoints.tensors import read_tensors
from moro_core.integrations.ranks.channel import Channel
from moro_core.integrations.ranks.ddp import average, copy_from_rank_0
from moro_core.integrations.ranks.state import RankState
from moro_core.integrations.ranks.task import RankTask
from moro_core.integrations.script import Script, Stateful

_PARTS_OF_EACH_RANK = ("random", "data")


class DdpState(RankState):
    """A checkpoint is the leader's state, and what differs by rank: the random state, and the place in the data."""

    needs_all_ranks = False

    def __init__(
        self, script: Script, parts: Mapping[str, Stateful], cleanup: ExitStack, channel: Channel, task: RankTask
    ) -> None:
        self._shares_buffers = bool(script.ddp and script.ddp.broadcast_buffers)
        # The followers' part comes last, so that it overwrites what a follower has loaded of the leader's.
        followers = _Part(self._collect_own_states, self._load_own_state)
        super().__init__(script, {**parts, "followers": followers}, cleanup, channel, task)

    def finish_the_gradient(self) -> None:
        """Do what the DDP wrapper would have."""
        average(self.gradients())
        if self._shares_buffers:
            copy_from_rank_0(list(self._buffer_values().values()))

    def restore(self, saved: Saved) -> None:
        """Take all ranks back to a checkpoint. Only the leader reads it, so no other needs the run directory."""
        super().restore(saved)
        with self._while_the_followers(self._receive_a_checkpoint, saved.state.outline, saved.state.scaler):
            self._channel.send_tensors(read_tensors(saved.checkpoint), to=self._channel.followers)

    def move_towards(self, checkpoint: Checkpoint, keep: float) -> None:
        super().move_towards(checkpoint, keep)
        self._share_the_weights_if_needed()

    @contextmanager
    def weights_put_back(self, spare_ram_mb: float) -> Iterator[None]:
        try:
            with super().weights_put_back(spare_ram_mb):
                yield
        finally:
            self._share_the_weights_if_needed()

    def _share_the_weights_if_needed(self) -> None:
        """Let the followers try out the leader's weights too, if their passes enter its loss."""
        if self._task.communicates and self._channel.followers_listen:
            with self._while_the_followers(self._copy_the_leaders_weights):
                self._copy_the_leaders_weights()

    def _copy_the_leaders_weights(self) -> None:
        with self._channel.or_lost():
            copy_from_rank_0(list(self.weights.values()))

    def _receive_a_checkpoint(self, outline: Any, scaler: dict[str, Any]) -> None:
        self._load_tensors(self._channel.receive_tensors(0), outline)
        self.load_scaler_state(scaler)

    def _collect_own_states(self) -> list[dict[str, Any]]:
        with self._while_the_followers(self._send_own_state):
            return self._channel.from_the_followers()

    def _send_own_state(self) -> None:
        self._task.undo_an_open_step()
        buffers = {} if self._shares_buffers else {name: each.cpu() for name, each in self._buffer_values().items()}
        parts = {name: part.state_dict() for name, part in self._parts.items() if name in _PARTS_OF_EACH_RANK}
        self._channel.send_to_the_leader({"buffers": buffers, "parts": parts})

    def _load_own_state(self, of_the_followers: list[dict[str, Any]]) -> None:
        if not self._channel.rank:
            return
        own, buffers = of_the_followers[self._channel.rank - 1], self._buffer_values()
        for name, values in own["buffers"].items():
            buffers[name].copy_(values)
        for name, part in own["parts"].items():
            self._parts[name].load_state_dict(part)


class _Part:
    """Two functions as a `Stateful`."""

    def __init__(self, save: Callable[[], Any], load: Callable[[Any], None]) -> None:
        self._save, self._load = save, load

    def state_dict(self) -> Any:
        return self._save()

    def load_state_dict(self, state: Any) -> None:
        self._load(state)
