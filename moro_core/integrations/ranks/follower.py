"""A rank of a script other than the first. It decides nothing but how to make its own batches fit in its memory."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import msgspec

from moro_core.config.changes import apply_changes
from moro_core.engine.attempt import Poll
from moro_core.engine.hardware import HealthMonitor
from moro_core.engine.trainer import Trainer
from moro_core.integrations.first_batches import FirstBatches
from moro_core.integrations.ranks.channel import Call, Decided, End, Report, RunShare, SendReport
from moro_core.integrations.ranks.shares import Shares
from moro_core.integrations.ranks.task import samples_of
from moro_core.integrations.run import Fault
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.faults import Halt, OutOfMemory, StopRequested
from moro_core.run.journal import Journal

_EVENTS_KEPT = 1000


class PendingEvents:
    """A follower's events, kept until the leader, which writes the journal, can be told."""

    def __init__(self, journal: Journal, rank: int) -> None:
        self._rank, self._events = rank, deque[events.Event](maxlen=_EVENTS_KEPT)
        journal.subscribe(self._keep)

    def take(self) -> list[events.Event]:
        return [self._events.popleft() for _ in range(len(self._events))]  # the sensors' thread may add more

    def _keep(self, event: events.Event, _line: str | None) -> None:
        if isinstance(event, events.OfAWorker):
            self._events.append(msgspec.structs.replace(event, rank=self._rank))
        elif isinstance(event, events.SampleTouched):
            self._events.append(event)


class RankFollower:
    """Carries out the leader's orders whenever the script's loop needs a decision."""

    def __init__(
        self, shares: Shares, first_batches: FirstBatches, health: HealthMonitor, stop: StopFlag, poll: Poll
    ) -> None:
        self._shares, self._first_batches, self._health = shares, first_batches, health
        self._stop, self._poll = stop, poll
        self._channel, self._task, self._state = shares.channel, shares.task, shares.state
        self._journal = shares.retry.journal
        self._error: Exception | None = None  # of its own, which the leader has been told of

    def decide(self, decision: Callable[[Trainer], Any], fault: Fault | None = None) -> Any:
        """Return what the leader, which is at the same place in the loop, has made of the same decision."""
        if isinstance(fault, OutOfMemory):
            self._shares.retry.guard.memory.flush()
            fault = replace(fault, rank=self._channel.rank)
        self._report(decision.__qualname__, fault)
        return self.obey()

    def obey(self) -> Any:
        """Carry out orders until the leader has decided, and return its result."""
        while True:
            match order := self._channel.hear():
                case SendReport():
                    self._report("", None)
                case Call():
                    getattr(self._state, order.method)(*order.arguments)
                case RunShare():
                    self._run_a_share(order)
                case Decided():
                    self._state.load_scaler_state(order.scaler)
                    for event in order.progress:
                        self._journal.emit(event)
                    return order.result
                case End():
                    self._leave(order)

    def _report(self, place: str, fault: Fault | None) -> None:
        report = Report(place, fault, self._task.lengths, self._shares.take_events(), self._stop.signal)
        self._channel.send_to_the_leader(report)

    def _run_a_share(self, order: RunShare) -> None:
        apply_changes(self._shares.retry.settings, order.steered)
        self._state.load_scaler_state(order.scaler)
        if self._health.is_too_hot:
            self._health.wait_until_cool(self._journal.pulse, unless=lambda: bool(self._stop.reason))
        work = replace(order.work, samples=samples_of(self._channel.rank, order.work.samples))
        if self._task.communicates and not work.training and order.work.samples:
            # The leader's loss needs a partner. It is always the same batch, so that the checks can be compared.
            work = replace(work, samples=self._first_batches.batches()[0])
        with ExitStack() as held:
            if not work.training:
                held.enter_context(self._first_batches.isolated())
                held.enter_context(self._state.gradients_set_aside())
            _, self._error = self._shares.run(work, partial(self._shares.retry.run, poll=self._within_a_share))

    def _within_a_share(self) -> None:
        self._poll()
        self._shares.interrupt_before_a_wait()

    def _leave(self, order: End) -> NoReturn:
        if self._error and not isinstance(self._error, Halt | StopRequested):
            raise self._error  # the script's own, with its traceback
        raise KeyboardInterrupt if order.is_ctrl_c else SystemExit(order.exit_code)
