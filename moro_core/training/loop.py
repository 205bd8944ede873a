"""The training loop."""

import math
from typing import Generic

import msgspec

from moro_core.run import events
from moro_core.run.faults import Diverged, GaveUp, OutOfMemory, WeightsDiffer
from moro_core.training.recovery import Recovery
from moro_core.training.schedule import learning_rate
from moro_core.training.steering import Steering
from moro_core.training.step import Applied
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee
from moro_core.training.workload import R


class Loop(Generic[R]):
    """The journal's state says which step the run is at, so the loop and its viewers cannot disagree."""

    def __init__(self, trainee: Trainee[R], timeline: Timeline, steering: Steering) -> None:
        around = trainee.surroundings
        self._workload, self._order, self._validation = trainee.workload, trainee.order, trainee.validation
        self._timeline, self._steering, self._health = timeline, steering, around.health
        self._settings, self._journal, self._state = around.settings, around.journal, around.journal.state
        self._step, self._peers = trainee.step, trainee.step.peers
        self._recovery = Recovery(self._step, self._workload, timeline, self._samples_at, around)

    def train(self) -> None:
        while True:
            try:
                self._steering.between_steps()
                if self._health.too_hot:
                    self._timeline.save()
                    self._health.wait_until_cool(meanwhile=self._steering.between_steps)
                elif self._state.step < self._state.total_steps:
                    self._advance(self._state.step + 1)
                elif self._recovery.last_update_holds(self._state.step):
                    self._timeline.save()
                    self._validate()
                    return
            except WeightsDiffer as why:
                self._recovery.after_weights_differed(self._state.step, str(why))

    def _advance(self, step: int, allow_spike: bool = False) -> None:
        rate = learning_rate(self._settings, step, self._state.total_steps) * self._timeline.lessons.lr_scale
        self._workload.look_ahead(self._peers.share_of(self._samples_at(step + 1)))
        match outcome := self._step.take(step, self._samples_at(step), rate, allow_spike=allow_spike):
            case Applied():
                self._commit(step, outcome)
            case Diverged():
                if self._recovery.after_divergence(step, outcome):
                    self._advance(step, allow_spike=True)
            case OutOfMemory():
                self._recovery.after_failed_update(step, outcome)

    def _commit(self, step: int, applied: Applied) -> None:
        skipped = self._timeline.lessons.skipped
        skips = [self._workload.skipped(step, each, skipped[each]) for each in self._order.at(step) if each in skipped]
        record = [*skips, *applied.touched, applied.report]  # the report is what moves the run to this step
        self._peers.commit(record)
        for event in record:
            self._journal.emit(event)
        self._recovery.note_healthy(step)
        if step < self._state.total_steps:
            if self._timeline.save_is_due(self._settings.training) or self._health.wants_checkpoint:
                self._health.wants_checkpoint = False
                self._timeline.save()
            if step % self._settings.training.eval_steps == 0:
                self._validate()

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
        return [sample for sample in self._order.at(step) if sample not in self._timeline.lessons.skipped]
