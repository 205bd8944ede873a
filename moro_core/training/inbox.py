"""The trainer's side of commands and signals. Every command gets exactly one answer."""

from collections import deque
from dataclasses import dataclass
from typing import Any, Literal

from moro_core.run import events
from moro_core.run.commands import Command, Mailbox
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.journal import Journal


@dataclass
class StopFlag:
    """Set from a signal handler or from another thread."""

    reason: str | None = None


class Inbox:
    def __init__(self, journal: Journal, stop: StopFlag) -> None:
        self._journal, self.stop = journal, stop
        self._mailbox: Mailbox | None = None
        self._run: RunDirectory | None = None
        self.waiting: deque[Command] = deque()

    def open(self, run: RunDirectory, *, keeps_waiting: bool) -> "Inbox":
        """For the process that writes the journal. Under a supervisor, a command that is waiting still stands.
        Otherwise it was meant for a dead trainer."""
        self._mailbox, self._run = Mailbox(run), run
        for command in () if keeps_waiting else self._take():
            self.answer(command, "refused", "it was sent before this trainer started")
        return self

    def collect(self) -> None:
        """Raises `StopRequested` if a stop has come. Other commands wait for their turn."""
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
                self.stop.reason = "on request"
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

    def _take(self) -> list[Command]:
        return self._mailbox.take() if self._mailbox else []
