"""Whether damage is the learning rate's doing, and if so, how far to cut that rate."""

from bisect import bisect_right
from typing import Generic

from moro_core.checkpoints.folder import Checkpoint
from moro_core.healing.state import Cut, HealingState
from moro_core.run import events
from moro_core.training.checks import Checks, Damage
from moro_core.training.trainee import Trainee
from moro_core.training.weights import largest_change
from moro_core.training.workload import R

_STEPS_BETWEEN_LONE_FAULTS = 100
_WITHOUT_A_MEASUREMENT = 0.1


class RateCuts(Generic[R]):
    def __init__(self, trainee: Trainee[R], checks: Checks[R]) -> None:
        self._learner, self._checks, self._settings = trainee.learner, checks, trainee.surroundings.settings
        self._state = trainee.surroundings.journal.state

    def for_damage(
        self, step: int, damage: Damage, sound: Checkpoint, lessons: HealingState, *, is_sudden: bool
    ) -> Cut | None:
        """Return a measured cut if the rate is plainly at fault, and else a backoff. This destroys the weights.

        None means that the user has lowered the rate far enough since the damage was done.
        """
        last_fault = max((cut.step for cut in lessons.cuts if not cut.injected), default=None)
        has_come_straight_back = lessons.rollbacks > 0 and last_fault == lessons.furthest_failure
        is_a_repeat = last_fault is not None and step - last_fault < _STEPS_BETWEEN_LONE_FAULTS
        is_gradual_or_early = not is_sudden or self._checks.rate_is_untried
        points_at_the_rate = is_a_repeat or (damage.loss is not None and is_gradual_or_early)
        fraction = None
        if self._learner.is_finite and (has_come_straight_back or (points_at_the_rate and self._updates_reach(sound))):
            fraction = self._checks.measure_cut(sound)
        if not fraction and not has_come_straight_back:
            return Cut(step, self._settings.healing.lr_backoff)
        given = self._settings.learning_rate
        peak = given * lessons.lr_scale
        new_peak = float(f"{self._harmful_rate(sound, peak) * (fraction or _WITHOUT_A_MEASUREMENT):.2g}")
        return Cut(step, new_peak / peak, measured_at=given) if new_peak < peak else None

    def account(self, cut: Cut, damage: Damage, scale: float) -> events.Heal:
        """Return the event that tells the user of a measured cut. `scale` includes it."""
        rate = float(f"{self._settings.learning_rate * scale:.3g}")
        setting = "the script's learning rate" if self._state.script else "training.learning_rate"
        message = (
            f"A learning rate of {rate / cut.factor:.3g} is too high: {damage}. "
            f"The run goes on at {rate:g}. Next time, set {setting} to {rate:g}"
        )
        return events.Heal(step=cut.step, level=5, message=message, lr_scale=scale, learning_rate=rate)

    def _harmful_rate(self, sound: Checkpoint, peak: float) -> float:
        """Return the learning rate that did the damage since `sound`, as a peak of the schedule."""
        curve = self._state.curve
        highest = max(curve.lrs[bisect_right(curve.steps, sound.step) :], default=peak)
        # Only a script's own schedule can go above its peak. Otherwise the user has lowered the setting since.
        if highest > peak and (not self._state.script or "training.learning_rate" in self._state.steered):
            return highest
        is_warming_up = len(curve.lrs) == 1 or (len(curve.lrs) > 1 and curve.lrs[-1] > curve.lrs[-2])
        return (min(peak, curve.lrs[-1]) or peak) if is_warming_up else peak

    def _updates_reach(self, sound: Checkpoint) -> bool:
        """Return whether the optimizer, at the rates on record, can have moved the weights as far as they are."""
        curve = self._state.curve
        first = bisect_right(curve.steps, sound.step)
        reach = sum(map(self._learner.longest_move, curve.lrs[first:], curve.grad_norms[first:]))
        return reach > 0 and largest_change(self._learner, sound) <= reach
