"""Following a run from outside."""

import os
from collections.abc import Iterator

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState


class RunReader:
    """Folds a run's journal into `state`, a little more on each call."""

    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.state = RunState()
        self._offset = 0

    def new_events(self) -> Iterator[events.Event]:
        """Each event is yielded when `state` has just taken it in."""
        # Asked first: a trainer writes its last event before it lets go of the lock.
        alive = self.run.has_trainer()
        for line in self._new_lines():
            if event := events.decode(line):
                if isinstance(event, events.Started) and event.format > events.FORMAT_VERSION:
                    raise BadInput(f"{self.run.path} was written by moro {event.version}. Upgrade moro to open it.")
                self.state.apply(event)
                yield event
        if not alive and self.state.started and not self.state.ended and not self.run.has_trainer():
            self.state.state = "dead"

    def catch_up(self) -> RunState:
        for _ in self.new_events():
            pass
        return self.state

    def skip_history(self) -> None:
        """For a caller that wants only what happens from now on."""
        self._offset = self.run.events.stat().st_size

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
