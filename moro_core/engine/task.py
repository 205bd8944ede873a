"""What is trained. This is all that the engine knows of a model, its data and its loss.

A sample is a number that the task gives meaning to. A row is a sample as it goes through the model.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor

from moro_core.healing.ladder import Limits
from moro_core.run.events import SampleTouched
from moro_core.run.ledger import Origin
from moro_core.run.rewards import Rewards
from moro_core.run.rungs import Mode

Backward = Callable[[Tensor], None]
"""Runs the backward pass of a loss."""


class Row(Protocol):
    """The smallest thing that can go through the model: a sample, or one window of a clamped sample."""

    @property
    def index(self) -> int:
        """The sample that this row comes from."""

    @property
    def target_tokens(self) -> int:
        """The row's weight in the step's mean loss: its target tokens, or 1 for a loss that is a mean over rows."""

    def __len__(self) -> int: ...


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Batch(Generic[R]):
    """The rows of some samples, and how they may be cut into micro-batches."""

    rows: list[R]
    limits: Limits
    touched: list[SampleTouched]  # what was clamped; it goes into the ledger if the step is applied


class SampleInfo(NamedTuple):
    """Where a sample comes from, and how long it is."""

    origin: Origin
    tokens: int
    target_tokens: int = 0  # only where they are not the sample's weight in the mean loss


class Losses(NamedTuple):
    """The loss of a micro-batch, summed over its target tokens."""

    summed: Tensor
    by_row: Tensor | None = None  # if the task can tell the rows apart
    rewards: Sequence[Rewards] = ()  # of a preference objective, for each sample once


class Evaluating(Protocol[R]):
    """The part of a `Task` that needs no gradient."""

    def describe(self, sample: int) -> SampleInfo:
        """Return a sample's origin and length, without reading it."""

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[R]:
        """Read samples as rows. `clamps` gives the longest row allowed for some of them."""

    def begin_attempt(self, step: int, worker: int = 0) -> None:
        """Reset the random state, and whatever else a pass changes, so that all attempts at a step start alike.

        No two workers may draw the same random numbers.
        """

    def evaluate(self, rows: Sequence[R]) -> Losses:
        """Return the loss of some rows and of each, without dropout or a gradient."""


class Task(Evaluating[R], Protocol[R]):
    """An objective on a model and its data."""

    def samples_at(self, step: int) -> list[int]:
        """Return the samples of a step. They must not depend on how, or how often, the step is run."""

    def forward_backward(self, rows: Sequence[R], step_target_tokens: int, backward: Backward) -> Losses:
        """Call `backward` on these rows' share of the step's mean loss, and return their summed loss."""


@runtime_checkable
class Clamping(Protocol):
    """A task that can shorten a sample which does not fit in memory."""

    def clamp_length(self) -> int:
        """Return the length that such a sample is first clamped to."""


class ComputedPrefix(Protocol[R]):
    """The first tokens of several rows, which have gone through the model once for all of them."""

    def followed_by(self, row: R) -> R:
        """Return a row that begins with this prefix, in a form that does not compute the prefix again."""

    def backward(self) -> None:
        """Add the gradient that those rows have left for the prefix. It is called once, after the last of them."""


@runtime_checkable
class SharingPrefixes(Protocol[R]):
    """A task whose batches may be planned with prefixes."""

    def compute_prefix(self, row: R, length: int, *, training: bool) -> ComputedPrefix[R]:
        """Run the first `length` tokens of a row, which may itself follow a shorter prefix."""


@runtime_checkable
class NeedingAStepMean(Protocol):
    """A task whose loss depends on a mean over the whole step, such as KTO's KL term, which is measured first."""

    def samples_for_the_step_mean(self, samples: Sequence[int]) -> list[int]:
        """Return the samples whose mean loss is the step mean of `samples`. There may be none."""

    def use_step_mean(self, step_mean: float) -> None:
        """Take the step mean for the samples that run next, which may be one worker's share."""


@runtime_checkable
class Prefetching(Protocol):
    """A task that can read samples while an earlier step runs."""

    def prefetch(self, samples: Sequence[int]) -> None:
        """Start reading samples that will be asked for after the next batch."""


@runtime_checkable
class Quoting(Protocol):
    """A task whose samples have no file and line, so that the ledger has to quote them."""

    def with_quote(self, reason: str, sample: int) -> str:
        """Return `reason`, followed by the first words of the sample."""


@runtime_checkable
class Locating(Protocol):
    """A task whose samples a user can name."""

    def locate(self, place: str) -> list[int]:
        """Return the samples at FILE:LINE, or raise `BadInput`."""


class ActivationCheckpointing(Protocol):
    """The switch for a model's activation checkpointing and for any rungs above it, which are level 3."""

    @property
    def modes(self) -> Sequence[Mode]:
        """The modes that there are, from the fastest to the leanest."""

    @property
    def mode(self) -> Mode:
        """The mode that the model is in."""

    @property
    def layers(self) -> int:
        """How many layers can be switched one by one. It is 1 where it is all or none."""

    def switch(self, mode: Mode, layers: int) -> None:
        """Put that many layers into `mode`, and switch the others off. An exact rung always takes all."""


@runtime_checkable
class CheckingRungs(Protocol):
    """An `ActivationCheckpointing` with exact rungs, which do not suit every model."""

    def objection_to(self, mode: Mode) -> str | None:
        """Return why a mode would change the gradient, or None. It may run the model, and leave it in any mode."""


class ReferenceRows(Protocol):
    """A few fixed training samples, whose loss shows whether the weights are damaged."""

    @property
    def are_text(self) -> bool:
        """Whether the loss is that of a causal language model, which is far less noisy than a classifier's."""

    @property
    def may_be_forgotten(self) -> bool:
        """Whether sound weights may get worse on these samples, because the data may be in any order."""

    @property
    def usual_rise(self) -> float:
        """How far sound training may raise their loss. It is 0 where that is the loss which is trained."""

    def stand_ins_for(self, samples: Sequence[int]) -> list[int]:
        """Return other training samples in the form in which the reference rows are measured."""

    def batches(self) -> list[list[int]]:
        """Return the samples, in batches whose loss is taken together."""

    def replace(self) -> None:
        """Choose other samples if that is possible, because the loss of these was never finite."""

    def isolated(self) -> AbstractContextManager[None]:
        """Return a context in which a pass always draws the same random numbers, and leaves no trace."""


def clamp_length_of(task: object) -> int:
    """Return the length that a task first clamps to, or 0 if it cannot clamp."""
    return task.clamp_length() if isinstance(task, Clamping) else 0
