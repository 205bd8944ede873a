"""Samples the hardware off the training thread, and leaves the loop notes on what to do about it."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from moro_core.config.settings import HealthSettings
from moro_core.device.errors import classify
from moro_core.device.memory import Memory
from moro_core.device.sensors import GpuSensor, all_gpus, find_card, nvml, read_health
from moro_core.device.xid import KernelLog
from moro_core.healing.health import NEEDS_SERVICE, disk_finding, gpu_findings, is_too_hot, ram_finding
from moro_core.run import events
from moro_core.run.faults import GaveUp, HardwareFault, NeedsRestart
from moro_core.run.journal import Journal
from moro_core.text import first_line

SECONDS_BETWEEN_SAMPLES = 2.0
_SECONDS_BETWEEN_RECORDS = 10.0
_SECONDS_BETWEEN_REPEATS = 600.0
_LONGEST_COOLING_SECONDS = 1800.0
LASTING_HEAT_SECONDS, _READINGS_OF_RISING_ERRORS = 60.0, 3


class HealthWatch:
    def __init__(self, memory: Memory, folders: list[Path], settings: HealthSettings, journal: Journal) -> None:
        self._memory, self._folders, self._settings, self._journal = memory, folders, settings, journal
        self.needed_disk_mb = 0.0
        self.wants_checkpoint = False
        self._fault: NeedsRestart | None = None
        self._suspicion = ""  # an Xid that may have hit this process, or a neighbour on its card
        self.too_hot = False
        self.complaint = ""  # why the card had better be taken out, if others can go on without it
        self._hot_seconds, self._readings_with_errors = 0.0, 0
        self.gpu: events.Gpu | None = None
        self._sensor: GpuSensor | None = None
        self._kernel_log: KernelLog | None = None
        self._told_at: dict[object, float] = {}
        self._done = threading.Event()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Also turns an error from the device into the fault that it stands for."""
        thread = threading.Thread(target=self._watch, name="moro-health", daemon=True)
        thread.start()
        try:
            yield
        except RuntimeError as error:
            kind = classify(error)
            if kind == "hardware":
                raise self.condemn(f"{first_line(error).partition(' Search for')[0].rstrip('.')}.") from error
            if kind == "restart" or (kind == "maybe_oom" and not self._memory.answers()):
                raise NeedsRestart(f"{first_line(error).rstrip('.')}.") from error
            raise
        finally:
            self._done.set()
            thread.join(timeout=5)  # NVML can hang with the card

    def check(self) -> None:
        """From the training thread. Raises if the device must not be used any more."""
        if self._fault:
            raise self._fault
        if self._suspicion:
            suspicion, self._suspicion = self._suspicion, ""
            if not self._memory.answers():
                raise NeedsRestart(suspicion)

    def condemn(self, why: str, *, weights_intact: bool = False) -> HardwareFault | GaveUp:
        if not self._memory.uuid:
            return GaveUp(f"{why} Have this machine's processor and RAM checked.")
        message = f"{why} {NEEDS_SERVICE}"
        kind = "heat" if weights_intact else "fault"
        self._journal.emit(events.Finding(severity="hardware", kind=kind, message=message, gpu=self._memory.uuid))
        return HardwareFault(message, weights_intact=weights_intact)

    def wait_until_cool(self, meanwhile: Callable[[], None], unless: Callable[[], bool] = lambda: False) -> None:
        self._tell_cooling(began=True)
        deadline = time.monotonic() + _LONGEST_COOLING_SECONDS
        while self.too_hot:
            if unless():
                return
            if time.monotonic() > deadline:
                why = f"{self._memory.name} has not cooled in half an hour. Check its fans."
                raise self.condemn(why, weights_intact=True)
            time.sleep(0.1)
            meanwhile()
        self._tell_cooling(began=False)

    def _tell_cooling(self, *, began: bool) -> None:
        degrees = f" ({self.gpu.temperature_c}°C)" if self.gpu and self.gpu.temperature_c is not None else ""
        message = f"{self._memory.name} {'is too hot' if began else 'has cooled'}{degrees}"
        self._journal.emit(events.Cooling(step=self._journal.state.step, began=began, message=message))

    def _watch(self) -> None:
        with ExitStack() as cleanup:
            if self._memory.uuid and cleanup.enter_context(nvml()) and (card := find_card(self._memory.uuid)):
                self._sensor = cleanup.enter_context(closing(GpuSensor(card)))
                self._sensor.listen()
                with suppress(OSError):
                    self._kernel_log = cleanup.enter_context(closing(KernelLog(from_now=True)))
            while True:
                is_last = self._done.is_set()  # one more look, for the Xid behind the error that ended the run
                try:
                    self._sample()
                except Exception as error:  # no failure of a sensor stops the trainer, or keeps it paused
                    self.too_hot = False
                    if self._is_due("broken", _SECONDS_BETWEEN_REPEATS):
                        self._journal.warn(f"The hardware's health cannot be read: {first_line(error)}")
                if is_last:
                    return
                self._done.wait(SECONDS_BETWEEN_SAMPLES)

    def _sample(self) -> None:
        findings: list[events.Finding | None] = []
        if self._sensor:
            gpu = self._sensor.read()
            findings += self._kernel_log.new_findings() if self._kernel_log else []
            findings += [*self._sensor.new_findings(), *gpu_findings(gpu, self.gpu or gpu)]
            limit = self._settings.max_temperature
            self.too_hot = is_too_hot(gpu, None if limit == "auto" else limit, was_too_hot=self.too_hot)
            self.gpu = gpu
            self._note_wear(any(each and each.kind == "ecc_corrected" for each in findings))
        health = read_health([self.gpu] if self.gpu else [], self._folders)
        if self._is_due("record", _SECONDS_BETWEEN_RECORDS):
            health.gpus += [gpu for gpu in self._neighbours() if gpu.uuid != self._memory.uuid]
            self._journal.emit(health)
        findings += [disk_finding(health.disk_free_mb, self.needed_disk_mb), ram_finding(health.ram_available_mb)]
        for finding in filter(None, findings):
            self._respond(finding)

    def _note_wear(self, has_new_errors: bool) -> None:
        """A card cools while it is paused, so its hot spells add up, and fade ten times more slowly."""
        self._hot_seconds = max(0.0, self._hot_seconds + SECONDS_BETWEEN_SAMPLES * (1 if self.too_hot else -0.1))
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
            self._journal.emit(msgspec.structs.replace(finding, gpu=self._memory.uuid if ours else None))
            self.wants_checkpoint |= finding.kind == "ecc_corrected"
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
