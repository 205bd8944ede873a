"""The training loop."""

from typing import Generic

from moro_core.run import events
from moro_core.run.faults import Diverged, OutOfMemory, WeightsDiffer
from moro_core.run.verdict import best_validation, is_out_of_patience
from moro_core.text import counted
from moro_core.training.checks import Checks
from moro_core.training.recovery import Recovery
from moro_core.training.schedule import learning_rate, validation_interval
from moro_core.training.steering import Steering
from moro_core.training.step import Proposal
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee
from moro_core.training.validation import validate
from moro_core.training.workload import R


class Loop(Generic[R]):
    """The journal's state says which step the run is at, so the loop and its viewers cannot disagree.

    A script that has a loop of its own calls the same parts as `train` does.
    """

    def __init__(self, trainee: Trainee[R], timeline: Timeline, steering: Steering, checks: Checks[R]) -> None:
        around = trainee.surroundings
        self._trainee, self._workload, self._order = trainee, trainee.workload, trainee.order
        self.timeline, self._steering, self._health = timeline, steering, around.health
        self._settings, self._journal, self._state = around.settings, around.journal, around.journal.state
        self._step, self._peers = trainee.step, trainee.step.peers
        self.recovery = Recovery(trainee, timeline, checks, self._samples_at)
        self._is_at_a_new_step = True  # or at one whose save or validation a stop may have cut short

    def train(self) -> None:
        while True:
            try:
                self.between_steps()
                if self._state.step < self._state.total_steps and not is_out_of_patience(self._state):
                    if proposal := self.propose():
                        rate = learning_rate(self._settings, proposal.step, self._state.total_steps)
                        self.apply(proposal, rate * self.timeline.lessons.lr_scale)
                elif self._ends_here():
                    return
            except WeightsDiffer as why:
                self.recovery.after_weights_differed(self._state.step, str(why))

    def between_steps(self) -> None:
        """Saves, validation, commands and pauses. The run may be at an earlier step afterwards."""
        is_due, self._is_at_a_new_step = self._is_at_a_new_step, False
        if is_due and self._state.step < self._state.total_steps:
            if self.timeline.save_is_due(self._settings.training) or self._health.wants_checkpoint:
                self._health.wants_checkpoint = False
                self.timeline.save()
            held_out = len(self._trainee.validation)
            if self._state.step % validation_interval(self._settings.training, self._state.total_steps, held_out) == 0:
                self._validate()
        self._steering.between_steps()
        if self._health.too_hot:
            self.timeline.save()
            self._health.wait_until_cool(meanwhile=self._steering.between_steps)

    def propose(self) -> Proposal | None:
        """The next step. None after a fault: the run is then to go on from the step that it is at."""
        if not self.recovery.routine_check_passes():
            return None
        step = self._state.step + 1
        self._workload.look_ahead(self._peers.share_of(self._samples_at(step + 1)))
        match outcome := self._step.propose(step, self._samples_at(step)):
            case Proposal():
                return self.recovery.vetted(outcome)
            case Diverged():
                self.recovery.after_divergence(step, outcome)
            case OutOfMemory():
                self.recovery.after_failed_update(step, outcome)
        return None

    def apply(self, proposal: Proposal, rate: float) -> events.Step | None:
        if fault := self._step.update(proposal, rate):
            self.recovery.after_failed_update(proposal.step, fault)
            return None
        return self.commit(proposal, rate)

    def commit(self, proposal: Proposal, rate: float) -> events.Step:
        """Put an update on record."""
        step, skipped, report = proposal.step, self.timeline.lessons.skipped, self._step.accept(proposal, rate)
        skips = [self._workload.skipped(step, each, skipped[each]) for each in self._order.at(step) if each in skipped]
        record = [*skips, *proposal.fitted.touched, report]  # the report is what moves the run to this step
        self._peers.commit(record)
        for event in record:
            self._journal.emit(event)
        self.recovery.note_healthy(step)
        self._is_at_a_new_step = True
        return report

    def _ends_here(self) -> bool:
        """Check, validate and save the last step. False if the run has gone back instead."""
        if not self.recovery.last_update_holds():
            return False
        self._validate()
        if not self.recovery.last_validation_holds():
            return False
        self.recovery.save_the_last_step()
        if self._state.step < self._state.total_steps:
            patience = counted(self._settings.training.early_stopping_patience or 0, "validation")
            self._journal.inform(f"Stopping early, since the held-out loss has not improved in {patience}")
        return True

    def _validate(self) -> None:
        """Validate this step unless that is on record, and keep its weights if they are the best so far."""
        step = self._state.step
        if not self._trainee.validation:
            return
        if not self._state.validations or self._state.validations[-1].step != step:
            for event in validate(self._trainee, step):
                self._journal.emit(event)
        if (best := best_validation(self._state.validations)) and best.step == step:
            self.timeline.save()

    def _samples_at(self, step: int) -> list[int]:
        return [sample for sample in self._order.at(step) if sample not in self.timeline.lessons.skipped]
