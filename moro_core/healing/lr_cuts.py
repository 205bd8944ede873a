"""Whether damage is the learning rate's doing, and if so, how far to cut the learning rate."""

from bisect import bisect_right
from collections.abc import Callable

from moro_core.config.settings import Settings
from moro_core.healing.damage import Damage
from moro_core.healing.state import Cut, HealingState
from moro_core.run import events
from moro_core.run.curve import Curve
from moro_core.run.state import RunState

_STEPS_THAT_PROVE_A_LEARNING_RATE = 10
_STEPS_BETWEEN_LONE_FAULTS = 100
_WITHOUT_A_MEASUREMENT = 0.1


def lr_is_untried(curve: Curve) -> bool:
    """Return whether the learning rate has only just been this high: at the start, in warm-up, or after a change."""
    recent, earlier = curve.lrs[-_STEPS_THAT_PROVE_A_LEARNING_RATE:], curve.lrs[:-_STEPS_THAT_PROVE_A_LEARNING_RATE]
    return max(recent, default=0) > max(earlier, default=0)


def points_at_the_lr(step: int, damage: Damage, healing: HealingState, curve: Curve, *, is_sudden: bool) -> bool:
    """Return whether damage looks like the learning rate's doing: it is repeated, gradual or early."""
    is_a_repeat = healing.last_fault is not None and step - healing.last_fault < _STEPS_BETWEEN_LONE_FAULTS
    return is_a_repeat or (damage.loss is not None and (not is_sudden or lr_is_untried(curve)))


def reach_since(step: int, curve: Curve, longest_move: Callable[[float, float], float]) -> float:
    """Return how far the updates after `step` can have moved a value, given the longest move of one update."""
    first = bisect_right(curve.steps, step)
    return sum(map(longest_move, curve.lrs[first:], curve.grad_norms[first:]))


def measured_cut(
    step: int, fraction: float | None, sound_step: int, lr_scale: float, settings: Settings, run: RunState
) -> Cut | None:
    """Return the cut to `fraction` of the harmful learning rate, or None if the user has lowered it that far."""
    peak = settings.learning_rate * lr_scale
    new_peak = float(f"{_harmful_peak(sound_step, peak, run) * (fraction or _WITHOUT_A_MEASUREMENT):.2g}")
    return Cut(step, new_peak / peak, measured_at=settings.learning_rate) if new_peak < peak else None


def explain_cut(cut: Cut, damage: Damage, lr_scale: float, settings: Settings, run: RunState) -> events.Heal:
    """Return the event that tells the user of a measured cut. `lr_scale` includes the cut."""
    peak = float(f"{settings.learning_rate * lr_scale:.3g}")
    setting = "the script's learning rate" if run.script else "training.learning_rate"
    message = (
        f"A learning rate of {peak / cut.factor:.3g} is too high: {damage}. "
        f"The run goes on at {peak:g}. Next time, set {setting} to {peak:g}"
    )
    return events.Heal(step=cut.step, level=5, message=message, lr_scale=lr_scale, learning_rate=peak)


def _harmful_peak(sound_step: int, peak: float, run: RunState) -> float:
    """Return the learning rate that did the damage after `sound_step`, as a peak of the schedule."""
    lrs = run.curve.lrs
    highest = max(lrs[bisect_right(run.curve.steps, sound_step) :], default=peak)
    # Only a script's own schedule can go above its peak. Otherwise the user has lowered the setting since.
    if highest > peak and (not run.script or "training.learning_rate" in run.steered):
        return highest
    is_warming_up = len(lrs) == 1 or (len(lrs) > 1 and lrs[-1] > lrs[-2])
    return (min(peak, lrs[-1]) or peak) if is_warming_up else peak
