"""The monitor's link to a run: events come in through its journal, and commands go out through its mailbox."""

from dataclasses import dataclass
from typing import Any

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.commands import Command, send
from moro_core.run.directory import RunDirectory
from moro_core.run.loglines import log_line
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_tui.trainer_thread import TrainerThread


@dataclass(frozen=True)
class Entry:
    """A line of the heal log."""

    event: events.Event
    line: str


@dataclass(frozen=True)
class News:
    changed: bool
    entries: list[Entry]
    answers: list[events.Answer]  # to this monitor's commands


class Link:
    def __init__(self, run: RunDirectory | None = None, trainer: TrainerThread | None = None) -> None:
        self.trainer = trainer
        self._reader = run and RunReader(run)
        self._before_start = RunState()
        self.pending: dict[str, Command] = {}

    @property
    def state(self) -> RunState:
        return self._reader.state if self._reader else self._before_start

    def poll(self) -> News:
        if not self._reader and self.trainer and self.trainer.directory:
            self._reader = RunReader(self.trainer.directory)
        before, entries, answers, changed = self.state.state, [], [], False
        for event in self._reader.new_events() if self._reader else ():
            changed = True
            is_routine = isinstance(event, events.Step) and not self.state.just_healed
            if not is_routine and (line := log_line(event, self.state)):
                entries.append(Entry(event, line))
            if isinstance(event, events.Answer) and event.id in self.pending:
                del self.pending[event.id]
                answers.append(event)
        if not self._reader and self.trainer and self.trainer.ended:
            self.state.state = "crashed"
        if self.state.ended:
            self.pending.clear()
        return News(changed or before != self.state.state, entries, answers)

    def send(self, action: str, *arguments: str) -> None:
        if self.state.ended or not self._reader:
            raise BadInput("The run has ended." if self.state.ended else "The run has not started yet.")
        command = Command(action, list(arguments))
        send(self._reader.run, command)
        self.pending[command.id] = command

    @property
    def pausing(self) -> bool:
        """Whether the run will be paused once it has answered every command."""
        asked = [command.action for command in self.pending.values() if command.action in {"pause", "resume"}]
        return asked[-1] == "pause" if asked else self.state.state == "paused"

    def setting(self, key: str) -> Any:
        """The value that the run will have once it has answered every command."""
        asked = [each for command in self.pending.values() for each in command.arguments if each.startswith(f"{key}=")]
        return asked[-1].partition("=")[2] if asked else self.state.settings.get(key)
