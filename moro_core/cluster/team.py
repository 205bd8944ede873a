"""The workers of one round of the meeting, connected and tested. The one that is to lead comes first."""

import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import torch
import torch.distributed as dist

from moro_core.cluster.faults import Broken, TimedOut
from moro_core.cluster.group import Group
from moro_core.cluster.meeting import Meeting, Round
from moro_core.cluster.messages import Hello, Order
from moro_core.cluster.patience import Patience
from moro_core.cluster.presence import Presence
from moro_core.device.network import resolve
from moro_core.errors import BadInput
from moro_core.run.faults import Leaving, NeedsRestart
from moro_core.text import counted, duration, first_line
from moro_core.training.trainee import Trainee

_TRIES = 5
_SECONDS_TO_CONNECT = 5.0


class Team:
    def __init__(self, meeting: Meeting, patience: Patience) -> None:
        self._meeting, self._patience = meeting, patience
        self.members: list[Hello] = []
        self.place = 0
        self.group: Group

    @classmethod
    def gather(
        cls,
        meeting: Meeting,
        presence: Presence,
        trainee: Trainee[Any],
        hello: Hello,
        meanwhile: Callable[[], None] = lambda: None,
        on_failure: Callable[[str], None] = lambda _: None,
    ) -> "Team":
        patience, why = Patience(presence, trainee.surroundings), ""
        presence.show("joining")
        for _ in range(1 if presence.layout.is_torchruns else _TRIES):
            team = cls(meeting, patience)
            try:
                team._form(_next_round(meeting, presence, patience, meanwhile), presence, trainee, hello)
            except (Broken, dist.DistError) as error:
                team.close()
                on_failure(why := first_line(error).rstrip("."))
            else:
                presence.show("training")
                return team
        raise NeedsRestart(f"The workers could not connect: {why}.", weights_intact=True)

    @property
    def has_callers(self) -> bool:
        return self._meeting.attendance().has_callers

    def check(self) -> None:
        if not self._meeting.attendance().is_whole:
            raise Broken("a worker has left")

    def wait(self, is_done: Callable[[], object]) -> None:
        if not self._patience.until(is_done, self.check):
            raise TimedOut(f"no worker answered for {duration(self._patience.seconds)} (cluster.collective_timeout)")

    def tell(self, order: Order) -> None:
        self.group.broadcast(msgspec.msgpack.encode(order))

    def tell_without_a_stop(self, order: Order) -> None:
        with self._patience.without_a_stop():
            self.tell(order)

    def hear(self) -> Order:
        order: Order = msgspec.msgpack.decode(self.group.broadcast(), type=Order)
        return order

    def close(self) -> None:
        with suppress(AttributeError):  # it never got that far
            self.group.close()

    def _form(self, round_: Round, presence: Presence, trainee: Trainee[Any], hello: Hello) -> None:
        with socket.create_server((presence.address, 0), family=resolve(presence.address)[0], backlog=4096) as door:
            hello = msgspec.structs.replace(hello, address=presence.address, port=door.getsockname()[1])
            said = self._exchange(round_, "hello", msgspec.json.encode(hello))
            self.members = _in_order([msgspec.json.decode(each, type=Hello) for each in said])
            self.place = self.members.index(hello)
            if hello.identity != self.members[0].identity:
                raise BadInput(
                    f"This node has another model, data, precision or settings than {self.members[0].title}. "
                    "Give every node the same."
                )
            if dead_link := max(self._exchange(round_, "links", self._dead_link(hello).encode())).decode():
                raise self._after(dead_link, presence)
        device = trainee.surroundings.budget.memory.device
        floats = sum(weight.numel() for weight in trainee.learner.weights.values())
        self.group = Group(self.place, len(self.members), device, floats, self.wait)
        self.group.connect(round_.store, presence.address, presence.interface)
        if wrong := max(self._exchange(round_, "sums", self._wrong_sum(device).encode())):
            raise Broken(wrong.decode())

    def _after(self, dead_link: str, presence: Presence) -> Exception:
        """A node that has only just come must not take down a run that can do without it."""
        settled = [each.address for each in self.members if each.standing]
        is_to_blame = f", {presence.address})" in dead_link and presence.address not in settled
        if is_to_blame and len(settled) >= presence.layout.least_workers:
            return Leaving(f"{dead_link[0].upper()}{dead_link[1:]}.")
        return Broken(dead_link)

    def _exchange(self, round_: Round, topic: str, content: bytes) -> list[bytes]:
        keys = [f"{topic}/{number}" for number in range(round_.size)]
        round_.store.set(keys[round_.number], content)
        self.wait(lambda: round_.store.check(keys))
        return list(round_.store.multi_get(keys))

    def _dead_link(self, own: Hello) -> str:
        """Tries one worker at each other address."""
        for other in {each.address: each for each in self.members if each.address != own.address}.values():
            try:
                socket.create_connection((other.address, other.port), _SECONDS_TO_CONNECT, (own.address, 0)).close()
            except OSError as error:
                return (
                    f"{own.title} cannot reach {other.title} on port {other.port}: {error.strerror or error}. "
                    "Workers need every TCP port of each other"
                )
        return ""

    def _wrong_sum(self, device: torch.device) -> str:
        size = len(self.members)
        own = (torch.arange(size, device=device) == self.place).float()
        self.group.reduce([own], b"")
        if wrong := [self.members[place].title for place, value in enumerate(own.tolist()) if value != 1]:
            return f"the values of {wrong[0]} reach {self.members[self.place].title} changed"
        return ""


def _in_order(members: list[Hello]) -> list[Hello]:
    """The writer goes on leading. Without one, it is whoever has come furthest."""
    first = max(members, key=lambda each: (each.leads, each.standing or (), -each.rank))
    return sorted(members, key=lambda each: (each is not first, each.rank))


def _next_round(meeting: Meeting, presence: Presence, patience: Patience, meanwhile: Callable[[], None]) -> Round:
    with patience.clock() as has_time:

        def tick() -> None:
            if not has_time():
                least, waited = counted(presence.layout.least_workers, "worker"), duration(patience.seconds)
                raise NeedsRestart(f"The run needs {least}, and has waited {waited} for them.", weights_intact=True)
            meanwhile()

        return meeting.next_round(tick)
