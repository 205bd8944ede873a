"""Watching the device: its memory budget, and its health."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from moro_core.config.settings import HealthSettings, Settings
from moro_core.device.errors import classify
from moro_core.device.memory import Memory
from moro_core.device.neighbours import largest_holders
from moro_core.device.sensors import GpuSensor, all_gpus, find_card, nvml, read_health
from moro_core.device.xid import KernelLog
from moro_core.healing.health import NEEDS_SERVICE, disk_finding, gpu_findings, is_too_hot, ram_finding
from moro_core.run import events
from moro_core.run.faults import GaveUp, HardwareFault, NeedsRestart, OomWithoutHealing, OutOfMemory
from moro_core.run.journal import Journal
from moro_core.text import duration, first_line, size

_NOTABLE_MB = 64
_CHECKPOINTS_OF_WARNING, _LEAST_FREE_DISK_MB = 3, 100
SECONDS_BETWEEN_SAMPLES = 2.0
_SECONDS_BETWEEN_RECORDS = 10.0
_SECONDS_BETWEEN_REPEATS = 600.0
_LONGEST_COOLING_SECONDS = 1800.0
LASTING_HEAT_SECONDS, _READINGS_OF_RISING_ERRORS = 60.0, 3


class MemoryGuard:
    """Holds the run to its memory budget as other processes come and go, and flushes after an OOM (level 1)."""

    def __init__(
        self, memory: Memory, settings: Settings, journal: Journal, advice: str, finish_saves: Callable[[], None]
    ) -> None:
        """Guard a device. `advice` says how to raise the budget, and `finish_saves` waits for a checkpoint's write."""
        self.memory, self.advice = memory, advice
        self._settings, self._journal, self._finish_saves = settings, journal, finish_saves
        self._told: events.Budget | None = None
        self.is_waiting = False  # for another process to give memory back
        self._step_that_waited: int | None = None

    def refresh(self, *, always_tell: bool = False) -> None:
        """Enforce the budget that is left now, and tell the journal if it has changed notably."""
        memory, told = self.memory, self._told
        memory.enforce()
        budget = memory.budget
        now = events.Budget(
            device=memory.name,
            label=memory.label,
            total_mb=round(budget.reading.total_mb, 1),
            others_mb=round(budget.reading.others_mb, 1),
            declared_mb=budget.declared_mb,
            margin_mb=budget.margin_mb,
            usable_mb=round(budget.usable_mb, 1),
            used_mb=round(memory.used_mb(), 1),
            gpu=memory.uuid,
        )
        has_the_same_settings = told and (told.declared_mb, told.margin_mb) == (now.declared_mb, now.margin_mb)
        if always_tell or not (told and has_the_same_settings and abs(told.others_mb - now.others_mb) < _NOTABLE_MB):
            self._told = now
            self._journal.emit(now)

    def between_layers(self) -> None:
        """Give a sign of life, and raise if the run is over its budget. A model calls it after each layer."""
        self._journal.heartbeat.beat()
        self.memory.check()

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Lift the budget for a while."""
        self.memory.lift()
        try:
            yield
        finally:
            self.memory.enforce()

    @contextmanager
    def waiting(self, step: int) -> Iterator[None]:
        """Mark a long wait for memory, in which the run gets saved. A step's first is put on record."""
        if step != self._step_that_waited:
            self._step_that_waited, limit = step, duration(60 * self._settings.healing.max_wait_minutes)
            message = f"Step {step} waits for memory, for up to {limit}, and cuts no sample. {self.neighbours()}"
            self._journal.emit(events.Finding(severity="info", kind="neighbour", message=message, gpu=self.memory.uuid))
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False

    def neighbours(self) -> str:
        """Say how much of the memory other processes hold, and which."""
        memory, reading = self.memory, self.memory.budget.reading
        held = f"Other processes hold {size(reading.others_mb)} of {size(reading.total_mb)} of {memory.label}"
        return f"{held}: {named}" if (named := largest_holders(memory.holders())) else held

    def flush_after(self, step: int, fault: OutOfMemory) -> None:
        """Record an OOM and free what can be freed. Raise if healing is off, or if the device no longer answers."""
        memory = self.memory
        self._journal.emit(fault.at(step))
        if not self._settings.healing.enabled and memory.answers():
            problem = f"Step {step} ran out of memory, and healing is off."
            fix = "Pass --auto-heal, or set a small training.batch_size."
            raise OomWithoutHealing(f"{problem} {fix}", weights_intact=True)
        if memory.device.type == "cpu":
            self._finish_saves()  # a save in flight holds a copy of the weights
        try:
            freed_mb = memory.flush()
        except RuntimeError as error:  # emptying the cache can fail too
            if not memory.ran_out(error):
                raise
            freed_mb = 0.0
        if not memory.answers():
            raise NeedsRestart(f"{memory.name} no longer answers after: {fault.message.rstrip('.')}.")
        pool = {"cuda": "CUDA memory pool", "mps": "MPS memory pool"}.get(memory.device.type, "the heap")
        message = f"Flushed {pool} (Freed {freed_mb:,.0f}MB)"
        self._journal.emit(
            events.Heal(step=step, level=1, message=message, freed_mb=round(freed_mb, 1), injected=fault.injected)
        )


