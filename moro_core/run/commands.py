"""Commands on their way to the trainer.

The mailbox is one file of fixed size, written in place, so a command still gets through when the disk is full.
"""

import fcntl
import os
import uuid

import msgspec

from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory

ACTIONS = ("pause", "resume", "checkpoint", "rollback", "set", "drain", "stop")
_MAILBOX_BYTES = 64 * 1024
_BLANK = b" "


class Command(msgspec.Struct):
    action: str
    arguments: list[str] = []
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])


def send(run: RunDirectory, command: Command) -> None:
    if not run.has_trainer():
        raise BadInput(f"No trainer is running in {run.path}. Resume it with `moro train --run-dir {run.path}`.")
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
    """The trainer's end."""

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


def _decode(line: bytes) -> Command:
    try:
        return msgspec.json.decode(line, type=Command)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return Command("unreadable")
