"""A run's checkpoints: written in the background, certified once they have proved sound, and pruned."""

import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from safetensors import SafetensorError
from torch import Tensor

from moro_core.checkpoints.folder import Checkpoint, Damaged, SavedState
from moro_core.checkpoints.tensors import write_tensors
from moro_core.config.settings import Settings
from moro_core.device.budget import MB
from moro_core.device.errors import classify
from moro_core.files import PARTIAL_SUFFIX, atomic_folder, remove_folder, replace_folder
from moro_core.run import events
from moro_core.run.directory import START
from moro_core.run.journal import Journal
from moro_core.run.verdict import best_validation
from moro_core.text import first_line

_LARGEST_START_MB = 1024


class Store:
    """Changes a run's checkpoints in the order in which that was asked for, in one thread beside the training."""

    def __init__(self, folder: Callable[[], Path], settings: Settings, journal: Journal) -> None:
        """`folder` says where the checkpoints are now, since the run directory may move."""
        self._find_folder, self._settings, self._journal = folder, settings, journal
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="moro-checkpoints")
        # Short of memory, Python can wait for ever for a thread to start. In a save, that would pass for a slow disk.
        self._writer.submit(lambda: None)
        self._jobs: list[Future[None]] = []
        self._to_certify: list[int] = []
        self.failures = 0  # writes in a row

    def take_over(self) -> None:
        """Go on where the last process that wrote checkpoints left off. Only the holder of the run's lock may."""
        self._to_certify = [saved.step for saved in Checkpoint.all_in(self._folder) if saved.awaits_its_certificate]
        for remnant in self._folder.glob(f".step-*{PARTIAL_SUFFIX}"):  # of a write that was cut short
            shutil.rmtree(remnant, ignore_errors=True)

    def save(self, state: SavedState, tensors: Mapping[str, Tensor], spare_mb: float) -> None:
        """Write a checkpoint. Training goes on beside the write if `spare_mb` of RAM can hold a copy."""
        self.wait()  # never more than one copy
        has_room = sum(tensor.nbytes for tensor in tensors.values()) / MB < spare_mb
        if has_room:
            try:
                tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
            except (RuntimeError, MemoryError):
                has_room = False
        step, encoded = state.step, msgspec.json.encode(state)
        self._submit(partial(self._write, step, encoded, partial(write_tensors, tensors=tensors)))
        if not has_room:
            self.wait()

    def save_shards(self, state: SavedState, write: Callable[[Path], Mapping[str, str]]) -> None:
        """Write a checkpoint whose tensors `write` has several workers put into a folder. Training waits for that."""
        self.wait()
        self._write(state.step, msgspec.json.encode(state), write)

    def holds(self, step: int) -> bool:
        self.wait()
        return Checkpoint.at(self._folder, step).path.is_dir()

    def note_sound(self, step: int) -> None:
        """Note that a checkpoint is sound, so that it is certified after the next few healthy steps."""
        if step not in self._to_certify:
            self._to_certify.append(step)
            self._submit(partial(self._mark_as_sound, step))
            self.note_healthy(step)

    def note_healthy(self, step: int) -> None:
        """Certify what is due, now that every step up to this one has been applied."""
        for saved in [saved for saved in self._to_certify if saved + self._settings.healing.certify_after <= step]:
            self.certify(saved)

    def certify(self, step: int) -> None:
        self._to_certify = [saved for saved in self._to_certify if saved != step]
        self._submit(partial(self._certify, step))

    def certified(self) -> list[Checkpoint]:
        self.wait()
        return [checkpoint for checkpoint in Checkpoint.all_in(self._folder) if checkpoint.certified]

    def verified(self, checkpoint: Checkpoint) -> SavedState | None:
        """Return a checkpoint's state if it is intact. A damaged checkpoint is named, and moved out of the way."""
        try:
            return checkpoint.verified()
        except Damaged as damage:
            self._journal.emit(events.Checkpoint(step=checkpoint.step, status="damaged", message=str(damage)))
            checkpoint.put_away()
            return None

    def intact(self, step: int) -> Checkpoint | None:
        checkpoint = Checkpoint.at(self._folder, step)
        with self._journal.heartbeat.opaque():
            return checkpoint if self.holds(step) and self.verified(checkpoint) else None

    def discard_after(self, step: int) -> None:
        """Remove the checkpoints after a step that the run has gone back to."""
        self.wait()
        self._to_certify = [saved for saved in self._to_certify if saved <= step]
        for checkpoint in reversed(Checkpoint.all_in(self._folder)):
            if checkpoint.step > step:
                self._remove(checkpoint)

    def bring_back_the_start(self) -> None:
        """Make the checkpoint of step 0 one of the run's again, if it was set aside when its turn came to be pruned."""
        self.wait()
        with suppress(OSError):
            (self._folder / START).rename(Checkpoint.at(self._folder, 0).path)
            self._journal.emit(events.Checkpoint(step=0, status="certified"))

    def remove_the_start(self) -> None:
        with suppress(OSError):
            remove_folder(self._folder / START)

    def wait(self) -> None:
        while self._jobs:
            with self._journal.heartbeat.opaque():
                self._jobs.pop(0).result()

    def make_room(self) -> None:
        """Prune on a full disk, down to what a resume and a rollback need."""
        self._submit(self._prune_to_the_least)
        self.wait()

    def close(self) -> None:
        with self._journal.heartbeat.opaque():
            self._writer.shutdown()

    @property
    def _folder(self) -> Path:
        return self._find_folder()

    def _submit(self, job: Callable[[], None]) -> None:
        self._jobs.append(self._writer.submit(job))

    def _write(self, step: int, state: bytes, write: Callable[[Path], Mapping[str, str] | None]) -> None:
        try:
            with atomic_folder(Checkpoint.at(self._folder, step).path) as draft:
                Checkpoint(draft).seal(state, shard_checksums=write(draft))
        except (OSError, SafetensorError, Damaged, MemoryError, RuntimeError) as error:
            self._journal.emit(events.Checkpoint(step=step, status="failed", message=first_line(error)))
            self.failures += 1
            if classify(error) == "disk":
                self._prune_to_the_least()
        else:
            self.failures = 0
            self._journal.emit(events.Checkpoint(step=step, status="saved"))
            self._prune()

    def _mark_as_sound(self, step: int) -> None:
        checkpoint = Checkpoint.at(self._folder, step)
        if not checkpoint.certified:
            with suppress(OSError):  # only a later process needs the mark
                checkpoint.mark_as_sound()

    def _certify(self, step: int) -> None:
        checkpoint = Checkpoint.at(self._folder, step)
        if checkpoint.certified or not checkpoint.path.is_dir():  # it may be pruned, or never written
            return
        try:
            if self.verified(checkpoint):
                checkpoint.certify()
                self._journal.emit(events.Checkpoint(step=step, status="certified"))
                self._prune()
        except OSError as error:
            self._journal.warn(f"Checkpoint {step} could not be certified: {first_line(error)}")

    def _prune(self) -> None:
        for checkpoint in self._beyond(self._settings.training.keep_checkpoints):
            self._remove(checkpoint, may_keep_the_start=not self._journal.state.script)

    def _prune_to_the_least(self) -> None:
        """Prune as far as is safe. The one certified checkpoint that stays has to be intact."""
        self.remove_the_start()
        if not self._beyond(1):
            return
        for checkpoint in reversed(Checkpoint.all_in(self._folder)):
            if checkpoint.certified and self.verified(checkpoint):
                break
        for checkpoint in self._beyond(1):
            self._remove(checkpoint)

    def _beyond(self, keep: int) -> list[Checkpoint]:
        """Return the checkpoints that may go: all but `keep` of them, and those that the run may yet need."""
        saved = Checkpoint.all_in(self._folder)
        certified = max((each.step for each in saved if each.certified), default=-1)
        sound = [each.step for each in saved if each.step > certified and each.awaits_its_certificate]
        needed = {certified, *sound[:1]}  # the next in line must live to be certified
        if not (state := self._journal.state).script:
            steps = {each.step for each in saved}
            for last in (certified, state.step):  # a rollback would bring an earlier best back
                kept = (each for each in state.validations if each.step in steps and each.step <= last)
                if best := best_validation(kept):
                    needed.add(best.step)
        # Of the older ones, those that can never be rolled back to go first.
        older = sorted(saved[:-1], key=lambda each: each.certified or each.awaits_its_certificate)
        return [each for each in older[: max(0, len(saved) - keep)] if each.step not in needed]

    def _remove(self, checkpoint: Checkpoint, *, may_keep_the_start: bool = False) -> None:
        """Remove a checkpoint. A small start is only set aside: nothing else undoes a row of the first steps."""
        try:
            if may_keep_the_start and checkpoint.step == 0 and checkpoint.size_mb <= _LARGEST_START_MB:
                replace_folder(checkpoint.path, self._folder / START)
            else:
                remove_folder(checkpoint.path)
        except OSError as error:
            self._journal.warn(f"Checkpoint {checkpoint.step} could not be removed: {first_line(error)}")
        else:
            self._journal.emit(events.Checkpoint(step=checkpoint.step, status="removed"))