class HealthMonitor:
    """Reads the sensors in a thread of its own, and leaves the training thread notes on what to do about them."""

    def __init__(self, memory: Memory, folders: list[Path], settings: HealthSettings, journal: Journal) -> None:
        self.memory, self._folders, self._settings, self._journal = memory, folders, settings, journal
        self._needed_disk_mb = 0.0
        self._wants_a_save = False
        self._fault: NeedsRestart | None = None
        self._suspicion = ""  # an Xid that may have hit this process, or a neighbour on its card
        self.is_too_hot = False
        self.complaint = ""  # why the card had better be taken out, if others can go on without it
        self._hot_seconds, self._readings_with_errors = 0.0, 0
        self.gpu: events.Gpu | None = None
        self._sensor: GpuSensor | None = None
        self._kernel_log: KernelLog | None = None
        self._told_at: dict[object, float] = {}
        self._done = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Read the sensors while this lasts, and turn an error from the device into the fault that it stands for."""
        thread = threading.Thread(target=self._watch, name="moro-health", daemon=True)
        thread.start()
        try:
            yield
        except RuntimeError as error:
            kind = classify(error)
            if kind == "hardware":
                raise self.condemn(f"{first_line(error).partition(' Search for')[0].rstrip('.')}.") from error
            if kind == "restart" or (kind == "maybe_oom" and not self.memory.answers()):
                raise NeedsRestart(f"{first_line(error).rstrip('.')}.") from error
            raise
        finally:
            self._done.set()
            thread.join(timeout=5)  # NVML can hang with the card

    def check(self) -> None:
        """Raise if the device must not be used any more. Call it from the training thread."""
        if self._fault:
            raise self._fault
        if self._suspicion:
            suspicion, self._suspicion = self._suspicion, ""
            if not self.memory.answers():
                raise NeedsRestart(suspicion)

    def expect_checkpoints_of(self, size_mb: float) -> None:
        """Warn from now on when the disk has too little room for a few such checkpoints."""
        self._needed_disk_mb = _CHECKPOINTS_OF_WARNING * size_mb + _LEAST_FREE_DISK_MB

    def take_request_to_save(self) -> bool:
        """Return whether a reading since the last call makes it wise to save a checkpoint now."""
        wanted, self._wants_a_save = self._wants_a_save, False
        return wanted

    def condemn(self, why: str, *, weights_intact: bool = False) -> HardwareFault | GaveUp:
        """Take the device out of the run, and return the exception to raise for that."""
        if not self.memory.uuid:
            return GaveUp(f"{why} Have this machine's processor and RAM checked.")
        message = f"{why} {NEEDS_SERVICE}"
        kind = "heat" if weights_intact else "fault"
        self._journal.emit(events.Finding(severity="hardware", kind=kind, message=message, gpu=self.memory.uuid))
        return HardwareFault(message, weights_intact=weights_intact)

    def wait_until_cool(self, meanwhile: Callable[[], None], unless: Callable[[], bool] = lambda: False) -> None:
        """Pause until the GPU has cooled or `unless` holds, and keep calling `meanwhile`."""
        self._tell_cooling(began=True)
        deadline = time.monotonic() + _LONGEST_COOLING_SECONDS
        while self.is_too_hot:
            if unless():
                return
            if time.monotonic() > deadline:
                why = f"{self.memory.name} has not cooled in half an hour. Check its fans."
                raise self.condemn(why, weights_intact=True)
            time.sleep(0.1)
            meanwhile()
        self._tell_cooling(began=False)

    def _tell_cooling(self, *, began: bool) -> None:
        degrees = f" ({self.gpu.temperature_c}°C)" if self.gpu and self.gpu.temperature_c is not None else ""
        message = f"{self.memory.name} {'is too hot' if began else 'has cooled'}{degrees}"
        self._journal.emit(events.Cooling(step=self._journal.state.step, began=began, message=message))

    def _watch(self) -> None:
        with ExitStack() as cleanup:
            if self.memory.uuid and cleanup.enter_context(nvml()) and (card := find_card(self.memory.uuid)):
                self._sensor = cleanup.enter_context(closing(GpuSensor(card)))
                self._sensor.listen()
                with suppress(OSError):
                    self._kernel_log = cleanup.enter_context(closing(KernelLog(from_now=True)))
            while True:
                is_last = self._done.is_set()  # one more look, for the Xid behind the error that ended the run
                try:
                    self._sample()
                except Exception as error:  # no failure of a sensor stops the trainer, or keeps it paused
                    self.is_too_hot = False
                    if self._is_due("broken", _SECONDS_BETWEEN_REPEATS):
                        self._journal.warn(f"The hardware's health cannot be read: {first_line(error)}")
                if is_last:
                    return
                self._done.wait(SECONDS_BETWEEN_SAMPLES)

    def _sample(self) -> None:
        findings: list[events.Finding | None] = []
        if self._sensor:
            gpu = self._sensor.read()
            if self._kernel_log:
                findings += self._kernel_log.new_findings()
            findings += [*self._sensor.new_findings(), *gpu_findings(gpu, self.gpu or gpu)]
            limit = self._settings.max_temperature
            self.is_too_hot = is_too_hot(gpu, None if limit == "auto" else limit, was_too_hot=self.is_too_hot)
            self.gpu = gpu
            self._note_wear(any(each and each.kind == "ecc_corrected" for each in findings))
        health = read_health([self.gpu] if self.gpu else [], self._folders)
        if self._is_due("record", _SECONDS_BETWEEN_RECORDS):
            health.gpus += [gpu for gpu in self._neighbours() if gpu.uuid != self.memory.uuid]
            self._journal.emit(health)
        findings += [disk_finding(health.disk_free_mb, self._needed_disk_mb), ram_finding(health.ram_available_mb)]
        for finding in filter(None, findings):
            self._respond(finding)

    def _note_wear(self, has_new_errors: bool) -> None:
        """Add up the hot spells of a card, since each pause cools it. They fade ten times more slowly."""
        self._hot_seconds = max(0.0, self._hot_seconds + SECONDS_BETWEEN_SAMPLES * (1 if self.is_too_hot else -0.1))
        self._readings_with_errors += has_new_errors
        if self._readings_with_errors >= _READINGS_OF_RISING_ERRORS:
            self.complaint = "its count of corrected memory errors keeps rising"
        else:
            self.complaint = "it keeps getting too hot" if self._hot_seconds >= LASTING_HEAT_SECONDS else ""

    def _neighbours(self) -> list[events.Gpu]:
        return all_gpus() if self._sensor else []

    def _respond(self, finding: events.Finding) -> None:
        ours = self._sensor is not None and finding.pci is not None and finding.pci == (self._sensor.pci or "?")
        if self._is_due((finding.kind, finding.xid, finding.pci, finding.severity), _SECONDS_BETWEEN_REPEATS):
            self._journal.emit(msgspec.structs.replace(finding, gpu=self.memory.uuid if ours else None))
            self._wants_a_save |= finding.kind == "ecc_corrected"
        if ours and finding.severity == "hardware":
            self._fault = HardwareFault(finding.message)
        elif ours and finding.severity == "restart":
            self._suspicion = finding.message
            if finding.pid == os.getpid():
                self._fault = self._fault or NeedsRestart(finding.message)

    def _is_due(self, topic: object, seconds: float) -> bool:
        now = time.monotonic()
        due = now - self._told_at.get(topic, -seconds) >= seconds
        if due:
            self._told_at[topic] = now
        return due
