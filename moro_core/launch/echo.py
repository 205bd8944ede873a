"""Following the journal, for a node: whichever worker writes it, each node shows the same log."""

from moro_core.run.directory import RunDirectory
from moro_core.run.journal import Listener
from moro_core.run.loglines import log_line
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState


class Echo:
    def __init__(self, run: RunDirectory, listener: Listener | None) -> None:
        self._reader, self._listener = RunReader(run), listener
        self._reader.was_started_over()
        for _ in self._reader.fold():
            pass

    def catch_up(self) -> RunState:
        if self._reader.was_started_over():
            self._reader = RunReader(self._reader.run)
        state = self._reader.state
        for event in (event for chunk in self._reader.new_chunks() for event in chunk):
            state.apply(event)
            if self._listener:
                self._listener(event, log_line(event, state))
        return state
