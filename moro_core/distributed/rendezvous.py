"""Where workers find each other: at torchelastic's rendezvous, or as torchrun has placed them.

This is the only module that uses private names of torchelastic. Its agent is not used, because that answers any change
by restarting every worker, which loses the state that the survivors hold.
"""

import fcntl
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousStoreInfo, dynamic_rendezvous
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend

from moro_core.device.network import resolve
from moro_core.distributed.membership import Membership
from moro_core.errors import BadInput
from moro_core.files import try_lock
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import NeedsRestart

elastic: Any = dynamic_rendezvous
_PRIVATE_NAMES = ("_NodeDesc", "_delay", "_BackendRendezvousStateHolder")
_PRIVATE_MEMBERS = ("_sanitize", "_shared_tcp_store_server", "_bootstrap_store_info")  # of its holder and its handler
_NEVER = timedelta(days=365)  # moro keeps the time itself


class Round(NamedTuple):
    """The workers that have come to the rendezvous together."""

    store: dist.Store  # of this round alone
    number: int  # of this worker in it
    size: int


class Attendance(NamedTuple):
    """What has changed since the last round."""

    is_whole: bool = True
    has_newcomers: bool = False  # who wait to be let in


class Rendezvous(Protocol):
    def next_round(self, meanwhile: Callable[[], None]) -> Round:
        """Leave the last round and wait for the next, calling `meanwhile` often."""

    def attendance(self) -> Attendance: ...


def for_worker(membership: Membership, store_folder: str, heartbeat_timeout: float) -> Rendezvous:
    if membership.layout.is_torchruns:
        return _Torchrun(membership.launch)
    return _Elastic(membership, store_folder, heartbeat_timeout)


def require_torchelastic() -> None:
    """Refuse a version of torch that lacks what moro uses of torchelastic."""
    missing = [name for name in _PRIVATE_NAMES if not hasattr(elastic, name)]
    if not missing:
        known = {
            *dir(elastic._BackendRendezvousStateHolder),
            *elastic.DynamicRendezvousHandler.__init__.__code__.co_names,
        }
        missing = [name for name in _PRIVATE_MEMBERS if name not in known]
    if missing:
        raise BadInput(
            f"`moro launch` cannot run several workers on torch {torch.__version__}, whose torchelastic lacks "
            f"{missing[0]}. Upgrade moro, or start the workers with `torchrun -m moro_core train`."
        )


def serve_store(run: RunDirectory, address: str, port: int, listener: int) -> None:
    """Run torch's TCP store until the run has no members. Without a bound socket it would listen on all interfaces."""
    store = dist.TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener)
    while run.has_members():
        time.sleep(0.25)
    del store


class _Torchrun:
    """The one round that torchrun has formed. If a worker is lost, its agent starts them all again."""

    def __init__(self, launch: str) -> None:
        self._launch = launch

    def next_round(self, meanwhile: Callable[[], None]) -> Round:
        store, rank, size = next(dist.rendezvous("env://"))
        return Round(dist.PrefixStore(f"moro.{self._launch}", store), rank, size)

    def attendance(self) -> Attendance:
        return Attendance()


