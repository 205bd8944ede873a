"""The `Collective` of several workers, as their leader runs it.

A step is an order to compute, one all-reduce, and an order to commit. If the group breaks on the way, the leader forms
a new one, brings it up to date, and has the step computed again.
"""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from moro_core.checkpoints.store import Store
from moro_core.distributed.membership import Membership
from moro_core.distributed.process_group import Commit, Connector, Copy, Hello, ProcessGroup, Regroup, RunShare, Version
from moro_core.distributed.replica import Replica, Share, as_of_now, total_of
from moro_core.distributed.transport import GroupBroken
from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.collective import Compute, StepResult, Work
from moro_core.errors import BadInput
from moro_core.healing.workers import Paces, dissenters
from moro_core.run import events
from moro_core.run.faults import AllRestart, DoesNotFit, GaveUp, Halt, Leaving, NeedsRestart, WeightsDiffer
from moro_core.run.journal import Journal
from moro_core.text import counted, listed

_REPAIRS_IN_A_ROW = 3
_SECONDS_BETWEEN_RECORDS, _SECONDS_BEFORE_A_WORD_ON_WAITING = 30.0, 10.0


@dataclass(kw_only=True)
class Leader:
    """Shares all work among a process group, and keeps that group whole and its weights the same."""

    replica: Replica
    connector: Connector
    membership: Membership
    store: Store
    checkpointer: Checkpointer
    journal: Journal
    group: ProcessGroup | None  # at first, the one in which this worker was elected

    def __post_init__(self) -> None:
        self._run, self._paces = self.journal.state, Paces()
        self._members: list[Hello] = []  # of the last group
        self._versions: list[Version | None] = []  # of their states
        self._leaver: tuple[Hello, events.Ending] | None = None
        self._repairs = Counter[str]()  # within one call of `run`
        self._breaks, self._recorded_at = 0, 0.0
        self.membership.show_whether_it_has_state(True)
        if self.group:
            self.membership.report_the_dead()
            self._welcome(self.group)

    # The Collective

    @property
    def world_size(self) -> int:
        return len(self._members)

    def own_share(self, samples: Sequence[int]) -> Sequence[int]:
        return self.replica.own_share(samples, self.group) if self.group else []

    def run(self, work: Work, compute: Compute) -> StepResult:
        self._repairs.clear()
        while True:
            group = self._group_at_this_step()
            try:
                own, shares = self._share_out(work, group, compute)
                if any(share.has_to_wait for share in shares):  # it does so when it is given the work again
                    self.checkpointer.save()
                elif self._weights_agree(shares, group):
                    for member, share in zip(self._members, shares, strict=True):
                        self._drain_if_worn(member, share.complaint)
                    if work.training:
                        self._name_stragglers(shares)
                    return _combined(own, shares)
            except GroupBroken as why:
                self._after_a_break(why)

    def poll(self) -> None:
        self.connector.check()

    def commit(self, record: Sequence[events.Event]) -> None:
        self._breaks = 0
        if not self.group:
            return
        with (
            suppress(GroupBroken, NeedsRestart),
            self.connector.waiter.deaf_to_a_stop(),
        ):  # the next work meets it again
            try:
                self.group.tell(Commit(list(record)))  # type: ignore[arg-type]
            except BaseException:
                self._drop_the_group()
                raise
            self._versions = [Version(self._run.rewinds, self._run.step + 1)] * self.world_size

    def between_steps(self) -> None:
        if self.membership.layout.most_nodes > 1:
            self.journal.sync()
        if self._members:
            self._drain_if_worn(self._members[0], self.replica.health.complaint)
        self._group_at_this_step()

    def drain(self, rank: int) -> str:
        self._dismiss(rank, events.Ending("drained", "Drained on request."))
        return f"Worker {rank} leaves after step {self._run.step}"

    def _share_out(self, work: Work, group: ProcessGroup, compute: Compute) -> tuple[StepResult, list[Share]]:
        scaler, history = self.replica.state.scaler_state(), self.replica.state.history
        try:
            samples, steered = list(work.samples), self._run.steered
            group.tell(RunShare(work.step, samples, work.training, scaler, steered, history, work.step_mean))
            own, share = self.replica.compute_share(work, group, compute)
            shares = self.replica.all_reduce(share, group, training=work.training)
        except Exception as error:
            self._after_a_failed_share(error, work)
            raise
        for event in (event for share in shares for event in share.pending):
            self.journal.emit(as_of_now(event, self._run.step))
        for member, share in zip(group.members, shares, strict=True):
            if share.halt:
                raise Halt(f"Worker {member.rank}: {share.halt}", weights_intact=True)
            if share.does_not_fit:
                raise DoesNotFit(f"Worker {member.rank}: {share.does_not_fit}", weights_intact=True)
        return own, shares

    def _after_a_failed_share(self, error: Exception, work: Work) -> None:
        self._drop_the_group()  # it is in the middle of its work
        if isinstance(error, GaveUp) and work.training and self._can_lose_one:
            raise Leaving(str(error)) from None  # another GPU may do better

    # Keeping the group whole

    @property
    def _version(self) -> Version:
        return Version(self._run.rewinds, self._run.step)

    @property
    def _can_lose_one(self) -> bool:
        """Whether the run keeps its state and its minimum without one of its workers."""
        layout, workers = self.membership.layout, self.world_size
        has_a_spare = any(each.status.worker.state == "spare" for each in self.membership.others())
        return workers > 1 and not layout.is_torchruns and (workers > layout.least_workers or has_a_spare)

    def _group_at_this_step(self) -> ProcessGroup:
        """Return a group with every newcomer, without any leaver, and with the leader's state on every worker."""
        while True:
            try:
                group = self.group or self._form_a_group()
                # The state comes first, so that a leader who is to leave has a successor.
                if behind := [index for index, each in enumerate(self._versions) if index and each != self._version]:
                    self._copy_state(group, 0, behind)
                self.connector.check()
                if not self._has_to_regroup():
                    break
                self._disband(group)
            except GroupBroken as why:
                self._after_a_break(why)
        if time.monotonic() - self._recorded_at >= _SECONDS_BETWEEN_RECORDS:
            self.membership.report_the_dead(waits_for_reasons=False)  # spares die unnoticed
            self._record_the_workers()
        return group

    def _has_to_regroup(self) -> bool:
        return bool(self._leaver) or self.connector.has_newcomers

    def _form_a_group(self) -> ProcessGroup:
        group = gather_the_workers(self.connector, self._version, self._members, self.journal)
        self._welcome(group)
        return group

    def _welcome(self, group: ProcessGroup) -> None:
        names, own, step = {each.name for each in group.members}, group.members[0], self._run.step
        self.group, self._members, self._versions = group, group.members, [each.version for each in group.members]
        if self._leaver and self._leaver[0].name not in names:
            self._leaver = None
        machines = len({each.host for each in group.members})
        where = f" on {machines:,} machines" if machines > 1 else ""
        message = f"{counted(len(names), 'worker')}{where} at step {step + 1}, led by worker {own.rank}"
        back = sorted(
            {(each.host, each.pid) for each in self._run.lost} & {(each.host, each.pid) for each in group.members}
        )
        self.journal.emit(
            events.Regrouped(step=step, world_size=len(names), message=message, host=own.host, pid=own.pid, back=back)
        )
        self._record_the_workers()

    def _record_the_workers(self) -> None:
        self._recorded_at = time.monotonic()
        self.journal.emit(events.Workers(workers=self.membership.members.workers()))

    def _drop_the_group(self) -> None:
        if self.group:
            self.group.close()
        self.group = None

    def _after_a_break(self, why: GroupBroken) -> None:
        if self.replica.state.is_dirty:
            raise NeedsRestart("A worker was lost while it repaired the leader's weights.")
        self._drop_the_group()
        self._breaks += 1
        self.connector.waiter.poll()  # the others may have been told to stop a moment sooner
        if self.connector.restarts_all:
            self.membership.report_the_dead()
            raise AllRestart
        if self._breaks > self.connector.settings.max_restarts + self.membership.layout.most_workers:
            raise NeedsRestart(f"The workers keep losing each other: {why}.", weights_intact=True)

    def _dismiss(self, rank: int, ending: events.Ending) -> None:
        """Have a worker leave before the next work. Raise `BadInput` if the run cannot do without it."""
        layout, ranks = self.membership.layout, sorted(each.rank for each in self._members)
        if layout.is_torchruns:
            raise BadInput("torchrun cannot go on without a worker. `moro launch` can")
        if rank not in ranks:
            raise BadInput(f"no worker has rank {rank}. These do train: {listed(list(map(str, ranks)))}")
        if self._leaver:
            raise BadInput(f"worker {self._leaver[0].rank} is leaving. Drain one at a time")
        if len(ranks) == 1:
            raise BadInput("it is the only worker that holds the run's state. Stop the run instead")
        if not self._can_lose_one:
            raise BadInput(f"the run needs {counted(layout.least_workers, 'worker')}, and no spare is ready")
        self._leaver = next(each for each in self._members if each.rank == rank), ending

    def _disband(self, group: ProcessGroup) -> None:
        group.tell(Regroup(self._leaver[0].name, self._leaver[1]) if self._leaver else Regroup())
        self._drop_the_group()
        if self._leaver:
            (leaver, ending), self._leaver = self._leaver, None
            self.membership.report_lost(events.Worker(rank=leaver.rank, host=leaver.host, pid=leaver.pid), ending)
            if leaver.name == self.membership.name:
                raise Leaving(ending.message, is_drained=ending.cause == "drained")

    # Keeping the workers sound

    def _copy_state(self, group: ProcessGroup, source: int, targets: list[int]) -> None:
        if len({member.kind for member in group.members}) > 1:  # each kind has drifted its own way
            targets = [index for index in range(self.world_size) if index != source]
        group.tell(order := Copy(source, targets, self._version, self.replica.state.history))
        self.replica.copy_state(order, group)
        self._versions = [self._version] * self.world_size

    def _weights_agree(self, shares: list[Share], group: ProcessGroup) -> bool:
        """Return whether all workers have the same weights. If not they are repaired, and the work has to be redone."""
        odd = dissenters([share.fingerprint for share in shares], [member.kind for member in group.members])
        if odd is None:
            self.journal.warn("The workers' weights differ, and no majority says which are right")
            raise WeightsDiffer("the workers' weights differed")
        if not odd:
            return True
        if 0 in odd:
            self.replica.state.mark_dirty()
            # A wrong moment of the optimizer shows in the weights only a step later.
            self.store.discard_after(max(0, self._run.step - 2, *(each.step for each in self.store.certified())))
        self._copy_state(group, min(set(range(self.world_size)) - set(odd)), odd)
        for index in odd:
            self._record_a_repair(group.members[index])
        return False

    def _record_a_repair(self, member: Hello) -> None:
        self._repairs[member.name] += 1
        if self._repairs[member.name] > _REPAIRS_IN_A_ROW:
            raise GaveUp(f"The weights of {member.title} go wrong after every repair. Have that machine checked.")
        marks = ("weights", member.rank, member.pid)
        is_a_repeat = any((each.kind, each.rank, each.pid) == marks for each in self._run.findings)
        message = f"Its weights differed from the majority's after step {self._run.step}, and were repaired."
        self.journal.emit(
            events.Finding(severity="info", kind="weights", message=message, rank=member.rank, pid=member.pid)
        )
        if is_a_repeat:
            why = f"Evicted: its weights went wrong twice. Have {member.host} checked."
            try:
                self._dismiss(member.rank, events.Ending("evicted", why))
            except BadInput as refusal:
                self.journal.warn(f"Worker {member.rank} has gone wrong twice, but stays: {refusal}")

    def _name_stragglers(self, shares: list[Share]) -> None:
        workers = zip(self._members, shares, strict=True)
        paces = {member.name: share.seconds / share.totals.tokens for member, share in workers if share.totals.tokens}
        slow = self._paces.stragglers(paces)
        for member in (each for each in self._members if each.name in slow):
            message = f"It takes {slow[member.name]:.1f} times as long for a token as the others, who wait for it."
            self.journal.emit(events.Finding(severity="info", kind="straggler", message=message, rank=member.rank))

    def _drain_if_worn(self, member: Hello, complaint: str) -> None:
        if complaint:
            with suppress(BadInput):  # then it is needed, and stays
                self._dismiss(member.rank, events.Ending("drained", f"Drained, because {complaint}."))


