"""The monitor's link to a run: events come in through its journal, and commands go out through its mailbox."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Thread
from typing import Any, NamedTuple

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.commands import Command, send
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import OPAQUE_TIMEOUT_SECONDS, last_beat
from moro_core.run.loglines import log_line
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.run.story import Incident
from moro_tui.digest import LastLook
from moro_tui.trainer_thread import TrainerThread

_SECONDS_TO_ANSWER_WHILE_PAUSED = 1.5
_BYTES_WORTH_SKIMMING, _LAST_BYTES_READ_WHOLE = 2**25, 2**20


class Entry(NamedTuple):
    """A line of the heal log."""

    event: events.Event
    line: str
    incident: Incident | None

    @property
    def is_of_a_fault(self) -> bool:
        """Whether it belongs to a fault, or names the rows of a step that spiked and was trained all the same."""
        return self.incident is not None or (isinstance(self.event, events.Notice) and bool(self.event.hard_step))


@dataclass
class News:
    changed: bool = False
    urgent: bool = False  # more than routine steps and readings
    starts_over: bool = False
    entries: list[Entry] = field(default_factory=list)
    answers: list[events.Answer] = field(default_factory=list)  # to this monitor's commands
    lost: list[str] = field(default_factory=list)  # a message for each command that died with a trainer


class Link:
    def __init__(
        self,
        run: RunDirectory | None = None,
        trainer: TrainerThread | None = None,
        *,
        read_only: bool = False,
        owns_run: bool = False,
        may_skim: bool = True,
    ) -> None:
        self.run, self.trainer, self.read_only = run, trainer, read_only
        self.owns_run = owns_run or trainer is not None  # this command started it, so quitting has to ask
        self.stopping = self.wants_resume = False
        self.pending: dict[str, Command] = {}
        self._in_doubt: set[str] = set()  # those of them that were pending at a restart
        self._busy_at = 0.0  # when a trainer that may yet answer those was last seen at work
        self.last_look: LastLook | None = None  # the user's, before this one
        self._skimmed_bytes = _bytes_to_skim(run) if run and may_skim else 0
        self._reading_it_all: Future[tuple[Link, News]] | None = None
        self._reader = RunReader(run, self._skimmed_bytes) if run else None
        if self._reader:
            self._reader.check_format()
        self.state = self._reader.state if self._reader else RunState()

    @property
    def mode(self) -> str:
        return "reading..." if self.has_gaps else "read-only" if self.read_only else ""

    @property
    def has_gaps(self) -> bool:
        """Whether the curve still lacks steps. A long journal is skimmed for the first frame, and then read whole."""
        return self._skimmed_bytes > 0

    def poll(self) -> News:
        news, before = News(), (self.state.state, self.state.step)
        if self.trainer and not self.run:
            self.run = self.trainer.directory
        if self.run and (not self._reader or self._reader.was_started_over()):
            self._reader, news.starts_over = RunReader(self.run), True
            self.state = self._reader.state
        if self.has_gaps and self.state.started and self.run:
            self._fill_the_gaps(self.run, news)
        if self._reader:
            self._take(self._reader.new_events(), news)
        elif self.trainer and self.trainer.ended:
            self.state.state = "crashed"
        if self.pending and self.run and (beat := last_beat(self.run)) and beat.backlog and beat.backlog.answer:
            self._note_answer(beat.backlog.answer, news)
        if self.state.ended or self.state.state == "restarting":
            self._in_doubt = set(self.pending)
        if self._in_doubt and (self.state.ended or self._is_idle_in_a_pause(news)):
            self._give_up_those_in_doubt(news)
        news.urgent |= before[0] != self.state.state or news.starts_over or bool(news.answers or news.lost)
        news.changed |= news.urgent or before[1] != self.state.step
        return news

    def _fill_the_gaps(self, run: RunDirectory, news: News) -> None:
        if self._reading_it_all is None:
            self._reading_it_all = Future()
            Thread(target=_read_it_all, args=(run, self._reading_it_all), daemon=True).start()
        elif self._reading_it_all.done():
            whole, history = self._reading_it_all.result()
            self._reader, self.state, self._skimmed_bytes = whole._reader, whole.state, 0
            news.starts_over, news.entries = True, history.entries
            for entry in history.entries if self.pending else ():
                if isinstance(entry.event, events.Answer):
                    self._note_answer(entry.event, news)

    def _take(self, taken_in: Iterable[events.Event], news: News) -> None:
        state, incident = self.state, self.state.story.open
        for event in taken_in:
            news.changed = True
            is_routine = isinstance(event, events.Step) and not state.just_healed
            if not is_routine and (line := log_line(event, state)):
                news.entries.append(Entry(event, line, state.story.open or incident))
            incident = state.story.open
            if isinstance(event, events.Answer):
                self._note_answer(event, news)
            elif isinstance(event, events.Step):  # a new trainer answers what has reached it before its first
                self._give_up_those_in_doubt(news)
            elif isinstance(event, events.Restart):  # it may be over before the next poll
                self._in_doubt = set(self.pending)
        news.urgent |= bool(news.entries) or (state.state == "starting" and news.changed)

    def _note_answer(self, answer: events.Answer, news: News) -> None:
        if self.pending.pop(answer.id, None) is not None:
            news.answers.append(answer)

    def _is_idle_in_a_pause(self, news: News) -> bool:
        """Return whether a paused trainer has had the time to answer all that has reached it. No step will tell."""
        beat = last_beat(self.run) if self.run else None
        if self.state.state != "paused" or news.entries or not beat or beat.timeout >= OPAQUE_TIMEOUT_SECONDS:
            self._busy_at = time.monotonic()
        return time.monotonic() - self._busy_at > _SECONDS_TO_ANSWER_WHILE_PAUSED

    def _give_up_those_in_doubt(self, news: News) -> None:
        in_doubt, self._in_doubt = self._in_doubt, set()
        for command in [self.pending.pop(each) for each in list(self.pending) if each in in_doubt]:
            message = f"The trainer died before it answered {command.action}. Send it again."
            news.lost.append(message)
            news.entries.append(Entry(events.Notice(level="warning", message=message), f"[WARN] {message}", None))

    def check_steerable(self) -> RunDirectory:
        if self.read_only:
            raise BadInput("This view is read-only.")
        if self.state.ended or not self.run or not (self.state.started or self.state.queued):
            raise BadInput("The run has ended." if self.state.ended else "The run has not started yet.")
        return self.run

    def send(self, action: str, *arguments: str, back_to: int | None = None) -> None:
        send(self.check_steerable(), command := Command(action, list(arguments), back_to=back_to))
        self.pending[command.id] = command

    @property
    def can_resume(self) -> bool:
        return self.state.is_down and self.run is not None and not self.read_only and not self.state.script

    @property
    def pausing(self) -> bool:
        """Whether the run will be paused once it has answered every command."""
        asked = [command.action for command in self.pending.values() if command.action in {"pause", "resume"}]
        return asked[-1] == "pause" if asked else self.state.paused_by_command

    def setting(self, key: str) -> Any:
        """Return the value that the run will have once it has answered every command."""
        asked = [each for command in self.pending.values() for each in command.arguments if each.startswith(f"{key}=")]
        return asked[-1].partition("=")[2] if asked else self.state.settings.get(key)


def _bytes_to_skim(run: RunDirectory) -> int:
    size = run.events.stat().st_size if run.events.is_file() else 0
    return size - _LAST_BYTES_READ_WHOLE if size >= _BYTES_WORTH_SKIMMING else 0


def _read_it_all(run: RunDirectory, result: Future[tuple[Link, News]]) -> None:
    try:
        link = Link(run, may_skim=False)
        result.set_result((link, link.poll()))
    except Exception as problem:  # it is raised again on the screen's thread
        result.set_exception(problem)
