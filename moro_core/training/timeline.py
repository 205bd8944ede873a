"""The trainer's state, moved into checkpoints and back."""

import time
from contextlib import suppress
from typing import Any

import msgspec

from moro_core.checkpoints.folder import Checkpoint, SavedState
from moro_core.checkpoints.store import Store
from moro_core.checkpoints.tensors import read_tensors
from moro_core.config.settings import TrainingSettings
from moro_core.device.budget import MB
from moro_core.files import write_atomically
from moro_core.healing.state import HealingState
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.training.trainee import Trainee


class Timeline:
    def __init__(self, store: Store, trainee: Trainee[Any], run: RunDirectory) -> None:
        self.store, self.learner, self.detector = store, trainee.learner, trainee.detector
        self._trainee, self._memory, self._run = trainee, trainee.surroundings.budget.memory, run
        self._state, self._heartbeat = trainee.surroundings.journal.state, trainee.surroundings.journal.heartbeat
        self.lessons = HealingState()
        self._saved_at = time.monotonic()
        self._unchecked_save: tuple[int, int] | None = None  # the rewinds and the step of the last

    @property
    def checkpoint_mb(self) -> float:
        return sum(tensor.nbytes for tensor in self.learner.tensors().values()) / MB

    def save_is_due(self, settings: TrainingSettings) -> bool:
        seconds = settings.save_minutes * 60
        if self.store.failures:
            seconds = min(seconds, 2.0 ** min(self.store.failures, 5))
        return self._state.step % settings.save_steps == 0 or time.monotonic() - self._saved_at >= seconds

    def save(self) -> None:
        """The last applied step, unless it is saved already."""
        step, self._saved_at = self._state.step, time.monotonic()
        self._unchecked_save = self._state.rewinds, step
        if self.learner.torn or self.store.holds(step):
            return
        self.learner.discard_gradients()
        state = SavedState(
            step=step,
            identity=self._trainee.identity,
            history=self.detector.history,
            healing=self.lessons,
            scaler=self.learner.scaler_state,
            touched=[entry for entry in self._state.data_loss.entries if entry.step],  # the data tells the rest
            capacity=self._trainee.step.measured_capacity(),
            outline=self.learner.outline(),
        )
        spare_mb = 0.0 if self._state.memory_kills else self._memory.spare_ram_mb()
        with self._heartbeat.opaque():
            self.store.save(state, self.learner.tensors(with_moments=step > 0), spare_mb)

    def take_unchecked_save(self) -> bool:
        """Return whether the current weights have been saved since this was last asked."""
        saved, self._unchecked_save = self._unchecked_save, None
        return saved == (self._state.rewinds, self._state.step)

    def last_certified(self, at_most: int) -> tuple[Checkpoint, SavedState] | None:
        with self._heartbeat.opaque():
            for checkpoint in reversed(self.store.certified()):
                if checkpoint.step <= at_most and (state := self.store.verified(checkpoint)):
                    return checkpoint, state
        return None

    def restore(self, checkpoint: Checkpoint, state: SavedState) -> None:
        with self._heartbeat.opaque():
            self.learner.restore(read_tensors(checkpoint), state.outline)
        self.learner.scaler_state = state.scaler
        self.detector.history = state.history
        self.store.discard_after(state.step)

    def keep_lessons(self) -> None:
        """They are newer than the checkpoint that a rollback returns to, so they have a file of their own."""
        with suppress(OSError):  # the next checkpoint holds them too
            write_atomically(self._run.healing_state, msgspec.json.encode(self.lessons))

    def clear_measured_cuts(self) -> events.Heal | None:
        """Drop the measured cuts if the user has set another learning rate, and return the event that says so."""
        rate = self._trainee.surroundings.settings.learning_rate
        if not self.lessons.clear_cuts_measured_at_another(rate):
            return None
        self.keep_lessons()
        scale = self.lessons.lr_scale
        message = f"training.learning_rate is now {rate:g}, so the measured cuts are cleared. "
        message += f"The run goes on at {rate * scale:.3g}"
        return events.Heal(step=self._state.step, level=5, message=message, lr_scale=scale, learning_rate=0)

    def recall_lessons(self, otherwise: HealingState) -> None:
        try:
            self.lessons = msgspec.json.decode(self._run.healing_state.read_bytes(), type=HealingState)
        except (OSError, ValueError, msgspec.DecodeError):
            self.lessons = otherwise