def gather_the_workers(
    connector: Connector, version: Version | None, before: Sequence[Hello], journal: Journal
) -> ProcessGroup:
    """Form a group as its leader, and put on record who has died, or was in the group `before` and has not come."""
    membership, looked_at, say_at = connector.membership, 0.0, time.monotonic() + _SECONDS_BEFORE_A_WORD_ON_WAITING

    def meanwhile() -> None:
        nonlocal looked_at, say_at
        if (now := time.monotonic()) - looked_at >= 0.5:
            looked_at = now
            membership.report_the_dead(waits_for_reasons=False)
        if now >= say_at:
            say_at = float("inf")
            journal.inform(f"Waiting for the other workers. The run needs at least {membership.layout.least_workers:,}")

    group = connector.form_a_group(
        version, meanwhile, lambda why: journal.warn(f"The workers could not connect: {why}")
    )
    membership.report_the_dead()
    membership.report_the_silent({each.name for each in before} - {each.name for each in group.members})
    return group


def _combined(own: StepResult, shares: list[Share]) -> StepResult:
    """Return one result for all the shares. Its time leaves out the attempts that failed, on any worker."""
    has_healed = any(isinstance(event, events.Retry) for share in shares for event in share.pending)
    return StepResult(
        total_of(shares),
        replace(own.plan, clamps={sample: length for share in shares for sample, length in share.clamps.items()}),
        [entry for share in shares for entry in share.touched],
        time.monotonic() - max(share.seconds for share in shares) if has_healed else own.began,
        tuple(share.plan for share in shares[1:]),
    )
