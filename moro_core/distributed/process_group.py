"""The workers of one round of the rendezvous, connected and tested, and the orders that their leader gives them."""

import math
import socket
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from moro_core.checkpoints.identity import Identity
from moro_core.config.settings import ClusterSettings
from moro_core.device.network import resolve
from moro_core.distributed import rendezvous
from moro_core.distributed.membership import Membership, Waiter
from moro_core.distributed.transport import GroupBroken, Transport
from moro_core.errors import BadInput
from moro_core.healing.spikes import LossHistory
from moro_core.run import events
from moro_core.run.faults import AllRestart, Leaving, NeedsRestart
from moro_core.text import counted, duration, first_line

T = TypeVar("T")
_TRIES = 5
_SECONDS_TO_CONNECT, _SECONDS_TO_FORM_A_GROUP = 5.0, 60.0


class TimedOut(GroupBroken):
    """No worker has been at work for the whole of the collective timeout."""


class Version(NamedTuple):
    """Which state of the run a worker's weights and optimizer are."""

    rewinds: int  # how often the run has gone back to a checkpoint
    step: int


class Hello(msgspec.Struct, frozen=True):
    """What a worker tells the others when they form a group."""

    name: str
    rank: int
    host: str
    pid: int
    leads: bool
    version: Version | None  # None: its weights are not the run's
    identity: str  # a checksum of its model, data and mathematics
    kind: str  # workers of one kind round alike
    address: str
    port: int  # for the test of the links

    @property
    def title(self) -> str:
        return f"worker {self.rank} ({self.host}, {self.address})"


class RunShare(msgspec.Struct, tag=True):
    """The order to run a share of these samples."""

    step: int
    samples: list[int]
    training: bool
    scaler: dict[str, Any]
    steered: dict[str, Any]  # the settings that were changed live
    history: LossHistory  # with the leader's checks, for a successor
    step_mean: float = 0.0


class Commit(msgspec.Struct, tag=True):
    """The order to apply the gradient. The step's events go with it, so that a successor can write them."""

    record: list[events.AnyEvent]


class Copy(msgspec.Struct, tag=True):
    """The order to copy one worker's state to others."""

    source: int  # positions in the group
    targets: list[int]
    version: Version
    history: LossHistory


class Regroup(msgspec.Struct, tag=True):
    """The order to go back to the rendezvous, perhaps without one worker."""

    leaving: str = ""  # its name
    ending: events.Ending | None = None


class Call(msgspec.Struct, tag=True):
    """The order to do something to one's shard of the state, such as saving it."""

    procedure: str
    arguments: list[Any]


Order = RunShare | Commit | Copy | Regroup | Call


@dataclass
class ProcessGroup:
    """Connected workers. The first of them leads, or is to."""

    members: list[Hello]
    position: int  # of this worker
    transport: Transport
    needs_every_worker: ClassVar[bool] = False

    def tell(self, order: Order) -> None:
        self.transport.broadcast(msgspec.msgpack.encode(order))

    def hear(self) -> Order:
        order: Order = msgspec.msgpack.decode(self.transport.broadcast(), type=Order)
        return order

    def all_reduce(self, tensors: Sequence[Tensor], note: bytes) -> list[bytes]:
        """Sum tensors over all workers once each has done its share, and return every worker's note."""
        return self.transport.all_reduce(tensors, note)

    def close(self) -> None:
        self.transport.close()


class _DeadLink(NamedTuple):
    message: str = ""
    ends: tuple[str, ...] = ()  # their addresses


