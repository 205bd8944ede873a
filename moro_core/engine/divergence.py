"""Level 5: deciding whether the weights or the data are at fault, and rolling back to a certified checkpoint."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from moro_core.checkpoints.folder import Checkpoint, Saved
from moro_core.config.settings import Settings
from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.checks import Checks
from moro_core.engine.exclusions import Exclusions
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.state import TrainState
from moro_core.engine.step import HealedStep, Proposal
from moro_core.engine.task import Task
from moro_core.healing import lr_cuts
from moro_core.healing.damage import NOT_FINITE_WEIGHTS, Damage
from moro_core.healing.state import Cut, HealingState
from moro_core.run import events
from moro_core.run.faults import Diverged, DoesNotFit, GaveUp, Halt, OutOfMemory
from moro_core.run.journal import Journal
from moro_core.run.verdict import is_worse_than_at_the_start
from moro_core.text import counted

_RETRIES_OF_AN_UPDATE = 3
_HARD_SAMPLES_NAMED = _HARD_STEPS_NAMED = 5
_FEW_SKIPS, _LARGEST_SKIPPED_SHARE = 16, 0.05
_ADVICE_WITHOUT_A_CUT = {"oom": "Free some memory", "mismatch": "Run `moro doctor` on each machine"}
_Cause = Literal["nan", "spike", "oom", "mismatch"]


@dataclass(kw_only=True)
class Recovery:
    """Has the weights checked when that is called for, and answers damage with a rollback and a lower learning rate."""

    task: Task[Any]
    state: TrainState
    step: HealedStep
    checks: Checks
    checkpointer: Checkpointer
    exclusions: Exclusions
    guard: MemoryGuard
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        self._run, self._failed_updates = self.journal.state, Counter[int]()

    def samples_at(self, step: int) -> list[int]:
        """Return the samples of a step, without those that are excluded, or skipped for not being finite."""
        samples = self.task.samples_at(step)
        return [sample for sample in samples if sample not in self._healing.skipped and sample not in self.exclusions]

    def routine_check_passes(self) -> bool:
        """Check the weights between two steps, if that is due or they were just saved. False means a rollback."""
        if self.checks.is_due:
            self.checks.record()
            if self.settings.healing.enabled and (damage := self.checks.look_into_a_rise(at_once=False)):
                self._after_damage(self._run.step + 1, damage.as_fault(), damage)
                return False
        self._check_the_last_save()
        return True

    def vetted(self, proposal: Proposal) -> Proposal | None:
        """Return a step that may be applied. A spike or a steep gradient has the weights checked first."""
        is_steep = self.state.history.is_steep(proposal.grad_norm) and self.checks.may_check_early
        if not self.settings.healing.enabled or not (proposal.spike or is_steep):
            return proposal
        began, damage = time.monotonic(), None
        if not self.checks.easiest_batch_is_as_before():
            self.checks.record()
            # A classifier spikes whenever it is sure and wrong, so there a spike adds no evidence.
            damage = self.checks.look_into_a_rise(at_once=proposal.spike is not None and self.checks.rows.are_text)
        if damage:
            self.state.discard_gradients()
            fault = damage.as_fault()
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
        self.checks.record()
        damage = self.checks.look_into_a_rise(at_once=True)
        if not damage and self._healing.failed_before(step) and self._skip_non_finite(step):
            self._blame_data(step)
        else:
            self._roll_back(step, fault.kind, fault.message, damage=damage, is_sudden=True)

    def after_failed_update(self, step: int, fault: OutOfMemory) -> None:
        """Answer an OOM after the backward pass: retry the step, or roll back if the update was half done."""
        self.guard.flush_after(step, fault)
        if self.state.is_dirty:
            self._roll_back(step, "oom", "the optimizer update ran out of memory")
            return
        self._failed_updates[step] += 1
        if self._failed_updates[step] > _RETRIES_OF_AN_UPDATE:
            raise GaveUp(f"The update of step {step} does not fit in memory. Free some memory.", weights_intact=True)
        self.journal.emit(events.Retry(step=step))

    def after_weights_differed(self, step: int, why: str) -> None:
        """Roll back to before `step`, because the workers' weights differ after it."""
        self._roll_back(max(1, step), "mismatch", why)

    def roll_back_from(self, step: int, fault: Diverged) -> None:
        """Roll back for a fault that cannot be the data's."""
        self._report(step, fault)
        self._roll_back(step, fault.kind, fault.message)

    def note_healthy(self, step: int) -> None:
        """Count an applied step towards the certificates of checkpoints, and towards progress since a rollback."""
        self.checkpointer.store.note_healthy(step)
        if self._healing.made_progress(step, self.settings.healing.certify_after):
            self.checkpointer.save_healing_state()

    # The end of a run

    def weights_are_finite(self) -> bool:
        """Return whether every trained value is a number, and roll back if not."""
        if not (is_finite := self.state.is_finite):
            fault = Diverged("nan", "the weights are not finite after the last update", applied=True)
            self.roll_back_from(self._run.step, fault)
        return is_finite

    def last_update_holds(self) -> bool:
        """Check the weights that the run is about to end with. False means a rollback."""
        return self.weights_are_finite() and self._may_end_with(self._final_damage())

    def last_validation_holds(self) -> bool:
        """Count a model as damaged if it is worse than at the start on both kinds of rows. False means a rollback."""
        reference = self.state.history.reference
        if (
            reference
            and reference.loss > reference.start + reference.usual_rise
            and is_worse_than_at_the_start(self._run)
        ):
            return self._may_end_with(Damage(reference.start, reference.loss))
        return True

    def note_any_damage(self) -> None:
        """Check the weights of a run that ends where it can no longer roll back, so that its verdict is true."""
        if not self.state.is_finite:
            self.journal.emit(NOT_FINITE_WEIGHTS.at(self._run.step))
        elif damage := self._final_damage():
            self.journal.emit(damage.as_fault(applied=True).at(self._run.step))

    def save_the_last_step(self) -> None:
        """Save the weights that the run ends with, and check them for their certificate."""
        self.checkpointer.save()
        self._check_the_last_save()

    def _may_end_with(self, damage: Damage | None) -> bool:
        if damage and self.settings.healing.enabled:
            self._after_damage(self._run.step, damage.as_fault(applied=True), damage)
            return False
        if damage and not self._run.damage:
            self.journal.emit(damage.as_fault(applied=True).at(self._run.step))
        return True

    def _final_damage(self) -> Damage | None:
        self.checks.record()
        return self.checks.look_into_a_rise(at_once=True)

    def _check_the_last_save(self) -> None:
        """Check the weights that were just saved, and put their checkpoint in line for a certificate if they are sound.

        Saves may come by the clock, so their measurement decides nothing but their certificate.
        If the reference rows cannot be measured, finite weights have to do, or no rollback would have a target.
        """
        is_new = self.checkpointer.take_unchecked_save()
        if is_new and not self._run.damage and self.checks.are_sound() is not False:
            self.checkpointer.store.note_sound(self._run.step)

    # When the weights are at fault

    @property
    def _healing(self) -> HealingState:
        return self.checkpointer.healing

    def _after_damage(self, step: int, fault: Diverged, damage: Damage) -> None:
        # Reference rows that may rise have another loss than the steps, so no limit of the steps applies to them.
        limit = math.inf if self.checks.rows.usual_rise else self.state.history.spike_limit(self.settings.healing)
        is_sudden = fault.loss is None or fault.loss > limit
        self._report(step, fault)
        self._roll_back(step, fault.kind, fault.message, damage=damage, is_sudden=is_sudden)

    def _report(self, step: int, fault: Diverged) -> None:
        self.journal.emit(fault.at(step))
        if not self.settings.healing.enabled:
            raise Halt(f"At step {step} {fault.message}, and healing is off. Pass --auto-heal to roll back.")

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
        target, scale_before = self._target_or_give_up(step, cause, why), self._healing.lr_scale
        cut = None if cause in _ADVICE_WITHOUT_A_CUT else Cut(step, self.settings.healing.lr_backoff, injected)
        if damage:
            cut = self._cut_for(step, damage, target.checkpoint, is_sudden=is_sudden)
        self.checkpointer.restore(target)  # first, so that no crash leaves the cut and the damage together
        self._healing.note_rollback(step, cut)
        self.checkpointer.save_healing_state()
        scale = self._healing.lr_scale
        change = f"x{scale_before:.3g} -> x{scale:.3g}" if scale != scale_before else "unchanged"
        message = f"Rolled back from step {step} to checkpoint {target.step}, learning rate {change}"
        self.journal.emit(events.Heal(step=step, level=5, message=message, lr_scale=scale, injected=injected))
        if damage and cut and cut.measured_at:
            self.journal.emit(lr_cuts.explain_cut(cut, damage, scale, self.settings, self._run))
        self.journal.emit(
            events.Rollback(step=step, to_step=target.step, lr_scale=scale, cause=cause, injected=injected)
        )

    def _target_or_give_up(self, step: int, cause: _Cause, why: str) -> Saved:
        target = self.checkpointer.last_certified(at_most=step - 1)
        advice = _ADVICE_WITHOUT_A_CUT.get(cause, "Lower training.learning_rate, or look at that step's samples")
        if self._healing.rollbacks >= self.settings.healing.max_rollbacks:
            message = f"At step {step} {why}, and {counted(self._healing.rollbacks, 'rollback')} brought no progress. "
            message += f"{advice}."
            self._healing.give_up()
            self.checkpointer.save_healing_state()
            if target:  # the later ones are suspect, and a resume would take the newest
                self.checkpointer.store.discard_after(target.step)
                message += f" The last sound weights are those of checkpoint {target.step}."
            raise GaveUp(message)
        if target is None:
            raise GaveUp(f"At step {step} {why}, and no intact certified checkpoint is left. {advice}.")
        return target

    def _cut_for(self, step: int, damage: Damage, sound: Checkpoint, *, is_sudden: bool) -> Cut | None:
        """Return a measured cut if the learning rate is at fault, and else a backoff. This destroys the weights."""
        healing, fraction = self._healing, None
        is_suspect = lr_cuts.points_at_the_lr(step, damage, healing, self._run.curve, is_sudden=is_sudden)
        if self.state.is_finite and (healing.last_cut_failed or (is_suspect and self._updates_reach(sound))):
            fraction = self.checks.measure_cut(sound)
        if not fraction and not healing.last_cut_failed:
            return Cut(step, self.settings.healing.lr_backoff)
        return lr_cuts.measured_cut(step, fraction, sound.step, healing.lr_scale, self.settings, self._run)

    def _updates_reach(self, sound: Checkpoint) -> bool:
        """Return whether the optimizer, at the learning rates on record, can have moved the weights so far."""
        reach = lr_cuts.reach_since(sound.step, self._run.curve, self.state.longest_move)
        return reach > 0 and self.state.largest_change_since(sound) <= reach

    # When the data is at fault

    def _skip_non_finite(self, step: int) -> bool:
        """Skip the samples of `step` whose loss or gradient is not finite, and return whether there were any."""
        if not self.step.runs_single_samples:
            return False
        samples = self.samples_at(step)
        if self.checks.are_sound() is None and not self._has_a_finite_loss(samples + self.samples_at(step + 1)):
            return False
        found = {}
        for sample in samples:
            result, grad_norm = self.step.gradient(step, [sample])
            if not math.isfinite(result.totals.summed_loss):
                found[sample] = "its loss is not finite"
            elif not math.isfinite(grad_norm):
                found[sample] = "its gradient is not finite"
        skipped = len(self._healing.skipped) + len(found)
        if self._run.ready and skipped > max(_FEW_SKIPS, _LARGEST_SKIPPED_SHARE * self._run.ready.samples):
            raise GaveUp(
                f"{skipped} samples are not finite, too many to be bad rows. "
                "The model or its precision is the likely cause: try training.precision bf16 or fp32."
            )
        self._healing.skipped.update(found)
        return bool(found)

    def _has_a_finite_loss(self, samples: Sequence[int]) -> bool:
        return any(math.isfinite(self.checks.evaluate([each]).loss or math.nan) for each in samples)

    def _blame_data(self, step: int) -> None:
        scale_before = self._healing.lr_scale
        self._healing.blame_data(step)
        self.checkpointer.save_healing_state()
        message, scale = "The weights are healthy, so the data is the cause", self._healing.lr_scale
        if scale != scale_before:
            message += f"; learning rate x{scale_before:.3g} -> x{scale:.3g}"
        self.journal.emit(events.Heal(step=step, level=5, message=message, lr_scale=scale))
        self.journal.emit(events.Retry(step=step))

    def _name_hard_samples(self, step: int) -> None:
        """Name the rows of the first few hard steps, and then of ever fewer, so that noisy data floods no log."""
        healing, samples = self._healing, self.samples_at(step)
        if not self.step.runs_single_samples or not healing.hard.isdisjoint(samples):
            return
        hard_steps = healing.count_a_hard_step()
        if hard_steps > _HARD_STEPS_NAMED and hard_steps.bit_count() > 1:
            return
        try:
            losses = {sample: self.checks.evaluate([sample]).loss or 0.0 for sample in samples}
        except DoesNotFit:
            return
        by_loss = sorted(losses, key=losses.__getitem__, reverse=True)
        limit = self.state.history.spike_limit(self.settings.healing)
        hard = [sample for sample in by_loss if losses[sample] > limit] or by_loss[:1]
        healing.hard.update(hard)
        self.checkpointer.save_healing_state()
        named = hard[:_HARD_SAMPLES_NAMED]
        names = ", ".join(f"{self.task.describe(each).origin.brief} (loss {losses[each]:.2f})" for each in named)
        message = f"Step {step} is hard, and is trained all the same: {names}"
        if len(hard) > len(named):
            message += f" and {len(hard) - len(named)} more"
        if hard_steps >= _HARD_STEPS_NAMED:
            message += f". That makes {hard_steps:,} hard steps, and only a few more will be named"
        self.journal.emit(events.Notice(level="warning", message=message, hard_step=step))