class _Elastic:
    """torchelastic's rendezvous, with each worker as one of its nodes."""

    def __init__(self, membership: Membership, store_folder: str, heartbeat_timeout: float) -> None:
        layout = self._layout = membership.layout
        self._folder = store_folder
        self._beat_seconds = max(0.5, layout.most_workers / 32)  # each beat rewrites the state of all
        self._attendance, self._asked_at = Attendance(), 0.0
        self._formed: tuple[int, int] | None = None
        last_call = timedelta(seconds=1 if layout.most_nodes == 1 else 2 + self._beat_seconds)
        settings = elastic.RendezvousSettings(
            membership.launch,
            layout.least_workers,
            layout.most_workers,
            elastic.RendezvousTimeout(join=_NEVER, last_call=last_call),
            keep_alive_interval=timedelta(seconds=self._beat_seconds),
            keep_alive_max_attempt=max(4, math.ceil(heartbeat_timeout / self._beat_seconds)),
        )
        backend: Any
        if store_folder:
            store = dist.FileStore(f"{store_folder}/store")
            backend = _FileBackend(Path(store_folder, "state"), membership.beat)
        else:
            with self._in_reach():
                timeout = timedelta(seconds=max(5.0, heartbeat_timeout / 3))
                store = dist.TCPStore(resolve(layout.host)[1], layout.port, timeout=timeout, wait_for_workers=False)
                backend = C10dRendezvousBackend(store.clone(), membership.launch)  # a client serves one call at a time
        # For events that go nowhere, torch would inspect the stack, which can take longer than a heartbeat.
        elastic.get_method_name = lambda depth=2: ""
        self._holder = _state_holder(backend, settings, membership.members.is_alive)
        node = elastic._NodeDesc(membership.name, membership.worker.pid, 0)
        self._handler = elastic.DynamicRendezvousHandler(node, settings, backend.name, store, self._holder)
        # Or the first worker would open a second store, on every interface, and the others would wait for it.
        vars(self._handler).update(_shared_tcp_store_server=store, _bootstrap_store_info=RendezvousStoreInfo("", 0))

    def next_round(self, meanwhile: Callable[[], None]) -> Round:
        def nap(seconds: object) -> None:
            meanwhile()
            time.sleep(self._beat_seconds / 8)

        # The handler would sleep a second between looks, deaf to a stop and with no sign of life.
        usual, elastic._delay = elastic._delay, nap
        try:
            with self._in_reach():
                info = self._handler.next_rendezvous()
        finally:
            elastic._delay = usual
        self._formed, self._attendance = (self._holder.state.round, info.world_size), Attendance()
        # Each round has a file of its own, so one that a killed worker has left torn spoils no other.
        store = dist.FileStore(f"{self._folder}/round-{self._formed[0]}") if self._folder else info.store
        return Round(store, info.rank, info.world_size)

    def attendance(self) -> Attendance:
        if time.monotonic() - self._asked_at >= self._beat_seconds / 4:
            with self._in_reach():
                waiting, state = self._handler.num_nodes_waiting(), self._holder.state
            self._attendance = Attendance((state.round, len(state.participants)) == self._formed, waiting > 0)
            self._asked_at = time.monotonic()
        return self._attendance

    @contextmanager
    def _in_reach(self) -> Iterator[None]:
        try:
            yield
        except (RendezvousError, dist.DistError):
            where = f" at {self._layout.endpoint}" if self._layout.port else ""
            raise NeedsRestart(f"The store{where} is out of reach.", weights_intact=True) from None


def _state_holder(backend: Any, settings: Any, is_alive: Callable[[str], bool]) -> Any:
    """Return a holder of the rendezvous' state that drops a worker as soon as its process has ended."""

    class StateHolder(elastic._BackendRendezvousStateHolder):  # type: ignore[misc]
        def _sanitize(self) -> None:
            due = datetime.now(UTC) - settings.keep_alive_interval * 1.5
            for node, heard in self.state.last_heartbeats.items():
                if heard < due and not is_alive(node.addr):
                    self.state.last_heartbeats[node] = due - _NEVER
            super()._sanitize()

    return StateHolder(backend, settings, cache_duration=0)


class _FileBackend:
    """The rendezvous' state in one file, which is overwritten. torch's FileStore would grow with every heartbeat."""

    name = "file"

    def __init__(self, path: Path, beat: Callable[[], None]) -> None:
        self._path, self._beat = path, beat
        path.touch()

    def get_state(self) -> tuple[bytes, bytes] | None:
        """Return the state, and the token that `set_state` needs. That is the state itself."""
        with self._locked() as file:
            state = file.read()
        return (state, state) if state else None

    def set_state(self, state: bytes, token: bytes | None = None) -> tuple[bytes, bytes, bool]:
        """Replace the state unless it has changed since `token`. Return the state now, and whether it was replaced."""
        with self._locked() as file:
            if (current := file.read()) != (token or b""):
                return current, current, False
            file.seek(0)
            file.write(state)
            file.truncate()  # a worker that dies before this leaves a tail, which unpickling ignores
        return state, state, True

    @contextmanager
    def _locked(self) -> Iterator[IO[bytes]]:
        with self._path.open("r+b", buffering=0) as file:
            # If its holder is frozen, the supervisor must find that one silent, and not those who wait for it.
            while not try_lock(file.fileno(), fcntl.LOCK_EX):
                if not threading.current_thread().name.startswith("RendezvousKeepAlive"):  # that outlives a hang
                    self._beat()
                time.sleep(0.002)
            yield file
