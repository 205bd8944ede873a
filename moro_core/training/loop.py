"""The training loop."""

import math
from typing import Generic

import msgspec

from moro_core.run import events
from moro_core.run.faults import Diverged, GaveUp, OutOfMemory, WeightsDiffer
from moro_core.training.recovery import Recovery
from moro_core.training.schedule import learning_rate
from moro_core.training.steering import Steering
from moro_core.training.step import Proposal
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee
from moro_core.training.workload import R


class Loop(Generic[R]):
    """The journal's state says which step the run is at, so the loop and its viewers cannot disagree.

    A script that has a loop of its own calls the same parts as `train` does.
    """

    def __init__(self, trainee: Trainee[R], timeline: Timeline, steering: Steering) -> None:
        around = trainee.surroundings
        self._workload, self._order, self._validation = trainee.workload, trainee.order, trainee.validation
        self.timeline, self._steering, self._health = timeline, steering, around.health
        self._settings, self._journal, self._state = around.settings, around.journal, around.journal.state
        self._step, self._peers = trainee.step, trainee.step.peers
        self.recovery = Recovery(trainee, timeline, self._samples_at)
        self._has_just_committed = False

    def train(self) -> None:
        while True:
            try:
                self.between_steps()
                if self._state.step < self._state.total_steps:
                    if proposal := self.propose():
                        rate = learning_rate(self._settings, proposal.step, self._state.total_steps)
                        self.apply(proposal, rate * self.timeline.lessons.lr_scale)
                elif self.recovery.last_update_holds(self._state.step):
                    self.timeline.save()
                    self._validate()
                    return
            except WeightsDiffer as why:
                self.recovery.after_weights_differed(self._state.step, str(why))

    def between_steps(self) -> None:
        """Saves, validation, commands and pauses. The run may be at an earlier step afterwards."""
        is_due, self._has_just_committed = self._has_just_committed, False
        if is_due and self._state.step < self._state.total_steps:
            if self.timeline.save_is_due(self._settings.training) or self._health.wants_checkpoint:
                self._health.wants_checkpoint = False
                self.timeline.save()
            if self._validation and self._state.step % self._settings.training.eval_steps == 0:
                self._validate()
        self._steering.between_steps()
        if self._health.too_hot:
            self.timeline.save()
            self._health.wait_until_cool(meanwhile=self._steering.between_steps)

    def propose(self, allow_spike: bool = False) -> Proposal | None:
        """The next step. None after a fault: the run is then to go on from the step that it is at."""
        step = self._state.step + 1
        self._workload.look_ahead(self._peers.share_of(self._samples_at(step + 1)))
        match outcome := self._step.propose(step, self._samples_at(step), allow_spike=allow_spike):
            case Proposal():
                return outcome
            case Diverged():
                if self.recovery.after_divergence(step, outcome):
                    return self.propose(allow_spike=True)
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
        self._has_just_committed = True
        return report

    def _validate(self) -> None:
        step = self._state.step
        try:
            evaluation = self._step.evaluate(step, self._validation)
        except GaveUp:
            self._journal.warn(f"Validation at step {step} does not fit in memory, and is left out")
            return
        for entry in evaluation.touched:
            if not self._state.data_loss.has_clamped(entry):
                self._journal.emit(msgspec.structs.replace(entry, reason=f"{entry.reason} (held out for validation)"))
        if (loss := evaluation.loss) is not None:
            self._journal.emit(events.Validation(step=step, loss=loss if math.isfinite(loss) else None))

    def _samples_at(self, step: int) -> list[int]:
        return [sample for sample in self._order.at(step) if sample not in self.timeline.lessons.skipped]
