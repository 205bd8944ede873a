"""Becoming the one worker that writes the run. The run's lock decides, so there are never two."""

from moro_core.cluster.casualties import Casualties
from moro_core.cluster.faults import RunIsOver
from moro_core.cluster.messages import Standing
from moro_core.cluster.presence import Presence
from moro_core.run import events
from moro_core.run.commands import Command
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.training.resume import Start
from moro_core.training.session import Session


class Succession:
    def __init__(self, session: Session, presence: Presence) -> None:
        self._session, self._presence, self._launch = session, presence, session.job.launch
        self._reader = RunReader(session.job.run)

    def past(self) -> RunState:
        """What the journal holds now. Raises if another worker has ended the run."""
        if self._reader.was_started_over():
            self._reader = RunReader(self._reader.run)
        for _ in self._reader.fold():
            pass
        if (state := self._reader.state).is_of(self._launch) and state.finished:
            raise RunIsOver("The run has ended.", state.finished.exit_code)
        return state

    def take_the_lock(self, *, has_state: bool) -> bool:
        """One who would have to start from a checkpoint leaves it to any worker that need not."""
        if not has_state and any(each.card.has_state for each in self._presence.others()):
            return False
        if lock := self._session.job.run.lock_if_free():
            self._session.held.enter_context(lock)
        return lock is not None

    def take_over(self, standing: Standing | None, record: list[events.AnyEvent]) -> bool:
        """Whether the run can go on from this worker's state. `record` is that of the step which it applied last."""
        past = self.past()
        known = [Standing(past.rewinds, past.step), *[Standing(past.rewinds, past.step + 1)] * bool(record)]
        if not past.is_of(self._launch) or standing not in known:
            return False
        self._session.take_over(past)
        if standing != known[0]:
            recorded = past.data_loss.entries[-len(record) :]
            for event in (event for event in record if event not in recorded):
                self._session.journal.emit(event)
        self._lead(stopping=past.stopping, drill=None)
        return True

    def begin(self) -> Start:
        """From a checkpoint. What was asked of the last writer still holds."""
        past = self.past()
        goes_on = past.is_of(self._launch)
        paused, stopping, drill = past.paused_by_command, past.stopping, past.last_drill
        start = self._session.begin(past)
        if goes_on and paused:
            self._session.inbox.waiting.append(Command("pause"))
        self._lead(stopping=goes_on and stopping, drill=drill)
        return start

    def _lead(self, *, stopping: bool, drill: str | None) -> None:
        self._presence.worker.leads = True
        Casualties(self._presence, self._session.journal).report_the_dead(drill=drill)
        if stopping:
            self._session.journal.state.stopping, self._session.inbox.stop.reason = True, "on request"
