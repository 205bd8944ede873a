"""One worker's copy of the model: it computes a share of each step, and follows the leader's orders."""

import time
import zlib
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from moro_core.config.changes import apply_changes
from moro_core.config.settings import Settings
from moro_core.distributed.membership import Membership
from moro_core.distributed.process_group import (
    Commit,
    Connector,
    Copy,
    ProcessGroup,
    Regroup,
    RunShare,
    Version,
)
from moro_core.distributed.transport import GroupBroken
from moro_core.engine.collective import Compute, StepResult, Totals, Work
from moro_core.engine.hardware import HealthMonitor
from moro_core.engine.oom import RetryOnOom
from moro_core.engine.state import TrainState
from moro_core.engine.step import replay_update
from moro_core.engine.task import Prefetching, Task
from moro_core.healing.workers import deal
from moro_core.run import events
from moro_core.run.faults import AboutToWait, CalledOff, DoesNotFit, GaveUp, Halt, Leaving, NeedsRestart
from moro_core.run.journal import Journal

_EVENTS_KEPT = 200


class Share(msgspec.Struct, array_like=True):
    """What a worker adds to the all-reduce, beside its gradient."""

    fingerprint: int  # of its weights
    totals: Totals
    seconds: float = 0.0
    plan: int = 0  # a checksum
    clamps: dict[int, int] = {}
    touched: list[events.SampleTouched] = []
    untrained: list[int] | None = None  # the weights that have no gradient; None: all
    pending: list[events.AnyEvent] = []  # its events, for the leader to write
    complaint: str = ""  # about its GPU
    halt: str = ""  # why the run cannot go on
    does_not_fit: str = ""  # why the share was not done
    has_to_wait: bool = False  # for memory that another process holds; the share was not done
    has_to_stop: bool = False  # it has been told to, and stays until its shard is saved


@dataclass(kw_only=True)
class Replica:
    """The part of a step that the leader and the followers do alike."""

    task: Task[Any]
    state: TrainState
    health: HealthMonitor
    membership: Membership

    @property
    def has_to_stop(self) -> bool:
        """Whether this worker has put off a stop. One that holds the whole state never does."""
        return False

    def own_share(self, samples: Sequence[int], group: ProcessGroup) -> list[int]:
        lengths = [self.task.describe(sample).tokens for sample in samples]
        return [samples[index] for index in deal(lengths, len(group.members))[group.position]]

    def compute_share(self, work: Work, group: ProcessGroup, compute: Compute) -> tuple[StepResult, Share]:
        """Run this worker's share of the work, and return its result and what the others need to know of that."""
        self.membership.show_a_new_share()
        result = compute(replace(work, samples=self.own_share(work.samples, group), worker=group.position))
        seconds, memory, gpu = time.monotonic() - result.began, self.health.memory, self.health.gpu
        speed, celsius = result.totals.tokens / seconds if work.training else 0.0, gpu.temperature_c if gpu else None
        self.membership.show_a_finished_share(memory.peak_mb(), memory.budget.usable_mb, celsius, speed)
        untrained = [index for index, weight in enumerate(self.state.weights.values()) if weight.grad is None]
        return result, Share(
            self.fingerprint(),
            result.totals,
            seconds,
            result.plan.checksum,
            dict(result.plan.clamps),
            result.touched,
            untrained if work.training and len(untrained) < len(self.state.weights) else None,
            complaint=self.health.complaint,
        )

    def all_reduce(self, own: Share, group: ProcessGroup, *, training: bool) -> list[Share]:
        """Return all workers' shares. In training, each gradient becomes the mean over the target tokens of all."""
        weights, gradients = list(self.state.weights.values()), []
        if training:
            for weight in weights:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
            gradients = self.state.gradients()
        _scale(gradients, own.totals.target_tokens)
        notes = group.all_reduce(gradients, msgspec.msgpack.encode(own))
        shares = [msgspec.msgpack.decode(note, type=Share) for note in notes]
        _scale(gradients, 1 / max(1, total_of(shares).target_tokens))
        lacking = (each.untrained for each in shares if each.untrained is not None)
        for index in set(range(len(gradients))).intersection(*lacking):
            weights[index].grad = None  # the optimizer passes it over, as in one process
        return shares

    def copy_state(self, order: Copy, group: ProcessGroup) -> None:
        """Take part in copying the weights and the optimizer's state from one worker to others."""
        if receives := group.position in order.targets:
            self.state.mark_dirty()
        group.transport.copy(self.state.tensors().values(), order.source, receives=receives)
        if receives:
            self.state.load_history(order.history)
            self.state.mark_clean()

    def fingerprint(self) -> int:
        """Return a checksum of every bit of the trained weights. Sums of integers come out the same in any order."""
        sums = [weight.detach().view(torch.int32).sum(dtype=torch.int32) for weight in self.state.weights.values()]
        return zlib.crc32(torch.stack(sums).cpu().numpy().tobytes())


