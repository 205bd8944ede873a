"""The trainer's state, moved into checkpoints and back."""

from contextlib import suppress
from pathlib import Path

import msgspec

from moro_core.checkpoints.folder import Checkpoint, Identity, SavedState
from moro_core.checkpoints.store import Store
from moro_core.checkpoints.tensors import read_tensors
from moro_core.device.memory import Memory
from moro_core.files import write_atomically
from moro_core.healing.detector import Detector
from moro_core.healing.lessons import Lessons
from moro_core.run.state import RunState
from moro_core.training.learner import Learner


class Timeline:
    def __init__(
        self,
        store: Store,
        learner: Learner,
        detector: Detector,
        identity: Identity,
        memory: Memory,
        state: RunState,
        lessons_file: Path,
    ) -> None:
        self.store, self.learner, self.detector = store, learner, detector
        self._identity, self._memory, self._state, self._lessons_file = identity, memory, state, lessons_file
        self.lessons = Lessons()

    def save(self) -> None:
        """The last applied step, unless it is saved already."""
        step = self._state.step
        if self.learner.torn or self.store.holds(step):
            return
        self.learner.discard_gradients()
        state = SavedState(
            step=step,
            identity=self._identity,
            history=self.detector.history,
            lessons=self.lessons,
            scaler=self.learner.scaler_state,
            touched=self._state.data_loss.entries,
        )
        self.store.save(state, self.learner.tensors(with_moments=step > 0), self._memory.spare_ram_mb())

    def last_certified(self, at_most: int) -> tuple[Checkpoint, SavedState] | None:
        for checkpoint in reversed(self.store.certified()):
            if checkpoint.step <= at_most and (state := self.store.verified(checkpoint)):
                return checkpoint, state
        return None

    def restore(self, checkpoint: Checkpoint, state: SavedState) -> None:
        self.learner.restore(read_tensors(checkpoint))
        self.learner.scaler_state = state.scaler
        self.detector.history = state.history
        self.store.discard_after(state.step)

    def keep_lessons(self) -> None:
        """They are newer than the checkpoint that a rollback returns to, so they have a file of their own."""
        with suppress(OSError):  # the next checkpoint holds them too
            write_atomically(self._lessons_file, msgspec.json.encode(self.lessons))

    def recall_lessons(self, otherwise: Lessons) -> None:
        try:
            self.lessons = msgspec.json.decode(self._lessons_file.read_bytes(), type=Lessons)
        except (OSError, ValueError, msgspec.DecodeError):
            self.lessons = otherwise
