"""How workers share a step. This is all that the engine knows of training on several devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from moro_core.errors import BadInput
from moro_core.healing.ladder import Plan
from moro_core.run import events
from moro_core.run.rewards import Rewards


@dataclass(frozen=True)
class Work:
    """Samples to go through the model, for their gradient or only for their loss."""

    step: int
    samples: Sequence[int]
    training: bool
    step_mean: float = 0.0  # for a task that has one
    worker: int = 0  # the position in its group of the worker whose share this is


@dataclass(frozen=True)
class Totals:
    """The summed loss and the token counts of some rows."""

    summed_loss: float
    tokens: int
    target_tokens: int
    by_row: list[tuple[int, float, int]] = field(default_factory=list)  # where known: sample, loss, target tokens
    rewards: list[Rewards] = field(default_factory=list)

    @property
    def loss(self) -> float | None:
        """The mean over the target tokens, or None if there are none."""
        return self.summed_loss / self.target_tokens if self.target_tokens else None

    @staticmethod
    def of_all(parts: Sequence["Totals"]) -> "Totals":
        """Return the totals of the rows of all the parts."""
        return Totals(
            sum(part.summed_loss for part in parts),
            sum(part.tokens for part in parts),
            sum(part.target_tokens for part in parts),
            [row for part in parts for row in part.by_row],
            [sample for part in parts for sample in part.rewards],
        )


@dataclass(frozen=True)
class StepResult:
    """What came of some `Work`. In training, the gradient of the mean loss lies on the weights."""

    totals: Totals
    plan: Plan
    touched: list[events.SampleTouched]  # the samples that were clamped
    began: float  # when the attempt that succeeded did, on the monotonic clock
    other_plans: tuple[int, ...] = ()  # a checksum of each other worker's


Compute = Callable[[Work], StepResult]
"""Does some work on this worker alone."""


class Collective(Protocol):
    """The workers of a run, as seen by the one that runs the loop."""

    @property
    def world_size(self) -> int:
        """How many workers train."""

    def own_share(self, samples: Sequence[int]) -> Sequence[int]:
        """Return those of `samples` that this worker would run."""

    def run(self, work: Work, compute: Compute) -> StepResult:
        """Return what `compute(work)` would, and leave the same gradient, but have each worker run a share."""

    def poll(self) -> None:
        """Interrupt `compute` with an exception that `run` handles, if a worker was lost meanwhile."""

    def commit(self, record: Sequence[events.Event]) -> None:
        """Have all workers apply the last gradient, as this one has. `record` is the step's events. It never raises."""

    def between_steps(self) -> None:
        """Let workers come and go."""

    def drain(self, rank: int) -> str:
        """Have a worker leave at the next `between_steps`. Return the answer for the user, or raise `BadInput`."""


class SingleWorker:
    """The `Collective` of a run with one worker, which has nothing to share."""

    world_size = 1

    def own_share(self, samples: Sequence[int]) -> Sequence[int]:
        """Return all the samples."""
        return samples

    def run(self, work: Work, compute: Compute) -> StepResult:
        """Do all the work here."""
        return compute(work)

    def poll(self) -> None:
        """Do nothing, since no other worker can be lost."""

    def commit(self, record: Sequence[events.Event]) -> None:
        """Do nothing, since this worker has applied the gradient."""

    def between_steps(self) -> None:
        """Do nothing, since no worker comes or goes."""

    def drain(self, rank: int) -> str:
        """Refuse to drain the only worker."""
        raise BadInput("the run has only one worker. Stop it instead")
