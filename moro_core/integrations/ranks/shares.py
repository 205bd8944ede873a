"""The part of a step that all ranks do alike: run their own samples, agree that all have, and reduce the gradient."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from moro_core.device.errors import OF_A_BROKEN_DEVICE, classify
from moro_core.engine.collective import Compute, StepResult, Totals, Work
from moro_core.engine.oom import RetryOnOom
from moro_core.integrations.ranks.channel import Channel, RankLost
from moro_core.integrations.ranks.state import RankState
from moro_core.integrations.ranks.task import RankTask, known_to_the_leader
from moro_core.run import events
from moro_core.run.faults import AboutToWait, CalledOff, DoesNotFit, GaveUp, Halt, NeedsRestart, StopRequested
from moro_core.text import first_line


@dataclass(frozen=True)
class Share:
    """What came of some work on one rank."""

    result: StepResult | None = None
    trained: frozenset[str] = frozenset()  # the weights that have a gradient
    failure: Halt | StopRequested | None = None  # as the leader is to raise it
    has_to_wait: bool = False  # for memory that another process holds; the share was not done
    pending: list[events.Event] = field(default_factory=list)  # for the leader to write


@dataclass(kw_only=True)
class Shares:
    """Runs this rank's share of some work, in step with the other ranks."""

    channel: Channel
    task: RankTask
    state: RankState
    retry: RetryOnOom[Any]
    take_events: Callable[[], list[events.Event]] = list
    _has_announced_a_wait: bool = field(default=False, init=False)

    def interrupt_before_a_wait(self) -> None:
        """End this rank's share the first time that it has to wait for memory, so that the leader hears and saves."""
        if self.retry.guard.is_waiting and not self._has_announced_a_wait:
            self._has_announced_a_wait = True
            raise AboutToWait

    def run(self, work: Work, compute: Compute) -> tuple[list[Share], Exception | None]:
        """Run this rank's samples. Return every rank's share, and this rank's error if it had one."""
        heartbeat = self.retry.journal.heartbeat
        # A rank that waits for another can give no sign of life.
        with self.state.running_a_share(), heartbeat.opaque() if self.state.needs_all_ranks else nullcontext():
            own, error = self._own_share(work, compute)
            self.retry.guard.memory.lift()  # an OOM from here on could not be healed by one rank
            self.state.end_the_share()
        with heartbeat.opaque():
            shares = self.channel.exchange(replace(own, pending=self.take_events()))
            if work.training and all(share.result for share in shares):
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
        except AboutToWait:
            return Share(has_to_wait=True), None
        except CalledOff:
            return Share(), None
        except Exception as error:
            may_be_awaited = self.task.communicates is None and not isinstance(error, Halt)
            if self.task.communicates or may_be_awaited or isinstance(error, RankLost):
                raise  # they cannot come to hear of it, and only the end of this process frees them
            return Share(failure=self._for_the_leader(error)), error
        self._has_announced_a_wait = False
        trained = frozenset(name for name, weight in self.state.weights.items() if weight.grad is not None)
        return Share(result, trained), None

    def _for_the_leader(self, error: Exception) -> Halt | StopRequested:
        """Return an error of the same kind that names this rank. A crash calls for a restart, as on rank 0."""
        if isinstance(error, StopRequested):
            return error
        if isinstance(error, Halt):
            kind = next(kind for kind in (NeedsRestart, DoesNotFit, GaveUp, Halt) if isinstance(error, kind))
            why, is_intact = str(error), error.weights_intact
        else:
            kind, why = NeedsRestart, f"{type(error).__name__}: {first_line(error).rstrip('.')}."
            is_intact = classify(error) not in OF_A_BROKEN_DEVICE
        # Under DDP, the weights that are saved are the leader's.
        return kind(f"Rank {self.channel.rank}: {why}", weights_intact=is_intact or not self.state.needs_all_ranks)


def combined(results: list[StepResult], *, training: bool) -> StepResult:
    """Return one result for those of all ranks. A step's loss is the mean of theirs, as its gradient is."""
    totals = [result.totals for result in results]
    total = Totals.of_all(totals)
    if training:
        total = replace(total, summed_loss=total.target_tokens * fmean(each.loss or 0.0 for each in totals))
    by_row = [
        (known_to_the_leader(rank, sample), loss, count)
        for rank, each in enumerate(totals)
        for sample, loss, count in each.by_row
    ]
    return replace(
        results[0],
        totals=replace(total, by_row=by_row),
        touched=[entry for result in results for entry in result.touched],
        other_plans=tuple(result.plan.checksum for result in results[1:]),
    )
