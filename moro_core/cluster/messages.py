"""What workers say to each other."""

import time
from typing import Any, NamedTuple

import msgspec

from moro_core.healing.detector import LossHistory
from moro_core.run import events
from moro_core.training.workload import Totals


class Standing(NamedTuple):
    """Which state of the run a worker's weights and optimizer are."""

    rewinds: int
    step: int


class Hello(msgspec.Struct, frozen=True):
    name: str
    rank: int
    host: str
    pid: int
    leads: bool
    standing: Standing | None
    identity: str  # a checksum of its model, data and mathematics
    kind: str  # workers of one kind round alike
    address: str = ""
    port: int = 0  # for the test of the links

    @property
    def title(self) -> str:
        return f"worker {self.rank} ({self.host}, {self.address})"


class Work(msgspec.Struct, tag=True):
    step: int
    samples: list[int]
    learning: bool
    scaler: dict[str, Any]
    steered: dict[str, Any]
    history: LossHistory  # with the leader's checks, for a successor


class Commit(msgspec.Struct, tag=True):
    """The record goes with it, so that a successor can write what the leader could not."""

    record: list[events.AnyEvent]


class Copy(msgspec.Struct, tag=True):
    source: int  # places in the team
    targets: list[int]
    standing: Standing
    history: LossHistory


class Regroup(msgspec.Struct, tag=True):
    leaving: str = ""  # a worker's name
    why: str = ""


Order = Work | Commit | Copy | Regroup


class Share(msgspec.Struct, array_like=True):
    """What a worker adds to the reduction, beside its gradient."""

    fingerprint: int  # of its weights
    totals: Totals
    seconds: float = 0.0
    plan: int = 0  # a checksum
    clamps: dict[int, int] = {}
    touched: list[events.SampleTouched] = []
    untrained: list[int] | None = None  # the weights that have no gradient; None: all
    news: list[events.AnyEvent] = []
    complaint: str = ""  # about its card
    halt: str = ""  # why the run cannot go on


def as_of_now(news: events.Event, step: int) -> events.Event:
    """A follower does not count the steps, and its news is written some time after it has happened."""
    news = msgspec.structs.replace(news, time=time.time())
    return msgspec.structs.replace(news, step=step) if isinstance(news, events.Cooling) else news
