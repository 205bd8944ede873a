"""The state of one of several ranks. The leader saves it for all, and sends it to all when the run goes back."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from moro_core.checkpoints.folder import Saved
from moro_core.checkpoints.tensors import read_tensors
from moro_core.integrations.ddp.channel import Channel, Restore, SendOwnState
from moro_core.integrations.script import Script, Stateful
from moro_core.integrations.state import ScriptState

_PARTS_OF_EACH_RANK = ("random", "data")


class RankState(ScriptState):
    """A `ScriptState` whose checkpoints also hold what differs by rank: the random state, and the place in the data."""

    def __init__(self, script: Script, parts: Mapping[str, Stateful], cleanup: ExitStack, channel: Channel) -> None:
        self._channel = channel
        self._shares_buffers = bool(script.ddp and script.ddp.broadcast_buffers)
        # The followers' part comes last, so that it overwrites what a follower has loaded of the leader's.
        super().__init__(script, {**parts, "followers": _Followers(self, channel)}, cleanup)

    @property
    def is_dirty(self) -> bool:
        """Whether the state must not be saved. That includes any time at which the followers cannot be asked."""
        return self._is_dirty or not self._channel.followers_listen

    @is_dirty.setter
    def is_dirty(self, value: bool) -> None:
        self._is_dirty = value

    def shared_buffers(self) -> list[Tensor]:
        """Return the buffers that DDP would copy from rank 0 to the others."""
        return [getattr(*home) for home in self._buffers.values()] if self._shares_buffers else []

    def own_state(self) -> dict[str, Any]:
        """Return what this rank does not have in common with the leader."""
        buffers = {} if self._shares_buffers else {name: getattr(*home).cpu() for name, home in self._buffers.items()}
        parts = {name: part.state_dict() for name, part in self._parts.items() if name in _PARTS_OF_EACH_RANK}
        return {"buffers": buffers, "parts": parts}

    def load_own_state(self, state: dict[str, Any]) -> None:
        for name, values in state["buffers"].items():
            getattr(*self._buffers[name]).copy_(values)
        for name, part in state["parts"].items():
            self._parts[name].load_state_dict(part)

    def restore(self, saved: Saved) -> None:
        """Take all ranks back to a checkpoint. Only the leader is asked to."""
        super().restore(saved)
        self._channel.tell(Restore(saved.state.outline, saved.state.scaler))
        self._channel.send_tensors(read_tensors(saved.checkpoint))

    def restore_from_the_leader(self, order: Restore) -> None:
        self._load_tensors(self._channel.receive_tensors(), order.outline)
        self.load_scaler_state(order.scaler)


class _Followers:
    """The followers' own states, as one part of the leader's checkpoint."""

    def __init__(self, state: RankState, channel: Channel) -> None:
        self._state, self._channel = state, channel

    def state_dict(self) -> list[dict[str, Any]]:
        self._channel.tell(SendOwnState())
        return self._channel.from_the_followers()

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        if rank := self._channel.rank:
            self._state.load_own_state(states[rank - 1])
