"""Commands and signals on their way to the trainer. Every command gets exactly one answer.

The mailbox is one file of fixed size, written in place, so a command still gets through when the disk is full.
"""

import fcntl
import os
import signal
import threading
import uuid
from collections import deque
from contextlib import ExitStack
from typing import Any, Literal

import msgspec

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.journal import Journal

ACTIONS = ("pause", "resume", "checkpoint", "rollback", "set", "exclude", "drain", "stop")
_MAILBOX_BYTES = 64 * 1024
_BLANK = b" "


class Command(msgspec.Struct):
    action: str
    arguments: list[str] = []
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])
    back_to: int | None = None  # the checkpoint that an `exclude` also rolls back to


def send(run: RunDirectory, command: Command) -> None:
    if not run.has_trainer():
        raise BadInput(f"No trainer is running in {run.path}. The command that started the run resumes it.")
    try:
        line = msgspec.json.encode(command) + b"\n"
        with run.mailbox.open("r+b", buffering=0) as mailbox:
            fcntl.flock(mailbox, fcntl.LOCK_EX)
            content = (mailbox.readall().strip() + b"\n" + line).lstrip()  # a sender may have died in mid-line
            if len(content) > _MAILBOX_BYTES:
                raise BadInput("Too many commands are waiting for the trainer. Try again when it has answered them.")
            os.pwrite(mailbox.fileno(), content.ljust(_MAILBOX_BYTES, _BLANK), 0)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"Cannot send a command to {run.path}: {error}") from None


class Mailbox:
    """The trainer's end of the file that commands arrive in."""

    def __init__(self, run: RunDirectory) -> None:
        self._descriptor = os.open(run.mailbox, os.O_RDWR | os.O_CREAT, 0o666)
        size = os.fstat(self._descriptor).st_size
        os.pwrite(self._descriptor, _BLANK * (_MAILBOX_BYTES - size), size)

    def has_mail(self) -> bool:
        return os.pread(self._descriptor, 1, 0) != _BLANK

    def take(self) -> list[Command]:
        """Empty the mailbox. Never waits: if a sender is in the middle of writing, its command comes next time."""
        try:
            if not self.has_mail():
                return []
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                content = os.pread(self._descriptor, _MAILBOX_BYTES, 0).rstrip(_BLANK)
                os.pwrite(self._descriptor, _BLANK * len(content), 0)
            finally:
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        except OSError:
            return []
        return [_decode(line) for line in content.splitlines() if line.strip()]

    def close(self) -> None:
        os.close(self._descriptor)


class StopFlag:
    """A request to stop, which a signal handler or another thread may make at any time. The last one counts."""

    def __init__(self) -> None:
        self.reason: str | None = None  # in words, as in "Stopped on request"
        self.signal: int | None = None
        self.hands_over = False  # the run is to go on under a supervisor

    def request(self, reason: str = "on request", *, signal: int | None = None, hands_over: bool = False) -> None:
        self.signal, self.hands_over, self.reason = signal, hands_over, reason

    def take_signals(self, *, in_a_script: bool = False) -> ExitStack:
        """Have signals request the stop, and a dropped connection end nothing. A second Ctrl-C acts at once.

        A script keeps the handlers that it has set itself. Closing the stack that is returned restores the others.
        """

        def request_stop(number: int, _frame: object) -> None:
            self.request(f"by {signal.Signals(number).name}", signal=number)
            if number == signal.SIGINT:
                signal.signal(number, signal.default_int_handler if in_a_script else signal.SIG_DFL)

        handlers: dict[int, Any] = dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGUSR1), request_stop)
        restore = ExitStack()
        if threading.current_thread() is threading.main_thread():
            for number, handler in (handlers | {signal.SIGHUP: signal.SIG_IGN}).items():
                if not in_a_script or signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    restore.callback(signal.signal, number, signal.signal(number, handler))
        return restore


class Inbox:
    """Takes commands out of the mailbox, holds them until their turn, and records their answers."""

    def __init__(self, journal: Journal, stop: StopFlag) -> None:
        self._journal, self.stop = journal, stop
        self._mailbox: Mailbox | None = None
        self._run: RunDirectory | None = None
        self.waiting: deque[Command] = deque()

    def open(self, run: RunDirectory, *, keeps_waiting: bool) -> "Inbox":
        """Start taking commands. Unless `keeps_waiting`, those already there were meant for a dead trainer."""
        self._mailbox, self._run = Mailbox(run), run
        if not keeps_waiting:
            self.refuse_all("it was sent before this trainer started")
        return self

    def collect(self) -> None:
        """Give a sign of life, and raise `StopRequested` if a stop has come. Other commands wait for their turn."""
        self._journal.pulse()
        if self._run and self._run.was_deleted:
            raise Halt(
                f"The run directory was deleted. What could be saved is in {self._run.path}, which is a run that "
                "can be resumed.",
                weights_intact=True,
            )
        for command in self._take():
            if command.action == "stop":
                self.answer(command, "applied", "Stopping")
                self.stop.request()
            else:
                self.waiting.append(command)
        if self.stop.reason:
            raise StopRequested(self.stop.reason)

    def answer(self, command: Command, status: Literal["applied", "refused"], message: str, **details: Any) -> None:
        step = self._journal.state.step
        self._journal.emit(
            events.Answer(id=command.id, action=command.action, step=step, status=status, message=message, **details)
        )

    def refuse_all(self, why: str) -> None:
        for command in (*self.waiting, *self._take()):
            self.answer(command, "refused", why)
        self.waiting.clear()

    def close(self) -> None:
        self.refuse_all("the trainer ended first")
        if self._mailbox:
            self._mailbox.close()
        self._mailbox = None

    def _take(self) -> list[Command]:
        return self._mailbox.take() if self._mailbox else []


def _decode(line: bytes) -> Command:
    try:
        return msgspec.json.decode(line, type=Command)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Command("unreadable")
