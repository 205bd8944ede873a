"""All that the loop and its step know of who trains beside them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from moro_core.errors import BadInput
from moro_core.run.events import Event
from moro_core.training.fitting import Fitted


@dataclass(frozen=True)
class Task:
    step: int
    samples: Sequence[int]
    learning: bool


class Peers(Protocol):
    @property
    def world_size(self) -> int: ...

    def share_of(self, samples: Sequence[int]) -> Sequence[int]:
        """Those that this worker would run."""

    def fit(self, task: Task, fit_here: Callable[[Task], Fitted]) -> Fitted:
        """As `fit_here` would, gradient included, but with each worker running a share."""

    def commit(self, record: Sequence[Event]) -> None:
        """The last gradient has been applied, and `record` is about to be written. Never raises."""

    def between_steps(self) -> None:
        """Workers come and go here."""

    def drain(self, rank: int) -> str:
        """Have a worker leave at the next `between_steps`. Returns the answer, or raises `BadInput`."""


class Alone:
    world_size = 1

    def share_of(self, samples: Sequence[int]) -> Sequence[int]:
        return samples

    def fit(self, task: Task, fit_here: Callable[[Task], Fitted]) -> Fitted:
        return fit_here(task)

    def commit(self, record: Sequence[Event]) -> None:
        pass

    def between_steps(self) -> None:
        pass

    def drain(self, rank: int) -> str:
        raise BadInput("the run has only one worker. Stop it instead")
