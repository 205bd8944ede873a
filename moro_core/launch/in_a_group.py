"""How one of several workers trains: with the whole model, or with a shard of it.

A worker with the whole model loads it once, and then goes from group to group. A shard depends on the group, so there
the group comes first, and each new group loads the model anew.
"""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import msgspec

from moro_core.checkpoints.identity import Identity
from moro_core.data.survey import Survey
from moro_core.distributed.leader import Leader, gather_the_workers
from moro_core.distributed.membership import Waiter
from moro_core.distributed.process_group import Connector, Hello, ProcessGroup
from moro_core.distributed.rendezvous import require_torchelastic
from moro_core.distributed.replica import Follower, Replica
from moro_core.distributed.shards import ShardedReplica, ShardLeader
from moro_core.distributed.transport import GroupBroken
from moro_core.distributed.voting import Disbanded, ShardedGroup
from moro_core.engine.checkpointer import Checkpointer
from moro_core.launch import startup
from moro_core.launch.resume import Start
from moro_core.model.sharding import least_shards
from moro_core.model.sizes import room_for_a_model_mb
from moro_core.recipes import Recipe
from moro_core.recipes.model import NoRoomToLoad, OpenedModel, Sharding
from moro_core.recipes.sharded_state import ShardedState
from moro_core.run.faults import AllRestart, NeedsRestart, StopRequested
from moro_core.run.state import RunState

if TYPE_CHECKING:
    from moro_core.launch.member import Member


def train_in_a_group(member: "Member", survey: Survey, start: Start | None) -> None:
    """Train until the run ends or this worker leaves it. Only a worker that already leads has a `start`."""
    membership, settings = member.membership, member.session.job.settings
    if not membership.layout.is_torchruns:
        require_torchelastic()
    with startup.open_device_and_model(member.session) as (device, model):
        memory, layout = device.guard.memory, membership.layout
        membership.show_device(memory.name)
        room_mb = room_for_a_model_mb(memory)
        own = least_shards(model.source, model.sizes, settings, room_mb, memory.device.type, layout.most_workers)
        membership.layout = replace(layout, least_shards=membership.members.agree_on_least_shards(own))
        kind = _WithAShard if membership.layout.least_shards else _WithTheWholeModel
        kind(member, device, model, survey, start).train()


@dataclass
class _InAGroup:
    member: "Member"
    device: startup.Device
    model: OpenedModel
    survey: Survey
    start: Start | None

    def __post_init__(self) -> None:
        self._session, self._membership = self.member.session, self.member.membership
        self._journal, self._settings = self._session.journal, self._session.job.settings
        self._waiter = Waiter(self._membership, self._settings.cluster, self._poll)

    def _poll(self) -> None:
        startup.poller(self._session, self.device.health)()

    def _connector(self, identity: Identity, bucket_floats: int) -> Connector:
        return Connector(
            membership=self._membership,
            waiter=self._waiter,
            identity=identity,
            precision=self.model.precision,
            device=self.device.guard.memory.device,
            bucket_floats=bucket_floats,
            store_folder=self._session.job.store_folder,
            settings=self._settings.cluster,
        )

    def _follower(self, replica: Replica, worker: startup.Worker, connector: Connector) -> Follower:
        return Follower(
            replica=replica,
            retry=worker.retry,
            connector=connector,
            membership=self._membership,
            settings=self._settings,
            journal=self._journal,
        )

    def _leader(
        self,
        kind: type[Leader],
        replica: Replica,
        connector: Connector,
        checkpointer: Checkpointer,
        group: ProcessGroup | None,
    ) -> Leader:
        checkpointer.save_healing_state()  # for a successor
        return kind(
            replica=replica,
            connector=connector,
            membership=self._membership,
            store=self.device.store,
            checkpointer=checkpointer,
            journal=self._journal,
            group=group,
        )


class _WithTheWholeModel(_InAGroup):
    def train(self) -> None:
        """Load the model, follow until this worker is elected, and lead."""
        session, device, start, group = self._session, self.device, self.start, None
        with startup.load_recipe(session, device, self.model, self.survey, start) as recipe:
            replica = Replica(task=recipe.task, state=recipe.state, health=device.health, membership=self._membership)
            connector = self._connector(recipe.identity, recipe.state.trained_values)
            if not start:
                self.member.wait_for_a_rank(self._waiter)
            worker = startup.Worker(session, device, recipe, None if start else self.member.memory_kills())
            if not start:
                follower = self._follower(replica, worker, connector)
                group = follower.follow_until_elected()
                start = self.member.succeed_the_leader(follower)
                device.guard.refresh(always_tell=True)  # the journal has heard another worker's budget so far

            def join(checkpointer: Checkpointer) -> Leader:
                if not group:
                    self._waiter.for_those_loading()
                return self._leader(Leader, replica, connector, checkpointer, group)

            worker.train(start, join)