@dataclass(kw_only=True)
class Connector:
    """Forms one process group after another for a worker, and watches over the one that stands."""

    membership: Membership
    waiter: Waiter
    identity: Identity
    precision: str
    device: torch.device
    bucket_floats: int  # the most that is worth sending at once
    store_folder: str  # on one machine
    settings: ClusterSettings
    _connected_by: float = math.inf

    @property
    def restarts_all(self) -> bool:
        """Whether the loss of a worker has all the others start again."""
        return self.settings.recovery == "restart" or self.membership.layout.is_torchruns

    @property
    def has_newcomers(self) -> bool:
        return self._rendezvous.attendance().has_newcomers

    def check(self) -> None:
        """Raise `GroupBroken` if a worker of the group has left."""
        if not self._rendezvous.attendance().is_whole:
            raise GroupBroken("a worker has left")
        if time.monotonic() > self._connected_by:  # gloo may hang for good if it is short of memory as it starts
            raise GroupBroken("a connection hangs")

    def wait(self, is_done: Callable[[], object]) -> None:
        """Wait for something that takes all the workers of the group."""
        if not self.waiter.until(is_done, self.check):
            raise TimedOut(f"no worker answered for {duration(self.waiter.timeout)} (cluster.collective_timeout)")

    def form_a_group(
        self,
        version: Version | None,
        meanwhile: Callable[[], object] = lambda: None,
        on_failure: Callable[[str], None] = lambda _: None,
    ) -> ProcessGroup:
        """Go to the rendezvous, and connect to those who come. `version` is that of this worker's state."""
        why = ""
        self.membership.show("joining")
        for _ in range(1 if self.membership.layout.is_torchruns else _TRIES):
            try:
                round_ = self._next_round(meanwhile)
                self._connected_by = time.monotonic() + max(_SECONDS_TO_FORM_A_GROUP, self.waiter.timeout / 4)
                group = self._connect(round_, version)
            except (GroupBroken, dist.DistError) as error:
                on_failure(why := first_line(error).rstrip("."))
            else:
                self.membership.show("training")
                return group
            finally:
                self._connected_by = math.inf
        raise NeedsRestart(f"The workers could not connect: {why}.", weights_intact=True)

    def wins_the_lock(self, *, has_state: bool) -> bool:
        """Wait for the run's lock, or for a newcomer, which may be its holder on the way to the rendezvous."""
        has_won = False

        def is_settled() -> bool:
            nonlocal has_won
            has_won = has_won or self.membership.take_the_lock(has_state=has_state)
            return has_won or self.has_newcomers

        try:
            self.wait(is_settled)
        except TimedOut:
            host, pid = self.membership.read_the_journal().writer
            raise NeedsRestart(f"Process {pid} on {host} is silent, and still holds the run's lock. End it.") from None
        return has_won

    def after_losing_the_leader(self) -> None:
        """Raise if the leader has ended the run, or if all workers have to start again."""
        if self.restarts_all:
            # The leader may be saving, and torchrun would kill it as soon as another worker has ended.
            self.waiter.until(lambda: not self.membership.run.has_writer())
        self.membership.read_the_journal()
        if self.restarts_all:
            raise AllRestart from None

    def refuse_another_identity(self, identity: Identity, group: ProcessGroup) -> None:
        """Compare what the workers have loaded with the leader's, in a group that was formed before they loaded."""
        own = _checksum(identity).encode()
        if own != group.all_reduce([], own)[0]:
            raise _unlike(group.members[0])

    @cached_property
    def _rendezvous(self) -> rendezvous.Rendezvous:
        return rendezvous.for_worker(self.membership, self.store_folder, self.settings.heartbeat_timeout)

    def _next_round(self, meanwhile: Callable[[], object]) -> rendezvous.Round:
        with self.waiter.clock() as has_time:

            def tick() -> None:
                if not has_time():
                    least = counted(self.membership.layout.least_workers, "worker")
                    waited = duration(self.waiter.timeout)
                    raise NeedsRestart(f"The run needs {least}, and has waited {waited} for them.", weights_intact=True)
                meanwhile()

            return self._rendezvous.next_round(tick)

    def _connect(self, round_: rendezvous.Round, version: Version | None) -> ProcessGroup:
        address, exchange = self.membership.address, partial(self._exchange, round_)
        with socket.create_server((address, 0), family=resolve(address)[0], backlog=4096) as listener:
            own = self._hello(version, listener.getsockname()[1])
            members = _leader_first(exchange("hello", own))
            if own.identity != members[0].identity:
                raise _unlike(members[0])
            if (dead_link := max(exchange("links", _dead_link(own, members)))).message:
                raise self._after(dead_link, members)
        position, store, interface = members.index(own), round_.store, self.membership.interface
        transport = Transport(position, len(members), self.device, self.bucket_floats, self.wait)
        with ExitStack() as on_failure:
            on_failure.callback(transport.close)
            transport.connect(store, address, interface)
            group = ProcessGroup(members, position, transport)
            if wrong := max(exchange("sums", _wrong_sum(group, self.device))):
                raise GroupBroken(wrong)
            on_failure.pop_all()
        return group

    def _exchange(self, round_: rendezvous.Round, topic: str, own: T) -> list[T]:
        keys = [f"{topic}/{number}" for number in range(round_.size)]
        round_.store.set(keys[round_.number], msgspec.json.encode(own))
        self.wait(lambda: round_.store.check(keys))
        return [msgspec.json.decode(each, type=type(own)) for each in round_.store.multi_get(keys)]

    def _hello(self, version: Version | None, port: int) -> Hello:
        worker, device = self.membership.worker, self.device
        processor = (torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
        return Hello(
            self.membership.name,
            worker.rank or 0,
            worker.host,
            worker.pid,
            worker.leads,
            version,
            identity=f"{_checksum(self.identity)} {self.precision} {device.type}",
            kind=f"{torch.__version__} {torch.cuda.get_device_name(device) if device.type == 'cuda' else processor}",
            address=self.membership.address,
            port=port,
        )

    def _after(self, dead_link: _DeadLink, members: list[Hello]) -> Exception:
        """Return what a dead link means. A node that has only just come must not take down a run that has begun."""
        settled, address = [each.address for each in members if each.version], self.membership.address
        if (
            address in dead_link.ends
            and address not in settled
            and len(settled) >= self.membership.layout.least_workers
        ):
            return Leaving(f"{dead_link.message[0].upper()}{dead_link.message[1:]}.")
        return GroupBroken(dead_link.message)


def _checksum(identity: Identity) -> str:
    return str(zlib.crc32(msgspec.json.encode(msgspec.structs.replace(identity, model_name=""))))


def _unlike(leader: Hello) -> BadInput:
    problem = f"This node has another model, data, precision or settings than {leader.title}"
    return BadInput(f"{problem}. Give every node the same.")


def _leader_first(members: list[Hello]) -> list[Hello]:
    """Put the leader first. Without one, that is the worker whose state has come furthest."""
    first = max(members, key=lambda each: (each.leads, each.version or (), -each.rank))
    return sorted(members, key=lambda each: (each is not first, each.rank))


def _dead_link(own: Hello, members: list[Hello]) -> _DeadLink:
    """Try to reach one worker at each other address."""
    for other in {each.address: each for each in members if each.address != own.address}.values():
        try:
            socket.create_connection((other.address, other.port), _SECONDS_TO_CONNECT, (own.address, 0)).close()
        except OSError as error:
            problem = f"{own.title} cannot reach {other.title} on port {other.port}: {error.strerror or error}"
            return _DeadLink(f"{problem}. Workers need every TCP port of each other", (own.address, other.address))
    return _DeadLink()


def _wrong_sum(group: ProcessGroup, device: torch.device) -> str:
    """Sum a known tensor over the group, and say whose values have arrived changed."""
    own = (torch.arange(len(group.members), device=device) == group.position).float()
    group.transport.all_reduce([own], b"")
    wrong = [member.title for member, value in zip(group.members, own.tolist(), strict=True) if value != 1]
    return f"the values of {wrong[0]} reach {group.members[group.position].title} changed" if wrong else ""
