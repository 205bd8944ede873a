"""A trainer's signs of life. They come from its progress, never from a timer, so a frozen trainer falls silent.

The file has a fixed size and is written in place, so it still works when the disk is full.
"""

import faulthandler
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec

from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.state import Activity

OPAQUE_TIMEOUT_SECONDS = 900.0
STACKS_SIGNAL = signal.SIGUSR2  # asks a silent trainer for them
_FILE_BYTES = 4096
_SECONDS_BETWEEN_WRITES = 0.1


class Backlog(msgspec.Struct):
    """What viewers must know while the journal cannot be written."""

    state: Activity
    step: int
    answer: events.Answer | None


class WorkerStatus(msgspec.Struct):
    """What one of several workers tells the others, its supervisor and viewers."""

    worker: events.Worker
    waits: bool = False  # for other workers
    has_state: bool = False  # its weights are the run's
    last_words: str = ""  # why it is about to end
    is_drained: bool = False
    ending: events.Ending | None = None


class Beat(msgspec.Struct):
    pid: int
    time: float
    timeout: float = msgspec.field(name="patience")  # more seconds of silence than this are a hang
    piece: events.MicroBatchShape | None = None
    backlog: Backlog | None = None
    status: WorkerStatus | None = msgspec.field(default=None, name="card")
    has_trained: bool = False  # it has been through the micro-batches of a step

    @property
    def is_overdue(self) -> bool:
        return time.time() - self.time > self.timeout

    def encode(self) -> bytes:
        if len(content := msgspec.json.encode(self)) > _FILE_BYTES:
            content = msgspec.json.encode(msgspec.structs.replace(self, backlog=None))
        return content.ljust(_FILE_BYTES)


def last_beat(run: RunDirectory) -> Beat | None:
    """Return the last heartbeat of the process that writes the journal."""
    return read_beat(run.heartbeat)


def read_beat(path: Path) -> Beat | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Beat)
    except (OSError, ValueError, msgspec.DecodeError):  # none yet, or caught in the middle of a write
        return None


@contextmanager
def stacks_on_request(run: RunDirectory, *, and_on_a_crash: bool) -> Iterator[None]:
    """Write this process's stacks to the run when its supervisor asks for them, which it does before a kill."""
    with ExitStack() as undo:
        with suppress(OSError):
            stacks = undo.enter_context(run.stacks.open("a"))
            faulthandler.register(STACKS_SIGNAL, stacks)
            undo.callback(faulthandler.unregister, STACKS_SIGNAL)
            if and_on_a_crash:
                faulthandler.enable(stacks)
                undo.callback(faulthandler.disable)
        yield


class Heartbeat:
    """Writes this process's signs of life."""

    def __init__(self, timeout: float, status: WorkerStatus | None = None) -> None:
        self._descriptors: list[int] = []
        self._timeout = timeout
        self._last = self._written = time.monotonic()
        self._longest_gap = 0.0
        self._silences_allowed: list[float] = []  # in seconds, by each `opaque` that is open
        self._has_trained = False
        self._micro_batch: events.MicroBatchShape | None = None
        self._backlog: Backlog | None = None
        self.status = status

    @contextmanager
    def written_to(self, path: Path) -> Iterator[None]:
        self._descriptors.append(descriptor := os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
        try:
            yield
        finally:
            self._descriptors.remove(descriptor)
            os.close(descriptor)

    def beat(self, *, at_once: bool = False) -> None:
        now = time.monotonic()
        if not self._silences_allowed:
            self._longest_gap = max(self._longest_gap, now - self._last)
        self._last = now
        if at_once or now - self._written >= _SECONDS_BETWEEN_WRITES:
            self._written = now
            self._write()

    def carry(self, backlog: Backlog | None) -> None:
        """Have each beat tell viewers what the journal cannot, or stop that."""
        self._backlog = backlog

    def running(self, micro_batch: events.MicroBatchShape | None) -> None:
        """Record the micro-batch that runs now. After a kill for lack of RAM, it shows what was too large."""
        if self._micro_batch and self._micro_batch.learning and not micro_batch:
            self._has_trained = True
        self._micro_batch = micro_batch
        self.beat(at_once=True)

    @contextmanager
    def opaque(self, more_seconds: float = 0.0) -> Iterator[None]:
        """Allow a long silence, for a library call or a large write that cannot report its progress."""
        self._silences_allowed.append(OPAQUE_TIMEOUT_SECONDS + more_seconds)
        self.beat(at_once=True)
        try:
            yield
        finally:
            self._last = time.monotonic()
            self._silences_allowed.pop()
            self.beat(at_once=True)

    def _write(self) -> None:
        # A machine that has been slow between two beats is given longer.
        timeout = max(self._timeout, min(3 * self._longest_gap, 10 * self._timeout), *self._silences_allowed)
        beat = Beat(os.getpid(), time.time(), timeout, self._micro_batch, self._backlog, self.status, self._has_trained)
        content = beat.encode()
        for descriptor in self._descriptors:
            with suppress(OSError):
                os.pwrite(descriptor, content, 0)
