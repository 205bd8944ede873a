"""Telling damaged weights from hard data, by the loss of the same few rows, and sizing a cut of the learning rate.

A step's loss says little, because its rows differ from the last step's. The reference rows stay the same: learning and
overfitting lower their loss, and damage raises it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import msgspec

from moro_core.run.faults import Diverged

REFERENCE_ROWS = 8
# Training on preferences or rewards makes even good text less likely. Only a rise by more, in nats a token, is damage.
USUAL_RISE_UNDER_REWARDS = 2.0
NOT_FINITE = 1e30  # stands for such a loss, which JSON cannot hold
NOT_FINITE_WEIGHTS = Diverged("nan", "some of them are not finite", applied=True)
_SHARE_OF_THE_GAIN, _SHARE_OF_THE_LOSS = 0.25, 0.05
_SHARE_OF_ALL_ROWS = 0.25
_FRACTIONS = (0.5, 0.25, *(digit * 10.0**-power for power in range(1, 10) for digit in (1, 0.3)))
_AS_GOOD = 0.02


def check_interval(total_steps: int) -> int:
    """Return how many steps lie between two routine checks of the weights."""
    return min(25, max(4, total_steps // 20))


def is_check_due(step: int, total_steps: int) -> bool:
    """Return whether the weights are checked after `step`. Gross damage shows in the first few steps."""
    return step in (0, 1, 2, 4, 8) or step % check_interval(total_steps) == 0


def robust_loss(losses: Iterable[float]) -> float:
    """Return one loss for several rows, which damage raises and a few mislabelled or broken rows do not.

    It is the mean of the easier half. A ruined classifier is still sure and right on some rows, so a share of the mean
    of all rows counts instead where that is higher.
    """
    ordered = sorted(map(storable, losses))
    easier, finite = ordered[: math.ceil(len(ordered) / 2)], [loss for loss in ordered if loss < NOT_FINITE]
    if easier[-1] == NOT_FINITE:
        return NOT_FINITE
    return fmean(easier) if easier[0] < 0 else max(fmean(easier), _SHARE_OF_ALL_ROWS * fmean(finite))


def storable(loss: float) -> float:
    return min(loss, NOT_FINITE) if math.isfinite(loss) else NOT_FINITE


@dataclass(frozen=True)
class Damage:
    """A rise of the reference loss that has been found to be the weights' fault."""

    before: float  # the reference loss of the sound weights
    loss: float | None  # None: not finite

    def as_fault(self, *, applied: bool = False) -> Diverged:
        return Diverged("nan" if self.loss is None else "spike", str(self), loss=self.loss, applied=applied)

    def __str__(self) -> str:
        if self.loss is None:
            return "the loss on the reference rows is not finite"
        return f"the loss on the reference rows rose from {self.before:.3g} to {self.loss:.3g}"


class Comparison(NamedTuple):
    """The loss of the same other rows with three sets of weights."""

    now: float
    between: float  # the lowest on the way back to the last certified weights
    certified: float
    is_untrained: bool  # whether those are the weights of the start


class Reference(msgspec.Struct, frozen=True):
    """What the checks of a run have found on its reference rows. It is saved in checkpoints."""

    batches: list[list[int]]  # the samples whose loss is taken together
    target_tokens: int
    start: float  # their loss before training
    baseline: float  # their lowest since
    losses: list[float]  # of each batch at the last check
    step: int  # of that check
    raised_since: int | None = None  # the first of the checks that have all found the loss too high
    usual_rise: float = 0.0  # that sound weights may show, because the training does not aim at this loss

    @property
    def loss(self) -> float:
        return robust_loss(self.losses)

    @property
    def tolerance(self) -> float:
        """How far the loss of sound weights may lie above the baseline. Few target tokens make it noisy."""
        noise = max(abs(self.baseline), 1.0) * (_SHARE_OF_THE_LOSS + self.target_tokens**-0.5)
        return max(noise, self.usual_rise, _SHARE_OF_THE_GAIN * (self.start - self.baseline))

    def is_sound(self, loss: float) -> bool:
        return loss <= self.baseline + self.tolerance

    def is_far_above(self, level: float) -> bool:
        """Return whether the last check's loss lies further above `level` than a passing overshoot takes it."""
        return self.loss > level + (self.usual_rise or max(abs(level), 4 * self.tolerance))

    def is_confirmed_by(self, others: Comparison | None, *, is_likely: bool, reads_text: bool) -> bool:
        """Return whether other rows show that a rise of the reference loss is damage. A likely one needs less."""
        if others is None:
            return is_likely and self.loss > self.start + self.tolerance
        had_learned = self.start - self.baseline > 2 * self.tolerance
        has_lost_it_all = self.loss > self.start - self.tolerance and others.now > others.certified - self.tolerance / 2
        if is_likely and others.is_untrained and had_learned and has_lost_it_all:
            return True  # as a classifier that has fallen back to chance
        if not reads_text:  # few labels are noisy, so weights halfway back beat those of a healthy run too
            return others.now - others.certified > self.tolerance
        return others.now - min(others.between, others.certified) > self.tolerance * (0.5 if is_likely else 1)

    def after(self, step: int, losses: Sequence[float]) -> "Reference":
        """Return the record with one more check in it."""
        loss, raised_since = robust_loss(losses), None
        if not self.is_sound(loss):
            raised_since = step if self.raised_since is None else self.raised_since
        baseline = min(self.baseline, loss)
        return msgspec.structs.replace(
            self, baseline=baseline, losses=list(map(storable, losses)), step=step, raised_since=raised_since
        )


def measure_cut(reference: Reference, loss_at: Callable[[float], float]) -> float | None:
    """Return the factor by which the updates since the last sound weights were too large, or None if none is found.

    `loss_at(fraction)` is the reference loss at `sound + fraction * (damaged - sound)`, and is called with falling
    fractions. The largest fraction that is about as good as the best one wins.
    """
    losses: dict[float, float] = {}
    for fraction in _FRACTIONS:
        lowest = min(losses.values(), default=math.inf)
        losses[fraction] = loss_at(fraction)
        margin = _AS_GOOD * max(abs(lowest), 1.0)
        is_intact = lowest <= max(reference.start, reference.baseline) + reference.tolerance
        if is_intact and losses[fraction] > lowest - margin / 2:
            lowest = min(losses.values())
            return max(each for each, loss in losses.items() if loss <= lowest + margin)
    return None
