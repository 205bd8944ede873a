"""Following a run from outside."""

import re
from collections.abc import Iterator

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import last_beat
from moro_core.run.members import Members
from moro_core.run.state import RunState

_CHUNK_BYTES = 1 << 17
_READINGS = (events.Health, events.Workers)
_BEFORE_ANY_OTHER = re.compile(rb'\n\{"type":"(?!step"|health"|workers")')


def recorded_state(run: RunDirectory) -> RunState:
    """Return a run's state by its journal alone, for a process that is about to write to that."""
    return RunReader(run).read_on()


class RunReader:
    """Folds a run's journal into `state`, a little more on each call."""

    def __init__(self, run: RunDirectory, skim_up_to: int = 0) -> None:
        """In the first `skim_up_to` bytes, most routine steps are passed over, which leaves gaps in the curve."""
        self.run, self._skim_up_to = run, skim_up_to
        self.state = RunState()
        self._recorded = self.state.state, self.state.step
        self.offset = 0  # in bytes, of the first event that has not been read
        self._inode = 0

    def new_events(self) -> Iterator[events.Event]:
        """Yield what `fold` does, then note in `state` what no journal can say: that the trainer hangs or is dead."""
        alive = self.run.has_trainer()  # asked first: a trainer writes its last event before it lets go of the lock
        self.state.state, self.state.step = self._recorded
        try:
            yield from self.fold()
        finally:
            self._recorded = self.state.state, self.state.step
        if self.state.state == "queued":
            self.state.state = "queued" if alive or self.run.has_trainer() else "dead"
        elif self.state.started and not self.state.ended:
            self._judge_liveness(alive or self.run.has_trainer(), self.state.writer[1])
            if self.state.started.layout:
                self.state.workers = Members(self.run).workers()

    def fold(self) -> Iterator[events.Event]:
        """Apply new events to `state`, and yield them.

        Consecutive routine steps are applied together, and only the last of them is yielded.
        """
        state = self.state
        for chunk in self.new_chunks():
            for steps, other in _in_runs_of_steps(chunk):
                for position, step in enumerate(steps):
                    if state.state == "training" and not state.story.open and not state.paused_by_command:
                        state.apply_routine(steps[position:])
                        yield steps[-1]
                        break
                    state.apply(step)
                    yield step
                if other:
                    state.apply(other)
                    yield other

    def read_on(self) -> RunState:
        """Take in the rest of the journal, and return the state by the journal alone."""
        self.was_started_over()  # from now on, that can be told
        for _ in self.fold():
            pass
        return self.state

    def catch_up(self) -> RunState:
        for _ in self.new_events():
            pass
        return self.state

    def check_format(self) -> None:
        """Raise now if the journal cannot be read, or was begun by a newer release."""
        next(RunReader(self.run).new_chunks(), None)

    def was_started_over(self) -> bool:
        """Return whether the journal that was being read has made way for a new one."""
        try:
            inode = self.run.events.stat().st_ino
        except OSError:
            return False
        self._inode = self._inode or inode
        return inode != self._inode

    def skip_history(self) -> None:
        """Pass over the events so far, for a caller that wants only what happens from now on."""
        self.offset = self.run.events.stat().st_size

    def _judge_liveness(self, alive: bool, pid: int) -> None:
        if not alive:
            self.state.state = "dead"
        elif not self.run.has_writer() and self.run.has_members():
            self.state.state = "restarting"
        elif self.state.state != "restarting" and (beat := last_beat(self.run)) and beat.pid == pid:
            if beat.is_overdue:
                self.state.state = "hung"
            elif beat.backlog:
                self.state.state, self.state.step = beat.backlog.state, beat.backlog.step

    def new_chunks(self) -> Iterator[list[events.Event]]:
        try:
            with self.run.events.open("rb") as journal:
                journal.seek(self.offset)
                while lines := journal.read(_CHUNK_BYTES):
                    while not (end := lines.rfind(b"\n") + 1) and (rest := journal.readline()):
                        lines += rest
                    if not end:  # the last line is still being written
                        return
                    self.offset += end
                    journal.seek(self.offset)
                    chunk = events.decode_lines(
                        _skimmed(lines, end) if self.offset < self._skim_up_to else memoryview(lines)[:end]
                    )
                    if events.Started in map(type, chunk):
                        self._refuse_newer_format(chunk)
                    yield chunk
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise BadInput(f"Cannot read {self.run.events}: {error.strerror}.") from None

    def _refuse_newer_format(self, chunk: list[events.Event]) -> None:
        for event in chunk:
            if isinstance(event, events.Started) and event.format > events.FORMAT_VERSION:
                raise BadInput(f"{self.run.path} was written by moro {event.version}. Upgrade moro to open it.")


def _skimmed(lines: bytes, end: int) -> bytes:
    """Return the first line, the last, and each that is no step or reading, with the line before it."""
    starts = {0, lines.rfind(b"\n", 0, end - 1) + 1}
    for line_break in _BEFORE_ANY_OTHER.finditer(lines, 0, end):
        starts |= {lines.rfind(b"\n", 0, line_break.start()) + 1, line_break.start() + 1}
    return b"".join([lines[start : lines.index(b"\n", start) + 1] for start in sorted(starts)])


def _in_runs_of_steps(chunk: list[events.Event]) -> Iterator[tuple[list[events.Step], events.Event | None]]:
    """Yield each run of steps with the event after it. Readings would break the runs up, so only the last count."""
    steps, step = list[events.Step](), events.Step
    last = dict(zip(map(type, chunk), chunk, strict=True))
    for event in chunk:
        if type(event) is step:
            steps.append(event)
        elif type(event) not in _READINGS or event is last[type(event)]:
            yield steps, event
            steps = []
    yield steps, None
