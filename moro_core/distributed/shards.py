"""The `Collective` of workers that share out the model itself. They cannot go on without any one of them.

Such a group lasts as long as its model is loaded. Whoever comes or goes, `ShardLost` ends it, and
`launch/in_a_group.py` has the workers form another and load their new shards from the newest checkpoint.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import torch

from moro_core.distributed.leader import Leader
from moro_core.distributed.process_group import Copy, ProcessGroup
from moro_core.distributed.replica import Replica, Share, total_of
from moro_core.distributed.transport import GroupBroken
from moro_core.distributed.voting import Disbanded, ShardedGroup, ShardLost
from moro_core.engine.collective import Compute, StepResult, Work
from moro_core.run.commands import StopFlag
from moro_core.run.faults import CalledOff


@dataclass(kw_only=True)
class ShardedReplica(Replica):
    """A worker that trains a shard of the weights. With an adapter, which each worker has whole, it is a `Replica`."""

    stop: StopFlag

    @property
    def has_to_stop(self) -> bool:
        return bool(self.stop.reason)

    def compute_share(self, work: Work, group: ProcessGroup, compute: Compute) -> tuple[StepResult, Share]:
        assert isinstance(group, ShardedGroup)
        if work.training:
            group.zero_the_gradient()
        return super().compute_share(work, group, compute)

    def all_reduce(self, own: Share, group: ProcessGroup, *, training: bool) -> list[Share]:
        """Return all workers' shares. The gradient has been summed layer by layer, and only becomes a mean here."""
        own = msgspec.structs.replace(own, has_to_stop=self.has_to_stop)
        shares = [
            msgspec.msgpack.decode(note, type=Share) for note in group.all_reduce([], msgspec.msgpack.encode(own))
        ]
        if training and (gradients := self.state.gradients()):
            torch._foreach_div_(gradients, max(1, total_of(shares).target_tokens))
        return shares

    def copy_state(self, order: Copy, group: ProcessGroup) -> None:
        """Copy nothing, since each worker has read its own shard from the checkpoint."""

    def fingerprint(self) -> int:
        """Return the same on all workers, since no two hold the same weights."""
        return 0


@dataclass(kw_only=True)
class ShardLeader(Leader):
    """Leads a `ShardedGroup`. It saves before any worker comes or goes, so that only a loss costs steps."""

    def __post_init__(self) -> None:
        self._is_asked_to_disband = False
        super().__post_init__()

    def between_steps(self) -> None:
        super().between_steps()
        is_changing = self._leaver or self._is_asked_to_disband or self.connector.has_newcomers
        # In a pause, a follower has no share in which to say that it must stop.
        if (is_changing or self._run.paused_by_command) and (not self.store.failures or self.checkpointer.is_due):
            self.checkpointer.save()
        if self.group and is_changing and self.store.holds(self._run.step):
            self._disband(self.group)
            raise Disbanded("a worker comes or goes")

    def _share_out(self, work: Work, group: ProcessGroup, compute: Compute) -> tuple[StepResult, list[Share]]:
        while True:
            with suppress(CalledOff):  # by a save in the middle of the work
                own, shares = super()._share_out(work, group, compute)
                self._is_asked_to_disband |= any(share.has_to_stop for share in shares)
                return own, shares

    def _has_to_regroup(self) -> bool:
        """Never regroup within a step. `between_steps` does, where the state can be saved."""
        return False

    def _form_a_group(self) -> NoReturn:
        raise ShardLost("a worker has left")

    def _after_a_break(self, why: GroupBroken) -> NoReturn:
        self._drop_the_group()
        raise why if isinstance(why, ShardLost) else ShardLost(why)

    def _after_a_failed_share(self, error: Exception, work: Work) -> None:
        """Keep the group, which a save needs. The others give up their shares at the next order."""

    def _name_stragglers(self, shares: list[Share]) -> None:
        """Name no worker as slow, since all workers take as long as the slowest."""
