"""The processes of a run that has several. Each holds a locked file, so the kernel tells who is alive.

A worker's file holds its last heartbeat. A node's holds the launch that it belongs to. A rank's is empty.
"""

import fcntl
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec

from moro_core.errors import BadInput
from moro_core.files import is_locked, try_lock
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import Beat, WorkerStatus, read_beat


class Launch(msgspec.Struct):
    """Lasts for as long as one of its nodes does."""

    flags: str
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])


class Member(NamedTuple):
    name: str
    beat: Beat
    status: WorkerStatus
    is_alive: bool


class Members:
    def __init__(self, run: RunDirectory) -> None:
        self._run = run

    @staticmethod
    def new_name() -> str:
        return f"worker-{uuid.uuid4().hex[:12]}"

    def path_of(self, name: str) -> Path:
        return self._run.members / name

    @contextmanager
    def node(self, flags: str, *, may_join: bool = True) -> Iterator[Launch]:
        """Belong to the launch that is training the run, or begin one."""
        path = self.path_of(f"node-{uuid.uuid4().hex[:12]}")
        try:
            self._run.members.mkdir(parents=True, exist_ok=True)
            with (self._run.control / "door").open("a") as door:
                fcntl.flock(door, fcntl.LOCK_EX)
                launch = (may_join and self._launch_to_join(flags)) or self._new_launch(flags)
                file = self._hold(path)
                file.write(msgspec.json.encode(launch))
                os.fsync(file.fileno())
        except OSError as error:
            raise BadInput(f"Cannot write to {self._run.path}: {error.strerror}. Choose another --run-dir.") from None
        with file:
            try:
                yield launch
            finally:
                path.unlink(missing_ok=True)

    def launch(self) -> Launch | None:
        for path in filter(is_locked, self._run.members.glob("node-*")):
            with suppress(OSError, msgspec.DecodeError):
                return msgspec.json.decode(path.read_bytes(), type=Launch)
        return None

    def enlist(self, name: str) -> IO[bytes]:
        """Register a worker, which counts as alive until it closes the returned file, or dies."""
        return self._hold(self.path_of(name))

    def take_a_rank(self, ranks: Iterable[int]) -> tuple[int, IO[str]] | None:
        """Take the first of `ranks` that nobody holds."""
        for rank in ranks:
            file = self._rank_file(rank).open("a")
            if try_lock(file.fileno(), fcntl.LOCK_EX):
                return rank, file
            file.close()
        return None

    def was_ever_taken(self, rank: int) -> bool:
        return self._rank_file(rank).exists()

    def agree_on_least_shards(self, own: int) -> int:
        """Return the launch's `Layout.least_shards`. Budgets differ and change, so the first worker to ask decides."""
        with (self._run.control / "door").open("a") as door:
            fcntl.flock(door, fcntl.LOCK_EX)
            if (agreed := self.least_shards()) is None:
                self.path_of(f"shards-{own}").touch()
        return own if agreed is None else agreed

    def least_shards(self) -> int | None:
        return next((int(path.name.removeprefix("shards-")) for path in self._run.members.glob("shards-*")), None)

    def is_alive(self, name: str) -> bool:
        return is_locked(self.path_of(name))

    def all(self) -> list[Member]:
        """Return all workers, living or dead, by rank and with the spares last."""
        beats = ((path.name, read_beat(path)) for path in self._run.members.glob("worker-*"))
        found = [Member(name, beat, beat.status, self.is_alive(name)) for name, beat in beats if beat and beat.status]
        return sorted(
            found, key=lambda each: (each.status.worker.rank is None, each.status.worker.rank or 0, each.name)
        )

    def living(self) -> list[Member]:
        return [member for member in self.all() if member.is_alive]

    def workers(self) -> list[events.Worker]:
        return [
            msgspec.structs.replace(
                each.status.worker,
                heard=each.beat.time,
                state="hung" if each.beat.is_overdue else each.status.worker.state,
            )
            for each in self.living()
        ]

    def note_ending(self, name: str, ending: events.Ending) -> None:
        """Leave a supervisor's word on how its worker ended, for whichever worker writes the journal."""
        if (beat := read_beat(self.path_of(name))) and beat.status:
            beat.status.ending = ending
            with suppress(OSError), self.path_of(name).open("r+b") as file:
                file.write(beat.encode())

    def forget(self, name: str) -> None:
        with suppress(OSError):
            self.path_of(name).unlink()

    def _rank_file(self, rank: int) -> Path:
        return self.path_of(f"rank-{rank}")

    def _launch_to_join(self, flags: str) -> Launch | None:
        if (launch := self.launch()) and launch.flags != flags:
            self._run.refuse_if_taken(f"It was launched with {launch.flags}, and a node joins with the same. ")
        return launch

    def _new_launch(self, flags: str) -> Launch:
        self._run.refuse_if_taken()
        for path in self._run.members.iterdir():
            self.forget(path.name)
        return Launch(flags)

    def _hold(self, path: Path) -> IO[bytes]:
        file = path.open("wb", buffering=0)
        fcntl.flock(file, fcntl.LOCK_EX)
        return file
