"""Rank 0 of a script: the `Collective` of all ranks, and the one that decides for them."""

import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec

from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.collective import Compute, StepResult, Totals, Work
from moro_core.engine.trainer import Trainer
from moro_core.errors import BadInput
from moro_core.integrations.ranks.channel import Channel, Decided, RankLost, Report, RunShare, SendReport
from moro_core.integrations.ranks.shares import Share, Shares, combined
from moro_core.integrations.ranks.task import rank_of, samples_of
from moro_core.integrations.run import Fault, decide_unless
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.faults import Halt
from moro_core.run.journal import Journal

T = TypeVar("T")
_SECONDS_BETWEEN_REPORTS = 1.0
_PROGRESS = (events.Step, events.Rollback)


@dataclass(kw_only=True)
class RankLeader:
    """The `Collective` of a script's ranks, each of which has its samples from its own loader."""

    channel: Channel
    shares: Shares
    checkpointer: Checkpointer
    stop: StopFlag
    journal: Journal

    def __post_init__(self) -> None:
        self._task, self._state = self.shares.task, self.shares.state
        assert self.journal.state.ready
        self._progress: list[events.Event] = [self.journal.state.ready]  # that the followers have yet to hear of
        self._heard_at = time.monotonic()
        self.journal.subscribe(self._keep_for_the_followers)

    # Deciding for all

    def decide(self, trainer: Trainer, decision: Callable[[Trainer], T], fault: Fault | None = None) -> T | None:
        """Wait for all ranks, and give them the result of a decision. If one has a fault, all roll back instead."""
        reports = self._hear_reports()
        fault = fault or next((report.fault for report in reports if report.fault), None)
        astray = [rank for rank, report in enumerate(reports, 1) if report.place != decision.__qualname__]
        if astray and not fault:
            raise Halt(
                f"After step {self.journal.state.step}, rank {astray[0]} is at another place in the training loop than "
                "rank 0. Every rank has to take the same steps, and to stop at the same one."
            )
        result = decide_unless(fault, trainer, decision)
        self.release(result)
        return result

    def release(self, result: object = None) -> None:
        """Give the followers the result of a decision, so that they go on with the script's loop."""
        progress, self._progress = self._progress, []
        self.channel.tell(Decided(result, self._state.scaler_state(), progress))

    # The Collective

    @property
    def world_size(self) -> int:
        return self.channel.size

    def own_share(self, samples: Sequence[int]) -> Sequence[int]:
        return samples_of(0, samples)

    def run(self, work: Work, compute: Compute) -> StepResult:
        if not self.channel.followers_listen:
            raise RankLost("The other ranks have left the training loop.")
        shares = self._run_on_all_ranks(work, compute)
        while any(share.has_to_wait for share in shares):  # it does so when it is given the work again
            self._task.undo_an_open_step()
            self.checkpointer.save()
            with self.journal.heartbeat.opaque(60 * self.shares.retry.settings.healing.max_wait_minutes):
                shares = self._run_on_all_ranks(work, compute)
        if self._task.communicates and not work.training:
            shares = shares[:1]
        return combined([share.result for share in shares if share.result], training=work.training)

    @property
    def runs_single_samples(self) -> bool:
        return self._task.communicates is False

    def run_aside(self, work: Work, compute: Compute) -> StepResult:
        if self._task.communicates is None:
            return compute(replace(work, samples=[]))
        if self._task.communicates:  # each follower runs one pass for each of the leader's
            batches = self._task.whole_batches_with(work.samples) or [[]]
            results = [self.run(replace(work, samples=batch), compute) for batch in batches]
            return replace(results[0], totals=Totals.of_all([each.totals for each in results]))
        needs_others = self._state.needs_all_ranks or any(map(rank_of, work.samples))
        return self.run(work, compute) if needs_others else compute(work)

    def poll(self) -> None:
        """End this rank's share before a wait for memory. A lost rank shows only when the shares are exchanged."""
        self.shares.interrupt_before_a_wait()

    def commit(self, record: Sequence[events.Event]) -> None:
        """Do nothing, since every rank has made the update in its own loop."""

    def between_steps(self) -> None:
        """Hear from the followers now and then, so that a signal to one of them ends a pause."""
        if time.monotonic() - self._heard_at >= _SECONDS_BETWEEN_REPORTS:
            self.channel.tell(SendReport())
            self._hear_reports()

    def drain(self, rank: int) -> str:
        raise BadInput("a script cannot go on without one of its ranks. Stop it instead")

    def _run_on_all_ranks(self, work: Work, compute: Compute) -> list[Share]:
        with self.channel.carrying_out(RunShare(work, self._state.scaler_state(), self.journal.state.steered)):
            shares, own_error = self.shares.run(replace(work, samples=self.own_share(work.samples)), compute)
        self._write([event for share in shares for event in share.pending])
        if error := own_error or next((share.failure for share in shares if share.failure), None):
            raise error
        return shares

    def _hear_reports(self) -> list[Report]:
        with self.journal.heartbeat.opaque():
            reports = self.channel.hear_reports()
        self._heard_at = time.monotonic()
        self._task.note_the_followers_samples([report.lengths for report in reports])
        for report in reports:
            self._write(report.pending)
            if (number := report.stop_signal) and not self.stop.reason:
                self.stop.request(f"by {signal.Signals(number).name}", signal=number)
        return reports

    def _write(self, pending: list[events.Event]) -> None:
        for event in pending:
            self.journal.emit(msgspec.structs.replace(event, time=time.time()))

    def _keep_for_the_followers(self, event: events.Event, _line: str | None) -> None:
        if isinstance(event, _PROGRESS):
            self._progress.append(event)
