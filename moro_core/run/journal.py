"""The one way in which a trainer reports: each event goes to the record, the ledger, the log and a listener."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.loglines import log_line
from moro_core.run.state import RunState

Listener = Callable[[events.Event, str | None], None]
"""Hears each event, with its log line if it has one."""

_LEDGER_EVENTS = (events.Ready, events.SampleTouched, events.Rollback)


class _AppendOnlyFile:
    """What cannot be written now is kept, and goes out with a later write."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        size = os.fstat(self._descriptor).st_size
        torn = size > 0 and os.pread(self._descriptor, 1, size - 1) != b"\n"
        self._unwritten = bytearray(b"\n" if torn else b"")

    def write(self, content: bytes) -> None:
        self._unwritten += content
        with suppress(OSError):
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]

    def close(self) -> None:
        self.write(b"")
        os.close(self._descriptor)


class Journal:
    def __init__(self, run: RunDirectory, state: RunState, listener: Listener | None = None) -> None:
        self.state = state
        self._listener = listener
        self._events, self._ledger, self._log = map(_AppendOnlyFile, (run.events, run.ledger, run.log))
        self._lock = threading.RLock()  # the checkpoint writer reports from its own thread

    def emit(self, event: events.Event) -> None:
        with self._lock:
            self.state.apply(event)
            record, line = events.encode(event), log_line(event, self.state)
            self._events.write(record)
            if isinstance(event, _LEDGER_EVENTS):
                self._ledger.write(record)
            if line:
                stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.time))
                self._log.write("".join(f"{stamp} {part}\n" for part in line.split("\n")).encode())
            if self._listener:
                with suppress(Exception):  # no failure of a viewer stops the trainer
                    self._listener(event, line)

    def inform(self, message: str) -> None:
        self.emit(events.Notice(level="info", message=message))

    def warn(self, message: str) -> None:
        self.emit(events.Notice(level="warning", message=message))

    def close(self) -> None:
        for file in (self._events, self._ledger, self._log):
            file.close()
