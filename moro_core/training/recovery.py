"""Level 5: going back to a certified checkpoint, and finding out whether the weights or the data are at fault."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Generic, Literal

from moro_core.checkpoints.tensors import is_finite
from moro_core.healing.lessons import Cut
from moro_core.run import events
from moro_core.run.faults import Diverged, GaveUp, Halt, OutOfMemory
from moro_core.text import counted
from moro_core.training.fitting import flush_or_halt
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee
from moro_core.training.workload import R

_RETRIES_OF_AN_UPDATE = 3
_HARD_SAMPLES_NAMED = 5
_FEW_SKIPS, _LARGEST_SKIPPED_SHARE = 16, 0.05
_NOT_THE_RATE = {"oom": "Free some memory", "mismatch": "Run `moro doctor` on each machine"}
_Cause = Literal["nan", "spike", "oom", "mismatch"]


class Recovery(Generic[R]):
    def __init__(self, trainee: Trainee[R], timeline: Timeline, samples_at: Callable[[int], list[int]]) -> None:
        self._step, self._workload = trainee.step, trainee.workload
        self._timeline, self._samples_at = timeline, samples_at
        self._around, self._journal = trainee.surroundings, trainee.surroundings.journal
        self._spikes_are_usual = trainee.spikes_are_usual
        self._healing, self._detector = self._around.settings.healing, timeline.detector
        self._failed_updates: Counter[int] = Counter()

    def after_divergence(self, step: int, fault: Diverged) -> bool:
        """Returns whether the spike is the data's doing, so that the step is to be trained as it is."""
        self._report(step, fault)
        lessons, samples = self._timeline.lessons, self._samples_at(step)
        may_be_hard = self._spikes_are_usual or not lessons.hard.isdisjoint(samples)
        suspect = lessons.failed_before(step) or (fault.kind == "spike" and may_be_hard)
        if suspect and not fault.injected and self._weights_are_healthy(step):
            found = self._skip_non_finite(step, samples) if fault.kind == "nan" else self._name_hard(step, samples)
            if found:
                self._blame_data(step)
                return fault.kind == "spike"
        self._roll_back(step, fault.kind, fault.message, fault.injected)
        return False

    def after_failed_update(self, step: int, fault: OutOfMemory) -> None:
        flush_or_halt(step, fault, self._around)
        if self._timeline.learner.torn:
            self._roll_back(step, "oom", "the optimizer update ran out of memory")
            return
        self._failed_updates[step] += 1
        if self._failed_updates[step] > _RETRIES_OF_AN_UPDATE:
            raise GaveUp(f"The update of step {step} does not fit in memory. Free some memory.", weights_intact=True)
        self._journal.emit(events.Retry(step=step))

    def after_weights_differed(self, step: int, why: str) -> None:
        """They were last the same before `step`."""
        self._roll_back(max(1, step), "mismatch", why)

    def last_update_holds(self, step: int, *, evaluates: bool = True) -> bool:
        """Every update is judged by the step after it, except the last. Rolls back if that one did harm."""
        fault = None
        if not all(map(is_finite, self._timeline.learner.weights.values())):
            fault = Diverged("nan", "the weights are not finite after the last update")
        for trained_at, earlier in self._detector.history.recent[-1:] if evaluates and not fault else ():
            loss = self._step.evaluate(step, self._samples_at(trained_at)).loss
            if loss is not None and not self._detector.is_usual(loss, earlier):
                fault = self._detector.judge(loss, 0.0)
        if fault is None or (fault.kind == "spike" and not self._healing.enabled):
            return True
        self.roll_back_from(step, fault)
        return False

    def roll_back_from(self, step: int, fault: Diverged) -> None:
        """For a fault that cannot be the data's."""
        self._report(step, fault)
        self._roll_back(step, fault.kind, fault.message)

    def note_healthy(self, step: int) -> None:
        self._timeline.store.note_healthy(step)
        if self._timeline.lessons.made_progress(step, self._healing.certify_after):
            self._timeline.keep_lessons()

    def _report(self, step: int, fault: Diverged) -> None:
        self._journal.emit(
            events.Divergence(
                step=step, kind=fault.kind, message=fault.message, loss=fault.loss, injected=fault.injected
            )
        )
        if not self._healing.enabled:
            raise Halt(f"At step {step} {fault.message}, and healing is off. Pass --auto-heal to roll back.")

    def _roll_back(self, step: int, cause: _Cause, why: str, injected: bool = False) -> None:
        lessons = self._timeline.lessons
        advice = _NOT_THE_RATE.get(cause, "Lower training.learning_rate, or look at that step's samples")
        found = self._timeline.last_certified(at_most=step - 1)
        if lessons.rollbacks >= self._healing.max_rollbacks:
            tried = counted(lessons.rollbacks, "rollback")
            lessons.give_up()
            self._timeline.keep_lessons()
            if found:  # the later ones are suspect, and a resume would take the newest
                self._timeline.store.discard_after(found[1].step)
            raise GaveUp(f"At step {step} {why}, and {tried} brought no progress. {advice}.")
        if found is None:
            raise GaveUp(f"At step {step} {why}, and no intact certified checkpoint is left. {advice}.")

        checkpoint, state = found
        message, scale_before = f"Rolled back from step {step} to checkpoint {state.step}", lessons.lr_scale
        lessons.note_rollback(step, None if cause in _NOT_THE_RATE else Cut(step, self._healing.lr_backoff, injected))
        self._timeline.keep_lessons()
        self._timeline.restore(checkpoint, state)
        scale = lessons.lr_scale
        message += f", rate x{scale_before:.3g} -> x{scale:.3g}" if scale != scale_before else ", rate unchanged"
        self._journal.emit(events.Heal(step=step, level=5, message=message, lr_scale=scale, injected=injected))
        self._journal.emit(
            events.Rollback(step=step, to_step=state.step, lr_scale=scale, cause=cause, injected=injected)
        )

    def _weights_are_healthy(self, step: int) -> bool:
        if recent := self._detector.history.recent:
            losses = ((self._step.evaluate(step, self._samples_at(then)).loss, earlier) for then, earlier in recent)
            return all(loss is None or self._detector.is_usual(loss, earlier) for loss, earlier in losses)
        # Nothing has been trained yet, so there is no usual loss: any finite one will do.
        samples = self._samples_at(step) + self._samples_at(step + 1)
        return any(math.isfinite(self._step.evaluate(step, [sample]).loss or math.nan) for sample in samples)

    def _skip_non_finite(self, step: int, samples: Sequence[int]) -> bool:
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

    def _name_hard(self, step: int, samples: Sequence[int]) -> bool:
        losses = {sample: self._step.evaluate(step, [sample]).loss or 0.0 for sample in samples}
        by_loss = sorted(losses, key=losses.__getitem__, reverse=True)
        hard = [sample for sample in by_loss if losses[sample] > self._detector.threshold] or by_loss[:1]
        self._timeline.lessons.hard.update(hard)
        names = [
            f"{self._workload.origin(each).brief} (loss {losses[each]:.2f})" for each in hard[:_HARD_SAMPLES_NAMED]
        ]
        more = f" and {len(hard) - len(names)} more" if len(hard) > len(names) else ""
        self._journal.warn(f"Step {step} is hard, and is trained all the same: {', '.join(names)}{more}")
        return True

    def _blame_data(self, step: int) -> None:
        lessons = self._timeline.lessons
        scale_before = lessons.lr_scale
        lessons.blame_data(step)
        self._timeline.keep_lessons()
        undone = f"; rate x{scale_before:.3g} -> x{lessons.lr_scale:.3g}" if lessons.lr_scale != scale_before else ""
        message = f"The weights are healthy, so the data is the cause{undone}"
        self._journal.emit(events.Heal(step=step, level=5, message=message, lr_scale=lessons.lr_scale))
        self._journal.emit(events.Retry(step=step))
