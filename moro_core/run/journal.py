"""The one way in which a trainer reports: each event goes to the record, the ledger, the log and the listeners."""

import errno
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeGuard

from moro_core.config.resolve import to_toml
from moro_core.config.settings import Settings
from moro_core.errors import ExitCode
from moro_core.run import events
from moro_core.run.append_only import AppendOnlyFile
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import Backlog, Heartbeat, WorkerStatus
from moro_core.run.loglines import log_line
from moro_core.run.notifier import Notifier
from moro_core.run.state import RunState
from moro_core.run.verdict import judge
from moro_core.text import date_and_time

Listener = Callable[[events.Event, str | None], None]
"""Hears each event, with its log line if it has one."""

_LEDGER_EVENTS = (events.Ready, events.SampleTouched, events.Rollback)
_KB = 1024
_SMALLEST_JUMP_SECONDS = 2.0


class _Files:
    def __init__(self, run: RunDirectory) -> None:
        self.events = AppendOnlyFile(run.events, 1024 * _KB)
        self._ledger, self._log = AppendOnlyFile(run.ledger, 64 * _KB), AppendOnlyFile(run.log, 256 * _KB)

    def write(self, event: events.Event, line: str | None) -> None:
        record, stamp = events.encode(event), date_and_time(event.time)
        self.events.write(record)
        self._ledger.write(record if isinstance(event, _LEDGER_EVENTS) else b"")
        self._log.write("".join(f"{stamp} {part}\n" for part in line.split("\n")).encode() if line else b"")

    def copy_to(self, run: RunDirectory) -> None:
        for file, path in zip(self, (run.events, run.ledger, run.log), strict=True):
            file.copy_to(path)

    @property
    def error(self) -> OSError | None:
        """Why the record or the ledger is behind. The log only repeats them."""
        return self.events.error or self._ledger.error

    def __iter__(self) -> Iterator[AppendOnlyFile]:
        return iter((self.events, self._ledger, self._log))


