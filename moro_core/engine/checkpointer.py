"""Saving the trainer's state to checkpoints, going back to them, and writing the finished model."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import msgspec

from moro_core.checkpoints.folder import Saved, SavedState
from moro_core.checkpoints.identity import Identity
from moro_core.checkpoints.store import Store
from moro_core.config.settings import Settings
from moro_core.device.budget import MB
from moro_core.device.errors import classify, is_a_failed_write
from moro_core.device.memory import Memory
from moro_core.engine.attempt import Poll
from moro_core.engine.state import TrainState, WritingShards
from moro_core.files import remove_folder, write_atomically
from moro_core.healing.capacity import Capacity
from moro_core.healing.state import HealingState
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt
from moro_core.run.journal import Journal
from moro_core.run.verdict import best_step
from moro_core.text import first_line

_LONGEST_WAIT_SECONDS = 10
_TRIES_OF_A_FAILING_DISK = 5
_FAILURES_COUNTED, _SHORTEST_INTERVAL_SECONDS = 5, 2.0


@dataclass(kw_only=True)
class Checkpointer:
    """Saves and restores a `TrainState`, and keeps the `HealingState`, which outlasts a rollback."""

    state: TrainState
    store: Store
    identity: Identity
    capacity: Capacity
    memory: Memory
    directory: RunDirectory
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        self.healing, self._run = HealingState(), self.journal.state
        self._saved_at = self._saved_for_rollbacks_at = time.monotonic()
        self._seconds_for_a_save = 0.0
        self._unchecked_save: tuple[int, int] | None = None  # the run's rewinds and step at the last save

    @property
    def checkpoint_mb(self) -> float:
        """The size of one checkpoint."""
        return sum(tensor.nbytes for tensor in self.state.tensors().values()) * self.state.shards / MB

    @property
    def is_due(self) -> bool:
        """Whether the step count or the clock calls for a save."""
        seconds = self.settings.training.save_minutes * 60
        if self.store.failures:
            seconds = min(seconds, 2.0 ** min(self.store.failures, 5))
        return (
            self._run.step % self.settings.training.save_steps == 0
            or time.monotonic() - self._saved_for_rollbacks_at >= seconds
        )

    @property
    def expects_a_failure(self) -> bool:
        """Whether the recent rate of failures calls for a save in between, which serves only to resume from."""
        return time.monotonic() - self._saved_at >= self._best_interval()

    def save(self, *, for_rollbacks: bool = True) -> None:
        """Save the last applied step, unless it is saved already or the state is dirty.

        A save for rollbacks has its weights checked, which may take longer than the save itself.
        """
        step = self._run.step
        if not (self.state.is_dirty or self.store.holds(step)):
            began = time.monotonic()
            self._save(step)
            self._seconds_for_a_save = time.monotonic() - began
        self._saved_at = time.monotonic()  # only now, or a save slower than the interval would follow every step
        if for_rollbacks:
            self._unchecked_save, self._saved_for_rollbacks_at = (self._run.rewinds, step), self._saved_at

    def take_unchecked_save(self) -> bool:
        """Return whether the current weights have been saved since this was last asked."""
        saved, self._unchecked_save = self._unchecked_save, None
        return saved == (self._run.rewinds, self._run.step)

    def last_certified(self, at_most: int) -> Saved | None:
        """Return the newest intact certified checkpoint up to a step."""
        with self.journal.heartbeat.opaque():
            for checkpoint in reversed(self.store.certified()):
                if checkpoint.step <= at_most and (state := self.store.verified(checkpoint)):
                    return Saved(checkpoint, state)
        return None

    def restore(self, saved: Saved) -> None:
        """Go back to a checkpoint, and remove those after it."""
        with self.journal.heartbeat.opaque():
            self.state.restore(saved)
        self.store.discard_after(saved.step)

    def resume_from(self, saved: Saved) -> None:
        """Restore a checkpoint in a new process, with what earlier processes have learned about healing and memory."""
        began = time.monotonic()
        self.restore(saved)
        self._seconds_for_a_save = time.monotonic() - began  # a guess, until there has been one
        self.load_healing_state(otherwise=saved.state.healing)
        self.memory.flush()
        self.capacity.restore(saved.state.capacity.get(self._conditions, (0.0, 0.0)))

    def save_healing_state(self) -> None:
        """Write the healing state to a file of its own, since it is newer than the checkpoint of a rollback."""
        with suppress(OSError):  # the next checkpoint holds it too
            write_atomically(self.directory.healing_state, msgspec.json.encode(self.healing))

    def load_healing_state(self, otherwise: HealingState) -> None:
        """Read the healing state from its file, or take `otherwise` if that cannot be read."""
        try:
            self.healing = msgspec.json.decode(self.directory.healing_state.read_bytes(), type=HealingState)
        except (OSError, ValueError, msgspec.DecodeError):
            self.healing = otherwise

    def clear_measured_cuts(self) -> events.Heal | None:
        """Drop the measured cuts if the user has set another learning rate, and return the event that says so."""
        learning_rate = self.settings.learning_rate
        if not self.healing.clear_cuts_measured_at_another(learning_rate):
            return None
        self.save_healing_state()
        scale = self.healing.lr_scale
        message = f"training.learning_rate is now {learning_rate:g}, so the measured cuts are cleared. "
        message += f"The run goes on at {learning_rate * scale:.3g}"
        return events.Heal(step=self._run.step, level=5, message=message, lr_scale=scale, learning_rate=0)

    def write_models(self, write: Callable[[Path, int], None], poll: Poll) -> None:
        """Write `final/`, and `best/` if an earlier step validated better. On a full disk, wait for space.

        `write` is given a folder and the step that the weights are at. The best weights stay in the model.
        """
        run, last = self.directory, self._run.step
        self.store.wait()
        self._write_until_it_works(lambda: write(run.final, last), "final", poll)
        self.save()  # in case its write had failed too
        self.store.wait()
        self.store.remove_the_start()  # no command can ask for it any more
        self.journal.inform(f"The model is in {run.final}")
        best = best_step(self._run)
        if best is not None and best != last and (checkpoint := self.store.intact(best)):
            with self.journal.heartbeat.opaque():
                self.state.move_towards(checkpoint, keep=0)
            self._write_until_it_works(lambda: write(run.best, best), "best", poll)
            self.journal.inform(f"The model of step {best}, whose held-out loss was the lowest, is in {run.best}")
        else:
            remove_folder(run.best)  # from before the run was made longer
        while self.journal.lacks_space:
            _wait(0.1, poll)

    @property
    def _conditions(self) -> str:
        """What the memory of a token depends on, and a resumed run may change. Checkpoints hold this text."""
        training = self.settings.training
        return f"{self.memory.name}; fast paths {training.fast_paths}; recompute {training.gradient_checkpointing}"

    def _best_interval(self) -> float:
        """Return the seconds between saves that lose the least time at the recent rate of failures (Young, 1974)."""
        if not (self._run.began and self._run.failures):
            return math.inf
        recent = [self._run.began, *self._run.failures][-_FAILURES_COUNTED:]
        between_failures = max(0.0, time.time() - recent[0]) / (len(recent) - 1)
        return max(_SHORTEST_INTERVAL_SECONDS, math.sqrt(2 * self._seconds_for_a_save * between_failures))

    def _save(self, step: int) -> None:
        self.state.discard_gradients()
        saved = SavedState(
            step=step,
            identity=self.identity,
            history=self.state.history,
            healing=self.healing,
            scaler=self.state.scaler_state(),
            touched=[entry for entry in self._run.data_loss.entries if entry.step],  # the data tells the rest
            capacity={self._conditions: self.capacity.measured},
            outline=self.state.outline(),
        )
        spare_mb = 0.0 if self._run.memory_kills else self.memory.spare_ram_mb()
        with self.journal.heartbeat.opaque():
            if isinstance(self.state, WritingShards):
                self.store.save_shards(saved, self.state.write_shards)
            else:
                self.store.save(saved, self.state.tensors(with_moments=step > 0), spare_mb)

    def _write_until_it_works(self, write: Callable[[], None], name: str, poll: Poll) -> None:
        for attempt in count(1):
            try:
                with self.journal.heartbeat.opaque():
                    write()
                return
            except Exception as error:
                if not is_a_failed_write(error):
                    raise
                is_full, problem, folder = classify(error) == "disk", first_line(error), self.directory.path / name
            if not is_full and attempt >= _TRIES_OF_A_FAILING_DISK:
                raise Halt(f"Cannot write {folder}: {problem}. Fix that, and run the same command again.")
            if attempt == 1:
                waiting = "Waiting for space on the disk" if is_full else "Trying again"
                self.journal.warn(f"The {name} model cannot be written to {folder}: {problem}. {waiting}")
                self.store.make_room()
            _wait(min(attempt, _LONGEST_WAIT_SECONDS), poll)


def _wait(seconds: float, poll: Poll) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.1)
        poll()
