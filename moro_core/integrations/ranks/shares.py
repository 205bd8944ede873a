"""The part of a step that all ranks do alike: run their own samples, agree that all have, and reduce the gradient."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from moro_core.engine.collective import Compute, StepResult, Totals, Work
from moro_core.engine.oom import RetryOnOom
from moro_core.integrations.ranks.channel import Channel, RankLost
from moro_core.integrations.ranks.state import RankState
from moro_core.integrations.ranks.task import RankTask, known_to_the_leader
from moro_core.run import events
from moro_core.run.faults import CalledOff, GaveUp, Halt, StopRequested
from moro_core.text import first_line


@dataclass(frozen=True)
class Share:
    """What came of some work on one rank."""

    result: StepResult | None = None
    trained: frozenset[str] = frozenset()  # the weights that have a gradient
    failure: Halt | StopRequested | None = None  # as the leader is to raise it
    news: list[events.Event] = field(default_factory=list)  # for the leader to write


@dataclass(kw_only=True)
class Shares:
    """Runs this rank's share of some work, in step with the other ranks."""

    channel: Channel
    task: RankTask
    state: RankState
    retry: RetryOnOom[Any]
    take_news: Callable[[], list[events.Event]] = list

    def run(self, work: Work, compute: Compute) -> tuple[list[Share], Exception | None]:
        """Run this rank's samples. Return every rank's share, and this rank's error if it had one."""
        heartbeat = self.retry.journal.heartbeat
        # A rank that waits for another can give no sign of life.
        with self.state.running_a_share(), heartbeat.opaque() if self.state.needs_all_ranks else nullcontext():
            own, error = self._own_share(work, compute)
            self.retry.guard.memory.lift()  # an OOM from here on could not be healed by one rank
            self.state.end_the_share()
        with heartbeat.opaque():
            shares = self.channel.exchange(replace(own, news=self.take_news()))
            if work.training and not any(share.failure for share in shares):
                with self.channel.or_lost():
                    self.state.add_missing_gradients({name for share in shares for name in share.trained})
                    self.state.finish_the_gradient()
                self.task.note_a_whole_step()
        return shares, error

    def _own_share(self, work: Work, compute: Compute) -> tuple[Share, Exception | None]:
        try:
            if self.task.communicates is False:
                result = compute(work)
            else:  # a stop has to wait, or the others might be left in a collective of the loss
                result = self.retry.run(work, poll=self.retry.journal.pulse)
        except CalledOff:
            return Share(), None
        except Exception as error:
            may_be_awaited = self.task.communicates is None and not isinstance(error, Halt)
            if self.task.communicates or may_be_awaited or isinstance(error, RankLost):
                raise  # they cannot come to hear of it, and only the end of this process frees them
            return Share(failure=self._for_the_leader(error)), error
        trained = frozenset(name for name, weight in self.state.weights.items() if weight.grad is not None)
        return Share(result, trained), None

    def _for_the_leader(self, error: Exception) -> Halt | StopRequested:
        if isinstance(error, StopRequested):
            return error
        why = str(error) if isinstance(error, Halt) else f"{type(error).__name__}: {first_line(error)}"
        kind = GaveUp if isinstance(error, GaveUp) else Halt
        return kind(f"Rank {self.channel.rank}: {why}", weights_intact=True)


def joined(results: list[StepResult]) -> StepResult:
    """Return one result for several evaluations of the leader's own samples."""
    by_row = [row for result in results for row in result.totals.by_row]
    tokens, target_tokens = sum(each.totals.tokens for each in results), sum(count for *_, count in by_row)
    return replace(results[0], totals=Totals(sum(loss for _, loss, _ in by_row), tokens, target_tokens, by_row))


def combined(results: list[StepResult], *, training: bool) -> StepResult:
    """Return one result for those of all ranks. A step's loss is the mean of theirs, as its gradient is."""
    totals = [result.totals for result in results]
    target_tokens, summed_loss = sum(each.target_tokens for each in totals), sum(each.summed_loss for each in totals)
    if training:
        summed_loss = target_tokens * sum(each.loss or 0.0 for each in totals) / len(totals)
    by_row = [
        (known_to_the_leader(rank, sample), loss, count)
        for rank, each in enumerate(totals)
        for sample, loss, count in each.by_row
    ]
    return replace(
        results[0],
        totals=Totals(summed_loss, sum(each.tokens for each in totals), target_tokens, by_row),
        touched=[entry for result in results for entry in result.touched],
        other_plans=tuple(zlib.crc32(repr(result.plan).encode()) for result in results[1:]),
    )
