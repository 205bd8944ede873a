"""The state of one of several ranks. The leader saves it for all, and sends it to all when the run goes back."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from moro_core.integrations.ranks.channel import Call, Channel
from moro_core.integrations.ranks.task import RankTask
from moro_core.integrations.script import Script, Stateful
from moro_core.integrations.state import ScriptState


class RankState(ScriptState):
    """A `ScriptState` on one of several ranks. The engine calls the leader's, which brings in the followers'."""

    needs_all_ranks: bool  # whether they all take part in a pass of any one

    def __init__(
        self, script: Script, parts: Mapping[str, Stateful], cleanup: ExitStack, channel: Channel, task: RankTask
    ) -> None:
        self._channel, self._task = channel, task
        super().__init__(script, parts, cleanup)

    @property
    def is_dirty(self) -> bool:
        """Whether the state must not be saved. That includes any time at which the followers cannot be asked."""
        return self._is_dirty or not self._channel.followers_listen

    @is_dirty.setter
    def is_dirty(self, value: bool) -> None:
        self._is_dirty = value

    def begin_gradient(self, target_tokens: int) -> None:
        self._task.refuse_an_attempt_out_of_step()
        self._begin_an_attempt()
        if not target_tokens:
            self._task.run_without_a_target(self.backward)

    @contextmanager
    def running_a_share(self) -> Iterator[None]:
        """Surround this rank's share of some work."""
        yield

    def end_the_share(self) -> None:
        """Do what the other ranks still need of this one, whether or not its own share has failed."""

    def add_missing_gradients(self, trained: set[str]) -> None:
        """Give zeros to the weights that only other ranks have used. The optimizer passes over those that none has."""
        for name, weight in self.weights.items():
            if name in trained and weight.grad is None:
                weight.grad = torch.zeros_like(weight)

    @abstractmethod
    def finish_the_gradient(self) -> None:
        """Complete a gradient of which every rank has run its share."""

    def _begin_an_attempt(self) -> None:
        self.discard_gradients()

    def _while_the_followers(self, method: Callable[..., object], *arguments: Any) -> AbstractContextManager[None]:
        """As the leader, have each follower call a method of its own state, and do the counterpart meanwhile."""
        return self._channel.carrying_out(Call(method.__name__, arguments))

    def _buffer_values(self) -> dict[str, Tensor]:
        return {name: getattr(*home) for name, home in self._buffers.items()}