@dataclass(kw_only=True)
class Follower:
    """A worker that does as the leader says. It decides nothing but how to make its share fit in its own memory."""

    replica: Replica
    retry: RetryOnOom[Any]
    connector: Connector
    membership: Membership
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        self.version: Version | None = None
        self.has_trained = False  # its weights are no longer those that it loaded
        self.record: list[events.AnyEvent] = []  # of the step that it applied last
        self._pending: deque[Any] = deque(maxlen=_EVENTS_KEPT)  # events that the leader has yet to hear
        self.journal.subscribe(self._keep_for_the_leader)

    def follow_until_elected(self) -> ProcessGroup:
        """Follow one leader after another. Return the group in which this worker is first and holds the run's lock."""
        while True:
            group = self.connector.form_a_group(self.version)
            try:
                if group.position:
                    self.obey(group)
                elif self.connector.wins_the_lock(has_state=self.version is not None):
                    return group
                else:
                    group.tell(Regroup())
                group.close()
            except GroupBroken:
                group.close()
                self.connector.after_losing_the_leader()

    def write_pending_events(self) -> None:
        """Put the events that no leader has heard on record, now that this worker writes the journal."""
        for event in self._pending:
            self.journal.emit(as_of_now(event, self.journal.state.step))

    def close(self) -> None:
        self.journal.unsubscribe(self._keep_for_the_leader)

    def obey(self, group: ProcessGroup) -> None:
        """Carry out the leader's orders, until it ends the group."""
        while True:
            match order := group.hear():
                case RunShare():
                    with suppress(CalledOff):
                        self._compute(order, group)
                case Commit():
                    self._commit(order)
                case Copy():
                    self._copy(order, group)
                case Regroup(leaving=self.membership.name, ending=events.Ending(cause=cause, message=why)):
                    raise Leaving(why, is_drained=cause == "drained")
                case Regroup():
                    return

    def _compute(self, order: RunShare, group: ProcessGroup) -> None:
        replica, health = self.replica, self.replica.health
        apply_changes(self.settings, order.steered)
        replica.state.load_scaler_state(order.scaler)
        replica.state.load_history(order.history)
        if health.is_too_hot:
            had_complained = bool(health.complaint)  # a new complaint has to get to the leader
            health.wait_until_cool(
                self.connector.waiter.poll,
                unless=lambda: replica.has_to_stop or (bool(health.complaint) and not had_complained),
            )
        if order.training and isinstance(replica.task, Prefetching):
            replica.task.prefetch(replica.own_share(replica.task.samples_at(order.step + 1), group))
        work = Work(order.step, order.samples, order.training, order.step_mean)
        try:
            _, share = replica.compute_share(work, group, partial(self.retry.run, poll=self._poll))
        except AboutToWait:
            share = Share(replica.fingerprint(), Totals(0.0, 0, 0), has_to_wait=True)
        except GaveUp as reason:
            if not group.needs_every_worker and (order.training or not isinstance(reason, DoesNotFit)):
                raise Leaving(str(reason)) from None  # another GPU may do better
            share = Share(replica.fingerprint(), Totals(0.0, 0, 0), does_not_fit=str(reason))
        except NeedsRestart:
            raise
        except Halt as reason:
            share = Share(replica.fingerprint(), Totals(0.0, 0, 0), halt=str(reason))
        pending = list(self._pending)
        replica.all_reduce(msgspec.structs.replace(share, pending=pending), group, training=order.training)
        for _ in pending:
            self._pending.popleft()

    def _poll(self) -> None:
        self.connector.waiter.poll()
        self.connector.check()
        if self.retry.guard.is_waiting and any(getattr(event, "kind", None) == "neighbour" for event in self._pending):
            raise AboutToWait

    def _commit(self, order: Commit) -> None:
        report, version = order.record[-1], self.version
        if isinstance(report, events.Step) and version:
            self._be_at(None)
            replay_update(report, self.replica.state)
            self._be_at(Version(version.rewinds, report.step))
            self.record = order.record

    def _copy(self, order: Copy, group: ProcessGroup) -> None:
        if group.position in order.targets:
            self._be_at(None)
            self.has_trained = True
        self.replica.copy_state(order, group)
        self._be_at(order.version)
        self.record = []

    def _be_at(self, version: Version | None) -> None:
        self.version = version
        self.membership.show_whether_it_has_state(version is not None)

    def _keep_for_the_leader(self, event: events.Event, _line: str | None) -> None:
        is_routine = isinstance(event, events.Notice) and event.level == "info" and not self.version
        if isinstance(event, events.OfAWorker) and not is_routine and not self.journal.is_writing:
            self._pending.append(msgspec.structs.replace(event, rank=self.membership.worker.rank))


def total_of(shares: Sequence[Share]) -> Totals:
    return Totals.of_all([share.totals for share in shares])


def as_of_now(event: events.Event, step: int) -> events.Event:
    """Return a follower's event with the time of its writing, and with the step, which a follower does not count."""
    event = msgspec.structs.replace(event, time=time.time())
    return msgspec.structs.replace(event, step=step) if isinstance(event, events.Cooling) else event


def _scale(gradients: list[Tensor], factor: float) -> None:
    if gradients:
        torch._foreach_mul_(gradients, factor)
