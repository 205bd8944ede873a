"""Following a run from outside."""

import os
import time
from collections.abc import Iterator

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import last_beat
from moro_core.run.state import RunState


def recorded_state(run: RunDirectory) -> RunState:
    """By the journal alone, for one who is about to write to it."""
    reader = RunReader(run)
    for _ in reader.fold():
        pass
    return reader.state


class RunReader:
    """Folds a run's journal into `state`, a little more on each call."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.state = RunState()
        self._recorded = self.state.state, self.state.step
        self._offset = 0

    def new_events(self) -> Iterator[events.Event]:
        """Each event is yielded when `state` has just taken it in. Then `state` gets what no journal can say."""
        alive = self.run.has_trainer()  # asked first: a trainer writes its last event before it lets go of the lock
        self.state.state, self.state.step = self._recorded
        for event in self.fold():
            self._recorded = self.state.state, self.state.step
            yield event
        if self.state.started and not self.state.ended:
            self._judge_liveness(alive or self.run.has_trainer(), self.state.started.pid)

    def fold(self) -> Iterator[events.Event]:
        for line in self._new_lines():
            if event := events.decode(line):
                if isinstance(event, events.Started) and event.format > events.FORMAT_VERSION:
                    raise BadInput(f"{self.run.path} was written by moro {event.version}. Upgrade moro to open it.")
                self.state.apply(event)
                yield event

    def catch_up(self) -> RunState:
        for _ in self.new_events():
            pass
        return self.state

    def skip_history(self) -> None:
        """For a caller that wants only what happens from now on."""
        self._offset = self.run.events.stat().st_size

    def _judge_liveness(self, alive: bool, pid: int) -> None:
        if not alive:
            self.state.state = "dead"
        elif self.state.state != "restarting" and (beat := last_beat(self.run)) and beat.pid == pid:
            if time.time() - beat.time > beat.patience:
                self.state.state = "hung"
            elif beat.backlog:
                self.state.state, self.state.step = beat.backlog.state, beat.backlog.step

    def _new_lines(self) -> Iterator[bytes]:
        try:
            with self.run.events.open("rb") as journal:
                journal.seek(self._offset, os.SEEK_SET)
                for line in journal:
                    if not line.endswith(b"\n"):
                        return  # still being written
                    self._offset += len(line)
                    yield line
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise BadInput(f"Cannot read {self.run.events}: {error.strerror}.") from None
