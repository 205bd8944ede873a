"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from moro_core.config.settings import Settings
from moro_core.device.errors import OF_A_BROKEN_DEVICE, classify
from moro_core.engine.attempt import Poll
from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.collective import Collective
from moro_core.engine.divergence import Recovery
from moro_core.engine.exclusions import Exclusions
from moro_core.engine.hardware import HealthMonitor
from moro_core.engine.steering import Steering
from moro_core.engine.step import Evaluation, HealedStep, Proposal
from moro_core.engine.task import Prefetching, Quoting, Task
from moro_core.run import events
from moro_core.run.faults import Diverged, DoesNotFit, Halt, OutOfMemory, WeightsDiffer
from moro_core.run.journal import Journal
from moro_core.run.rewards import figures_of
from moro_core.run.sample_losses import SampleLossWriter
from moro_core.run.verdict import best_validation, collapse, is_out_of_patience
from moro_core.text import counted

_FOLDS = 8


@dataclass(kw_only=True)
class Trainer:
    """Takes one step after another, and saves, validates and obeys commands between them.

    The journal says which step the run is at, so a rollback moves the loop too. A user's script has a loop of its own,
    and calls the same methods as `train` does.
    """

    task: Task[Any]
    held_out: Sequence[int]
    write_answers: Callable[[float, Poll], None] | None  # given the seconds that the validation took
    sample_losses: SampleLossWriter | None
    step: HealedStep
    collective: Collective
    recovery: Recovery
    checkpointer: Checkpointer
    exclusions: Exclusions
    steering: Steering
    health: HealthMonitor
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        self._run = self.journal.state
        self._is_at_a_new_step = True  # or at one whose save or validation a stop may have cut short
        self._has_warned_of_a_collapse = False

    @property
    def lr_scale(self) -> float:
        """The factor by which healing has cut the learning rate so far."""
        return self.checkpointer.healing.lr_scale

    def train(self) -> None:
        """Train until the last step has been checked, validated and saved."""
        while True:
            try:
                self.between_steps()
                if self._run.step < self._run.total_steps and not is_out_of_patience(self._run):
                    if proposal := self.propose():
                        scheduled = self.settings.learning_rate_at(proposal.step, self._run.total_steps)
                        self.apply(proposal, scheduled * self.lr_scale)
                elif self._finish():
                    return
            except WeightsDiffer as why:
                self.recovery.after_weights_differed(self._run.step, str(why))

    def between_steps(self) -> None:
        """Save and validate if that is due, and carry out commands. The run may be at an earlier step afterwards."""
        is_new, self._is_at_a_new_step = self._is_at_a_new_step, False
        if is_new and self._run.step < self._run.total_steps:
            if self.health.take_request_to_save() or self.checkpointer.is_due:
                self.checkpointer.save()
            elif self.checkpointer.expects_a_failure:
                self.checkpointer.save(for_rollbacks=False)
            interval = self.settings.training.validation_interval(self._run.total_steps, len(self.held_out))
            if self._run.step % interval == 0:
                self._validate()
        self.steering.between_steps()
        if self.health.is_too_hot:
            self.checkpointer.save()
            self.health.wait_until_cool(meanwhile=self.steering.between_steps)

    def propose(self) -> Proposal | None:
        """Compute the next step, and return it if it may be applied. None means that a fault has been healed."""
        if not self.recovery.routine_check_passes():
            return None
        step = self._run.step + 1
        if isinstance(self.task, Prefetching):
            self.task.prefetch(self.collective.own_share(self.recovery.samples_at(step + 1)))
        match outcome := self.step.propose(step, self.recovery.samples_at(step)):
            case Proposal():
                return self.recovery.vetted(outcome)
            case Diverged():
                self.recovery.after_divergence(step, outcome)
            case OutOfMemory():
                self.recovery.after_failed_update(step, outcome)
        return None

    def apply(self, proposal: Proposal, learning_rate: float) -> events.Step | None:
        """Update the weights and commit the step. None means that the update ran out of memory, and was undone."""
        if fault := self.step.update(proposal, learning_rate):
            self.recovery.after_failed_update(proposal.step, fault)
            return None
        return self.commit(proposal, learning_rate)

    def commit(self, proposal: Proposal, learning_rate: float) -> events.Step:
        """Put a step on record once its update has been made, which moves the run to that step."""
        report = self.step.accept(proposal, learning_rate)
        record = [*self._skipped_at(proposal.step), *proposal.result.touched, report]
        if self.sample_losses:  # first, so that a step on record has them
            self.sample_losses.write(proposal.step, Evaluation([proposal.result]).by_sample(self.task))
        self.collective.commit(record)
        for event in record:
            self.journal.emit(event)
        self.recovery.note_healthy(proposal.step)
        self._is_at_a_new_step = True
        self._warn_of_a_collapse()
        return report

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Save the last step if a stop or an error ends the training, unless the device or the weights are broken."""
        try:
            yield
        except Exception as error:
            if error.weights_intact if isinstance(error, Halt) else classify(error) not in OF_A_BROKEN_DEVICE:
                with suppress(RuntimeError):
                    self.checkpointer.save()
            raise

    def _finish(self) -> bool:
        """Check, validate and save the last step. Return False if the run has rolled back instead."""
        if not self.recovery.last_update_holds():
            return False
        self._validate()
        if not self.recovery.last_validation_holds():
            return False
        self.recovery.save_the_last_step()
        if self._run.step < self._run.total_steps:
            patience = counted(self.settings.training.early_stopping_patience or 0, "validation")
            self.journal.inform(f"Stopping early, since the held-out loss has not improved in {patience}")
        return True

    def _validate(self) -> None:
        """Validate this step unless that is on record, and save its weights if they are the best so far."""
        if not self.held_out:
            return
        if not self._run.validations or self._run.validations[-1].step != self._run.step:
            began = time.monotonic()
            record = validate(self.step, self._run.step, self.held_out, self.journal)
            if self.write_answers:  # first, so that a validation on record has its answers
                self.write_answers(time.monotonic() - began, self.steering.within_a_step)
            for event in record:
                self.journal.emit(replace(event, time=time.time()))
            self._warn_of_a_collapse()
        if (best := best_validation(self._run.validations)) and best.step == self._run.step:
            self.checkpointer.save()

    def _warn_of_a_collapse(self) -> None:
        if not self._has_warned_of_a_collapse and (warning := collapse(self._run)):
            self._has_warned_of_a_collapse = True
            self.journal.warn(warning)

    def _skipped_at(self, step: int) -> Iterator[events.SampleTouched]:
        for sample in self.task.samples_at(step):
            if reason := self.checkpointer.healing.skipped.get(sample):
                if isinstance(self.task, Quoting):
                    reason = self.task.with_quote(reason, sample)
                origin, tokens, _ = self.task.describe(sample)
                yield origin.touched(step, "skip", reason, tokens, dropped=tokens)
            elif sample in self.exclusions:
                yield self.exclusions.entry(sample, step)


def validate(healed_step: HealedStep, step: int, held_out: Sequence[int], journal: Journal) -> list[events.Event]:
    """Measure the held-out samples with the weights as they are, and return the events that put that on record."""
    try:
        evaluation = healed_step.evaluate(step, held_out)
    except DoesNotFit:
        journal.warn(f"Validation at step {step} does not fit in memory, and is left out")
        return []
    record: list[events.Event] = [
        replace(entry, reason=f"{entry.reason} (held out for validation)")
        for entry in evaluation.touched
        if step and not journal.state.data_loss.has_clamped(entry)  # in the ledger, step 0 means left out for good
    ]
    if (loss := evaluation.loss) is None:
        return record
    if not math.isfinite(loss):
        return [*record, events.Validation(step=step, loss=None, rows=len(held_out))]
    folds = (evaluation.loss_of(held_out[first::_FOLDS]) for first in range(_FOLDS))
    rounded = [round(fold, 5) for fold in folds if fold is not None]
    return [
        *record,
        events.Validation(step=step, loss=loss, rows=len(held_out), folds=rounded, **figures_of(evaluation.rewards)),
    ]