class _WithAShard(_InAGroup):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._state: ShardedState | None = None
        self._members: list[Hello] = []  # of the last group
        self._has_loaded = False
        self._has_begun = False  # as the leader, so that the run has gone on from `start`
        self._groups_without_progress, self._newest_checkpoint = 0, -1

    @property
    def _leads(self) -> bool:
        return self.start is not None

    def train(self) -> None:
        """Train with one group after another, each from the newest checkpoint."""
        # Only a worker that has started after the first checkpoint knows the adapter's options before it loads.
        identity, sizes = msgspec.structs.replace(self._session.identity, lora=None), self.model.sizes
        connector = self._connector(identity, sizes.parameters // sizes.layers)
        if not self._leads:
            self.member.wait_for_a_rank(self._waiter)
        while True:
            group = self._form_a_group(connector)
            try:
                if self._has_a_leader(group, connector):
                    self._train_with(group, connector)
                    if self._leads:
                        return
                why = None
            except Disbanded:
                why = None
            except GroupBroken as error:
                why = str(error)
            except NoRoomToLoad as error:
                if self._has_loaded or self._run().lost:  # it has fitted before, so the shortage may pass
                    raise NeedsRestart(str(error)) from None
                raise
            group.close()
            self._state = None
            if why:  # only now is the model free, which the error held
                self._after_a_break(connector, why)

    def _poll(self) -> None:
        """Put off a stop while it would cost steps. The leader meets it again between two passes, and has all save."""
        try:
            super()._poll()
        except StopRequested:
            if not self._state or (self._leads and not self._state.has_unsaved_steps):
                raise

    def _form_a_group(self, connector: Connector) -> ShardedGroup:
        self._membership.show_whether_it_has_state(False)
        self._waiter.for_those_starting()
        if self._leads:
            group = gather_the_workers(connector, None, self._members, self._journal)
        else:
            group = connector.form_a_group(None, meanwhile=self._membership.read_the_journal)
        self._members = group.members
        return ShardedGroup(group.members, group.position, group.transport, self._journal.heartbeat)

    def _has_a_leader(self, group: ShardedGroup, connector: Connector) -> bool:
        if not group.position and not self._leads and connector.wins_the_lock(has_state=False):
            self.start = self.member.begin()
            self.device.guard.refresh(always_tell=True)
        return bool(group.transport.broadcast(b"leads" if self._leads else b""))

    def _train_with(self, group: ShardedGroup, connector: Connector) -> None:
        """Load this worker's shard, and lead the run to its end or follow until the group ends."""
        session, device = self._session, self.device
        if self.start and self._has_begun:
            device.store.wait()
            self.start, self._has_begun = session.begin_again(self.start), False
        if self._leads and group.size > 1:
            self._journal.inform(f"The model is sharded among {group.size:,} workers")
        memory_kills = None if self._leads else self.member.memory_kills()
        sharding = Sharding(group, session.job.checkpoint_folder) if group.size > 1 else None
        with startup.load_recipe(session, device, self.model, self.survey, self.start, sharding) as recipe:
            self._has_loaded = True
            connector.refuse_another_identity(recipe.identity, group)
            replica, worker = self._replica(recipe), startup.Worker(session, device, recipe, memory_kills)
            self._state = recipe.state if isinstance(recipe.state, ShardedState) else None

            def join(checkpointer: Checkpointer) -> Leader:
                self._has_begun = True
                return self._leader(ShardLeader, replica, connector, checkpointer, group)

            if self._leads:
                worker.train(self.start, join)
            else:
                with closing(self._follower(replica, worker, connector)) as follower:
                    follower.obey(group)

    def _replica(self, recipe: Recipe) -> Replica:
        task, state, health, membership = recipe.task, recipe.state, self.device.health, self._membership
        if state.shards == 1:
            return Replica(task=task, state=state, health=health, membership=membership)
        stop = self._session.inbox.stop
        return ShardedReplica(task=task, state=state, health=health, membership=membership, stop=stop)

    def _run(self) -> RunState:
        return self._journal.state if self._leads else self._membership.read_the_journal()

    def _after_a_break(self, connector: Connector, why: str) -> None:
        self._poll()  # the others may have been told to stop a moment sooner
        if not self._leads:
            connector.after_losing_the_leader()
        elif connector.restarts_all:
            self._membership.report_the_dead()
            raise AllRestart
        if (newest := max(self._run().checkpoints, default=-1)) != self._newest_checkpoint:
            self._groups_without_progress, self._newest_checkpoint = 0, newest
        self._groups_without_progress += 1
        if self._groups_without_progress > self._settings.cluster.max_restarts + self._membership.layout.most_workers:
            raise NeedsRestart(f"No checkpoint is saved between one loss of a worker and the next. {why}")
