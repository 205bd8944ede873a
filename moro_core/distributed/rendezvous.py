"""Where workers find each other: at torchelastic's rendezvous, or as torchrun has placed them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous import dynamic_rendezvous as elastic
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from moro_core.device.network import resolve
from moro_core.distributed.membership import Membership
from moro_core.run.faults import NeedsRestart

_NEVER = timedelta(days=365)  # moro keeps the time itself
# For events that go nowhere, torch would inspect the stack and every module. That can take longer than a heartbeat.
elastic.get_method_name = lambda depth=2: ""


class Round(NamedTuple):
    store: dist.Store  # of this round alone
    number: int  # of this worker in it
    size: int


class Attendance(NamedTuple):
    is_whole: bool = True
    has_newcomers: bool = False  # who wait to be let in


class Rendezvous(Protocol):
    def next_round(self, meanwhile: Callable[[], None]) -> Round: ...

    def attendance(self) -> Attendance: ...


def for_worker(membership: Membership, silence_seconds: float) -> Rendezvous:
    if membership.layout.is_torchruns:
        return TorchrunRendezvous(membership.launch)
    return ElasticRendezvous(membership, membership.launch, silence_seconds)


class TorchrunRendezvous:
    """There is one round. If a worker is lost, torchrun's agent starts them all again."""

    def __init__(self, launch: str) -> None:
        self._launch = launch

    def next_round(self, meanwhile: Callable[[], None]) -> Round:
        store, rank, size = next(dist.rendezvous("env://"))
        return Round(dist.PrefixStore(f"moro.{self._launch}", store), rank, size)

    def attendance(self) -> Attendance:
        return Attendance()


class ElasticRendezvous:
    """Each worker is one of torchelastic's nodes. This is the only place that uses the internals of its handler."""

    def __init__(self, membership: Membership, launch: str, silence_seconds: float) -> None:
        layout = self._layout = membership.layout
        self._beat_seconds = max(0.5, layout.most_workers / 32)  # each beat rewrites the state of all
        self._attendance, self._asked_at = Attendance(), 0.0
        self._formed: tuple[int, int] | None = None
        timeout = timedelta(seconds=max(5.0, silence_seconds / 3))
        last_call = timedelta(seconds=1 if layout.most_nodes == 1 else 2 + self._beat_seconds)
        settings = elastic.RendezvousSettings(
            launch,
            layout.least_workers,
            layout.most_workers,
            elastic.RendezvousTimeout(join=_NEVER, last_call=last_call),
            keep_alive_interval=timedelta(seconds=self._beat_seconds),
            keep_alive_max_attempt=max(4, math.ceil(silence_seconds / self._beat_seconds)),
        )
        with self._in_reach():
            store = dist.TCPStore(resolve(layout.host)[1], layout.port, timeout=timeout, wait_for_workers=False)
            backend = C10dRendezvousBackend(store.clone(), launch)  # a client serves one call at a time
        self._roll = _Roll(backend, settings, membership.members.is_alive)
        node = elastic._NodeDesc(membership.name, membership.worker.pid, 0)
        self._handler = _Handler(node, settings, backend.name, store, self._roll)

    def next_round(self, meanwhile: Callable[[], None]) -> Round:
        def nap(seconds: object) -> None:
            meanwhile()
            time.sleep(self._beat_seconds / 8)

        # The handler would sleep a second between looks, deaf to a stop and with no sign of life.
        usual, elastic._delay = elastic._delay, nap  # type: ignore[attr-defined]
        try:
            with self._in_reach():
                info = self._handler.next_rendezvous()
        finally:
            elastic._delay = usual  # type: ignore[attr-defined]
        self._formed, self._attendance = (self._roll.state.round, info.world_size), Attendance()
        return Round(info.store, info.rank, info.world_size)

    def attendance(self) -> Attendance:
        if time.monotonic() - self._asked_at >= self._beat_seconds / 4:
            with self._in_reach():
                newcomers, state = self._handler.num_nodes_waiting(), self._roll.state
            self._attendance = Attendance((state.round, len(state.participants)) == self._formed, newcomers > 0)
            self._asked_at = time.monotonic()
        return self._attendance

    @contextmanager
    def _in_reach(self) -> Iterator[None]:
        try:
            yield
        except (RendezvousError, dist.DistError):
            raise NeedsRestart(f"The store at {self._layout.endpoint} is out of reach.", weights_intact=True) from None


class _Roll(elastic._BackendRendezvousStateHolder):
    """A worker whose process has ended need not be waited for, so the silence that is put up with can be long."""

    def __init__(self, backend: Any, settings: Any, is_alive: Callable[[str], bool]) -> None:
        super().__init__(backend, settings, cache_duration=0)
        self._is_alive = is_alive

    def _sanitize(self) -> None:
        due = datetime.now(UTC) - self._settings.keep_alive_interval * 1.5
        for node, heard in self.state.last_heartbeats.items():
            if heard < due and not self._is_alive(node.addr):
                self.state.last_heartbeats[node] = due - _NEVER
        super()._sanitize()


class _Handler(elastic.DynamicRendezvousHandler):
    def __init__(self, node: Any, settings: Any, backend: str, store: Any, roll: _Roll) -> None:
        super().__init__(node, settings, backend, store, roll)
        # Or the first worker would open a second store, on every interface, and the others would wait for it.
        self._shared_tcp_store_server, self._bootstrap_store_info = store, RendezvousStoreInfo(store.host, store.port)
