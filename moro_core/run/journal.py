"""The one way in which a trainer reports: each event goes to the record, the ledger, the log and the listeners."""

import errno
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from moro_core.config.settings import Settings
from moro_core.errors import ExitCode
from moro_core.run import events
from moro_core.run.append_only import AppendOnlyFile
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import Backlog, Heartbeat
from moro_core.run.loglines import log_line
from moro_core.run.notifier import Notifier
from moro_core.run.state import RunState
from moro_core.text import date_and_time

Listener = Callable[[events.Event, str | None], None]
"""Hears each event, with its log line if it has one."""

_LEDGER_EVENTS = (events.Ready, events.SampleTouched, events.Rollback)
_KB = 1024


class Journal:
    def __init__(self, run: RunDirectory, state: RunState, heartbeat: Heartbeat, listeners: list[Listener]) -> None:
        self.state, self.heartbeat, self.listeners = state, heartbeat, listeners
        self._events = AppendOnlyFile(run.events, 1024 * _KB)
        self._ledger, self._log = AppendOnlyFile(run.ledger, 64 * _KB), AppendOnlyFile(run.log, 256 * _KB)
        self._lock = threading.RLock()  # the checkpoint writer and the sensors report from their own threads
        self._last_answer: events.Answer | None = None

    def emit(self, event: events.Event) -> None:
        with self._lock:
            self.state.apply(event)
            record, line, was_behind = events.encode(event), log_line(event, self.state), self.is_behind
            stamp = date_and_time(event.time)
            self._events.write(record)
            self._ledger.write(record if isinstance(event, _LEDGER_EVENTS) else b"")
            self._log.write("".join(f"{stamp} {part}\n" for part in line.split("\n")).encode() if line else b"")
            for listener in self.listeners:
                with suppress(Exception):  # no failure of a viewer stops the trainer
                    listener(event, line)
            if isinstance(event, events.Answer):
                self._last_answer = event
            self._note_backlog()
            if (error := self._events.error) and not was_behind:
                self.warn(f"The journal cannot be written ({error.strerror}). Its events are kept until it can")

    def inform(self, message: str) -> None:
        self.emit(events.Notice(level="info", message=message))

    def warn(self, message: str) -> None:
        self.emit(events.Notice(level="warning", message=message))

    def finish(self, status: events.Status, code: ExitCode, message: str = "", *, restartable: bool = False) -> int:
        loss = self.state.data_loss
        self.emit(
            events.Finished(
                status=status,
                step=self.state.step,
                exit_code=int(code),
                samples_clamped=loss.samples_clamped,
                samples_skipped=loss.samples_skipped,
                tokens_dropped=loss.tokens_dropped,
                message=message,
                restartable=restartable,
            )
        )
        return code

    @property
    def is_behind(self) -> bool:
        return self._events.error is not None

    @property
    def lacks_space(self) -> bool:
        return self._events.error is not None and self._events.error.errno in {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

    def pulse(self) -> None:
        """A sign of life, and another try at what could not be written."""
        if self.is_behind:
            with self._lock:
                for file in (self._events, self._ledger, self._log):
                    file.write(b"")
                self._note_backlog()
        self.heartbeat.beat(at_once=self.is_behind)

    def close(self) -> None:
        with self._lock:
            for file in (self._events, self._ledger, self._log):
                file.close()

    def _note_backlog(self) -> None:
        self.heartbeat.backlog = (
            Backlog(self.state.state, self.state.step, self._last_answer) if self.is_behind else None
        )


@contextmanager
def open_journal(
    run: RunDirectory, state: RunState, settings: Settings, listener: Listener | None
) -> Iterator[Journal]:
    with (
        closing(Heartbeat(run, settings.cluster.heartbeat_timeout)) as heartbeat,
        closing(Journal(run, state, heartbeat, [listener] if listener else [])) as journal,
    ):
        if not settings.notify.urls:
            yield journal
            return
        journal.listeners.append(notifier := Notifier(settings, state, journal.warn))
        try:
            yield journal
        finally:
            with heartbeat.opaque():
                notifier.close()