class Journal:
    """Takes a process's events. Until it is `writing`, only its listeners hear them, as on a worker that follows."""

    def __init__(self, settings: Settings, status: WorkerStatus | None = None) -> None:
        """One of several workers has a `status`, which goes out with each heartbeat."""
        self.state, self.heartbeat = RunState(), Heartbeat(settings.cluster.heartbeat_timeout, status)
        self._listeners: list[Listener] = []
        self._settings = settings
        self._files: _Files | None = None
        self._run: RunDirectory | None = None
        self._run_path = Path()  # where it was last seen
        self._lock = threading.RLock()  # the checkpoint writer and the sensors report from their own threads
        self._last_answer: events.Answer | None = None
        self._said = set[str]()
        self._clock_jump, self._clock_lead = 0.0, time.time() - time.monotonic()

    @contextmanager
    def writing(self, run: RunDirectory, state: RunState, listener: Listener | None) -> Iterator["Journal"]:
        """Write the events to a run, whose lock the caller holds. `state` is what its files hold so far."""
        with ExitStack() as opened:
            opened.enter_context(self.heartbeat.written_to(run.heartbeat))
            with self._lock:
                self.state, self._files, self._clock_jump = state, _Files(run), state.clock_jump
                self._run, self._run_path = run, run.path
            opened.callback(self._close_files)
            if listener:
                self._listeners.append(listener)
            if self._settings.notify.urls:
                self._listeners.append(notifier := Notifier(self._settings, state, self.warn))
                opened.callback(self.heartbeat.opaque()(notifier.close))
            yield self

    def subscribe(self, listener: Listener) -> None:
        self._listeners.append(listener)

    def unsubscribe(self, listener: Listener) -> None:
        with self._lock:
            self._listeners.remove(listener)

    def emit(self, event: events.Event) -> None:
        with self._lock:
            self._follow_the_directory()
            if (status := self.heartbeat.status) and _is_a_workers_own(event) and event.rank is None:
                event.rank = status.worker.rank
            self._note_the_clock(event)
            self.state.apply(event)
            line, was_behind = log_line(event, self.state), self.is_behind
            if self._files:
                self._files.write(event, line)
            for listener in self._listeners:
                with suppress(Exception):  # no failure of a viewer stops the trainer
                    listener(event, line)
            if isinstance(event, events.Answer):
                self._last_answer = event
            self._note_backlog()
            if (error := self._error) and not was_behind:
                self.warn(f"The journal cannot be written ({error.strerror}). Its events are kept until it can")

    def inform(self, message: str) -> None:
        self.emit(events.Notice(level="info", message=message))

    def warn(self, message: str) -> None:
        self.emit(events.Notice(level="warning", message=message))

    def inform_once(self, message: str) -> None:
        self._tell_once(events.Notice(level="info", message=message))

    def warn_once(self, message: str) -> None:
        self._tell_once(events.Notice(level="warning", message=message))

    def finish(self, status: events.Status, code: ExitCode, message: str = "", *, restartable: bool = False) -> int:
        loss = self.state.data_loss
        is_judged = status == "done" or (status == "gave_up" and self.state.damage is not None)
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
                verdict=judge(self.state).name if is_judged else None,
            )
        )
        return code

    @property
    def is_writing(self) -> bool:
        return self._files is not None

    @property
    def is_behind(self) -> bool:
        return self._error is not None

    @property
    def lacks_space(self) -> bool:
        return self._error is not None and self._error.errno in {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

    def pulse(self) -> None:
        """Give a sign of life, and try again to write what could not be written."""
        with self._lock:
            self._follow_the_directory()
        if self.is_behind:
            with self._lock:
                for file in self._files or ():
                    file.write(b"")
                self._note_backlog()
        self.heartbeat.beat(at_once=self.is_behind)

    def sync(self) -> None:
        """Flush the journal to the disk, for a successor on another machine in case this one loses its power."""
        if self._files:
            self._files.events.sync()

    @property
    def _error(self) -> OSError | None:
        return self._files.error if self._files else None

    def _tell_once(self, notice: events.Notice) -> None:
        if notice.message not in self._said:
            self._said.add(notice.message)
            self.emit(notice)

    def _follow_the_directory(self) -> None:
        """Say so if the run has moved. If it was deleted, go on in the new folder that takes its place."""
        run, before = self._run, self._run_path
        if not run or not self._files or run.path == before:
            return
        self._run_path = run.path
        if not run.was_deleted:
            self.inform(f"The run directory has moved to {run.path}")
            return
        with suppress(OSError):
            run.control.mkdir(parents=True, exist_ok=True)
            self._files.copy_to(run)
            files = _Files(run)
            self._close_files()
            self._files = files
            run.config.write_bytes(to_toml(self._settings, self.state.settings.__contains__))
        self.warn(f"The run directory {before} has been deleted")
        if not self._settings.training.checkpoint_dir:
            for step in list(self.state.checkpoints):
                self.emit(events.Checkpoint(step=step, status="removed"))

    def _note_the_clock(self, event: events.Event) -> None:
        """Measure a jump of the wall clock against the monotonic one, so that no duration includes it."""
        lead = time.time() - time.monotonic()
        if abs(lead - self._clock_lead) > _SMALLEST_JUMP_SECONDS:
            self._clock_jump, self._clock_lead = round(self._clock_jump + lead - self._clock_lead, 3), lead
            event.time = time.time()  # it may be from before the jump
        event.clock_jump = self._clock_jump

    def _close_files(self) -> None:
        with self._lock:
            for file in self._files or ():
                file.close()
            self._files = None

    def _note_backlog(self) -> None:
        self.heartbeat.carry(Backlog(self.state.state, self.state.step, self._last_answer) if self.is_behind else None)


def _is_a_workers_own(event: events.Event) -> TypeGuard[events.OfAWorker]:
    """Return whether an event concerns one worker, and not the whole run."""
    if isinstance(event, events.Heal):
        return event.level < 5
    return isinstance(event, events.Oom | events.Corruption | events.Finding | events.Cooling)


def open_journal(
    run: RunDirectory, state: RunState, settings: Settings, listener: Listener | None
) -> AbstractContextManager[Journal]:
    return Journal(settings).writing(run, state, listener)
