"""Level 5: deciding whether the weights or the data are at fault, and going back to a certified checkpoint."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Generic, Literal

from moro_core.healing.state import Cut
from moro_core.run import events
from moro_core.run.faults import Diverged, DoesNotFit, GaveUp, Halt, OutOfMemory
from moro_core.run.verdict import is_worse_than_at_the_start
from moro_core.text import counted
from moro_core.training.checks import Checks, Damage
from moro_core.training.fitting import flush_or_halt
from moro_core.training.rate_cuts import RateCuts
from moro_core.training.step import Proposal
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee
from moro_core.training.workload import R

_RETRIES_OF_AN_UPDATE = 3
_HARD_SAMPLES_NAMED = _HARD_STEPS_NAMED = 5
_FEW_SKIPS, _LARGEST_SKIPPED_SHARE = 16, 0.05
_NOT_THE_RATE = {"oom": "Free some memory", "mismatch": "Run `moro doctor` on each machine"}
_Cause = Literal["nan", "spike", "oom", "mismatch"]


class Recovery(Generic[R]):
    def __init__(
        self, trainee: Trainee[R], timeline: Timeline, checks: Checks[R], samples_at: Callable[[int], list[int]]
    ) -> None:
        self._step, self._workload, self._learner = trainee.step, trainee.workload, trainee.learner
        self._timeline, self._checks, self._samples_at = timeline, checks, samples_at
        self._around, self._journal = trainee.surroundings, trainee.surroundings.journal
        self._healing, self._detector = self._around.settings.healing, timeline.detector
        self._cuts = RateCuts(trainee, checks)
        self._failed_updates: Counter[int] = Counter()

    def routine_check_passes(self) -> bool:
        """Check the weights between two steps, if that is due or they were just saved. False after a rollback."""
        if self._checks.is_due:
            self._checks.record()
            if self._healing.enabled and (damage := self._checks.look_into_a_rise(at_once=False)):
                self._after_damage(self._journal.state.step + 1, _as_a_fault(damage), damage)
                return False
        self._vouch_for_the_last_save()
        return True

    def vetted(self, proposal: Proposal) -> Proposal | None:
        """Return a step that may be applied. A spike or a steep gradient has the weights checked first."""
        is_steep = self._detector.is_steep(proposal.grad_norm) and self._checks.may_check_early
        if not self._healing.enabled or not (proposal.spike or is_steep):
            return proposal
        began, damage = time.monotonic(), None
        if not self._checks.easiest_batch_is_as_before():
            self._checks.record()
            # A classifier spikes whenever it is sure and wrong, so there a spike adds no evidence.
            damage = self._checks.look_into_a_rise(at_once=proposal.spike is not None and self._workload.reads_text)
        if damage:
            self._learner.discard_gradients()
            fault = _as_a_fault(damage)
            if spike := proposal.spike:
                fault = replace(spike, message=f"{spike.message}, and {damage}")
            self._after_damage(proposal.step, fault, damage)
            return None
        if proposal.spike:
            self._name_hard_samples(proposal.step)
        return proposal.later_by(time.monotonic() - began)

    def after_divergence(self, step: int, fault: Diverged) -> None:
        """Answer a step whose loss or gradient is not finite, or a drill."""
        self._report(step, fault)
        if fault.injected:
            self._roll_back(step, fault.kind, fault.message, injected=True)
            return
        self._checks.record()
        damage = self._checks.look_into_a_rise(at_once=True)
        if not damage and self._timeline.lessons.failed_before(step) and self._skip_non_finite(step):
            self._blame_data(step)
        else:
            self._roll_back(step, fault.kind, fault.message, damage=damage, is_sudden=True)

    def after_failed_update(self, step: int, fault: OutOfMemory) -> None:
        flush_or_halt(step, fault, self._around)
        if self._learner.torn:
            self._roll_back(step, "oom", "the optimizer update ran out of memory")
            return
        self._failed_updates[step] += 1
        if self._failed_updates[step] > _RETRIES_OF_AN_UPDATE:
            raise GaveUp(f"The update of step {step} does not fit in memory. Free some memory.", weights_intact=True)
        self._journal.emit(events.Retry(step=step))

    def after_weights_differed(self, step: int, why: str) -> None:
        """Roll back because the workers' weights differ. They were last the same before `step`."""
        self._roll_back(max(1, step), "mismatch", why)

    def last_update_holds(self) -> bool:
        """Check the weights that the run is about to end with. False after a rollback."""
        return self.weights_are_finite() and self._may_end_with(self._final_damage())

    def last_validation_holds(self) -> bool:
        """Count a model as damaged if it is worse than at the start on both kinds of rows. False after a rollback."""
        reference = self._detector.history.reference
        if reference and reference.loss > reference.start and is_worse_than_at_the_start(self._journal.state):
            return self._may_end_with(Damage(reference.start, reference.loss))
        return True

    def note_any_damage(self) -> None:
        """Check the weights of a run that ends where it can no longer go back, so that its verdict is true."""
        step = self._journal.state.step
        if not self._learner.is_finite:
            self._put_on_record(step, Diverged("nan", "some of them are not finite", applied=True))
        elif damage := self._final_damage():
            self._put_on_record(step, _as_a_fault(damage, applied=True))

    def weights_are_finite(self) -> bool:
        """Return whether every trained value is a number, and roll back if not."""
        if not (is_finite := self._learner.is_finite):
            fault = Diverged("nan", "the weights are not finite after the last update", applied=True)
            self.roll_back_from(self._journal.state.step, fault)
        return is_finite

    def save_the_last_step(self) -> None:
        self._timeline.save()
        self._vouch_for_the_last_save()

    def roll_back_from(self, step: int, fault: Diverged) -> None:
        """For a fault that cannot be the data's."""
        self._report(step, fault)
        self._roll_back(step, fault.kind, fault.message)

    def note_healthy(self, step: int) -> None:
        self._timeline.store.note_healthy(step)
        if self._timeline.lessons.made_progress(step, self._healing.certify_after):
            self._timeline.keep_lessons()

    def _may_end_with(self, damage: Damage | None) -> bool:
        if not damage:
            return True
        step, fault = self._journal.state.step, _as_a_fault(damage, applied=True)
        if self._healing.enabled:
            self._after_damage(step, fault, damage)
            return False
        if not self._journal.state.damage:
            self._put_on_record(step, fault)
        return True

    def _final_damage(self) -> Damage | None:
        self._checks.record()
        return self._checks.look_into_a_rise(at_once=True)

    def _vouch_for_the_last_save(self) -> None:
        """Check the weights that were just saved, and start their checkpoint's probation if they are sound.

        Saves may come by the clock, so their measurement decides nothing but their certificate.
        If the reference rows cannot be measured, finite weights have to do, or no rollback would have a target.
        """
        is_new = self._timeline.take_unchecked_save()
        if is_new and not self._journal.state.damage and self._checks.are_sound() is not False:
            self._timeline.store.note_sound(self._journal.state.step)

    def _after_damage(self, step: int, fault: Diverged, damage: Damage) -> None:
        is_sudden = fault.loss is None or fault.loss > self._detector.threshold
        self._report(step, fault)
        self._roll_back(step, fault.kind, fault.message, damage=damage, is_sudden=is_sudden)

    def _report(self, step: int, fault: Diverged) -> None:
        self._put_on_record(step, fault)
        if not self._healing.enabled:
            raise Halt(f"At step {step} {fault.message}, and healing is off. Pass --auto-heal to roll back.")

    def _put_on_record(self, step: int, fault: Diverged) -> None:
        self._journal.emit(events.Divergence(step=step, **vars(fault)))

    def _roll_back(
        self,
        step: int,
        cause: _Cause,
        why: str,
        *,
        injected: bool = False,
        damage: Damage | None = None,
        is_sudden: bool = False,
    ) -> None:
        lessons, found = self._timeline.lessons, self._timeline.last_certified(at_most=step - 1)
        advice = _NOT_THE_RATE.get(cause, "Lower training.learning_rate, or look at that step's samples")
        if lessons.rollbacks >= self._healing.max_rollbacks:
            tried, left = counted(lessons.rollbacks, "rollback"), ""
            lessons.give_up()
            self._timeline.keep_lessons()
            if found:  # the later ones are suspect, and a resume would take the newest
                self._timeline.store.discard_after(found[1].step)
                left = f" The last sound weights are those of checkpoint {found[1].step}."
            raise GaveUp(f"At step {step} {why}, and {tried} brought no progress. {advice}.{left}")
        if found is None:
            raise GaveUp(f"At step {step} {why}, and no intact certified checkpoint is left. {advice}.")

        checkpoint, state = found
        cut = None if cause in _NOT_THE_RATE else Cut(step, self._healing.lr_backoff, injected)
        if damage:
            cut = self._cuts.for_damage(step, damage, checkpoint, lessons, is_sudden=is_sudden)
        message, scale_before = f"Rolled back from step {step} to checkpoint {state.step}", lessons.lr_scale
        self._timeline.restore(checkpoint, state)  # first, so that no crash leaves the cut and the damage together
        lessons.note_rollback(step, cut)
        self._timeline.keep_lessons()
        scale = lessons.lr_scale
        message += f", rate x{scale_before:.3g} -> x{scale:.3g}" if scale != scale_before else ", rate unchanged"
        self._journal.emit(events.Heal(step=step, level=5, message=message, lr_scale=scale, injected=injected))
        if damage and cut and cut.measured_at:
            self._journal.emit(self._cuts.account(cut, damage, scale))
        self._journal.emit(
            events.Rollback(step=step, to_step=state.step, lr_scale=scale, cause=cause, injected=injected)
        )

    def _skip_non_finite(self, step: int) -> bool:
        """Skip the samples of `step` whose loss or gradient is not finite, and return whether there were any."""
        samples = self._samples_at(step)
        if self._checks.are_sound() is None and not self._has_a_finite_loss(step, samples + self._samples_at(step + 1)):
            return False
        found = {}
        for sample in samples:
            fitted, grad_norm = self._step.measure(step, [sample])
            if not math.isfinite(fitted.totals.summed_loss):
                found[sample] = "its loss is not finite"
            elif not math.isfinite(grad_norm):
                found[sample] = "its gradient is not finite"
        skipped, ready = self._timeline.lessons.skipped, self._journal.state.ready
        if ready and len(skipped) + len(found) > max(_FEW_SKIPS, _LARGEST_SKIPPED_SHARE * ready.samples):
            raise GaveUp(
                f"{len(skipped) + len(found)} samples are not finite, too many to be bad rows. "
                "The model or its precision is the likely cause: try training.precision bf16 or fp32."
            )
        skipped |= found
        return bool(found)

    def _has_a_finite_loss(self, step: int, samples: Sequence[int]) -> bool:
        return any(math.isfinite(self._step.measure_aside(step, [each]).loss or math.nan) for each in samples)

    def _name_hard_samples(self, step: int) -> None:
        """Name the rows of the first few hard steps, and then of ever fewer, so that noisy data floods no log."""
        lessons, samples = self._timeline.lessons, self._samples_at(step)
        if not lessons.hard.isdisjoint(samples):
            return
        lessons.hard_steps += 1
        if lessons.hard_steps > _HARD_STEPS_NAMED and lessons.hard_steps.bit_count() > 1:
            return
        try:
            losses = {sample: self._step.measure_aside(step, [sample]).loss or 0.0 for sample in samples}
        except DoesNotFit:
            return
        by_loss = sorted(losses, key=losses.__getitem__, reverse=True)
        hard = [sample for sample in by_loss if losses[sample] > self._detector.threshold] or by_loss[:1]
        lessons.hard.update(hard)
        self._timeline.keep_lessons()
        names = [
            f"{self._workload.origin(each).brief} (loss {losses[each]:.2f})" for each in hard[:_HARD_SAMPLES_NAMED]
        ]
        message = f"Step {step} is hard, and is trained all the same: {', '.join(names)}"
        if len(hard) > len(names):
            message += f" and {len(hard) - len(names)} more"
        if lessons.hard_steps >= _HARD_STEPS_NAMED:
            message += f". That makes {lessons.hard_steps:,} hard steps, and only a few more will be named"
        self._journal.warn(message)

    def _blame_data(self, step: int) -> None:
        lessons = self._timeline.lessons
        scale_before = lessons.lr_scale
        lessons.blame_data(step)
        self._timeline.keep_lessons()
        undone = f"; rate x{scale_before:.3g} -> x{lessons.lr_scale:.3g}" if lessons.lr_scale != scale_before else ""
        message = f"The weights are healthy, so the data is the cause{undone}"
        self._journal.emit(events.Heal(step=step, level=5, message=message, lr_scale=lessons.lr_scale))
        self._journal.emit(events.Retry(step=step))


def _as_a_fault(damage: Damage, *, applied: bool = False) -> Diverged:
    return Diverged("nan" if damage.loss is None else "spike", str(damage), loss=damage.loss, applied=applied)
