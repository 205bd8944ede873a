"""The files of a run, and the lock that says whether a trainer holds it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from moro_core.errors import BadInput
from moro_core.files import FollowedFolder, is_locked, set_aside, try_lock
from moro_core.text import did_you_mean

START = ".step-000000.kept"  # among the checkpoints: that of step 0, once it has been pruned
_LOCK_TIMEOUT_SECONDS = 1.0


class _Inside:
    """A path in a run directory, wherever that is now."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, run: "RunDirectory", _: type) -> Path:
        return run.path / self._name


class RunDirectory:
    config = _Inside("config.toml")
    events = _Inside("events.jsonl")
    log = _Inside("train.log")
    ledger = _Inside("lineage.jsonl")
    healing_state = _Inside("healing.json")
    crash_report = _Inside("crash.txt")
    stacks = _Inside("stacks.txt")
    output = _Inside("output.log")
    checkpoints = _Inside("checkpoints")
    tensorboard = _Inside("tensorboard")
    trackers = _Inside("trackers")
    answers = _Inside("answers")
    evaluations = _Inside("evaluations")
    sample_losses = _Inside("sample-losses/losses.bin")
    sample_sources = _Inside("sample-losses/sources.json")
    final = _Inside("final")
    best = _Inside("best")
    control = _Inside("control")
    mailbox = _Inside("control/commands")
    heartbeat = _Inside("control/heartbeat")
    members = _Inside("control/members")
    _lock = _Inside("control/lock")

    def __init__(self, path: Path) -> None:
        self._path = path
        self._control: FollowedFolder | None = None
        self._refuge: Path | None = None

    @property
    def path(self) -> Path:
        """Where the run is. While it is `followed`, that is never another run which has taken its name."""
        if control := self._control:
            found = control.find()
            if found is None and self._refuge is None:  # each of the run's processes comes to the same name
                self._refuge = self._path.with_name(f"{self._path.name}-recovered-{control.inode}")
            self._path = self._refuge or (found.parent if found else self._path)
        return self._path

    @property
    def name(self) -> str:
        return self.path.resolve().name

    @property
    def was_deleted(self) -> bool:
        """Whether the directory was deleted while `followed`. `path` is then a new folder, for what can be saved."""
        return self.path == self._refuge

    @contextmanager
    def followed(self) -> Iterator[None]:
        """Keep track of the directory, for a process that writes to it."""
        if self._control:
            yield
            return
        with self._refusing_if_unwritable():
            self.control.mkdir(parents=True, exist_ok=True)
            control = self._control = FollowedFolder(self.control)
        try:
            yield
        finally:
            self._path, self._control = self.path, None
            control.close()

    @classmethod
    def find(cls, name: str) -> "RunDirectory":
        """Find an existing run, by its path or by its name under ./runs."""
        runs = Path("runs")
        for candidate in (cls(Path(name).expanduser()), cls(runs / name)):
            if candidate.events.is_file():
                return candidate
        known = sorted(events.parent.name for events in runs.glob("*/events.jsonl"))
        hint = did_you_mean(Path(name).name, known) or (f" Runs here: {', '.join(known)}." if known else "")
        raise BadInput(f"{name} is not a run: it holds no events.jsonl.{hint}")

    @classmethod
    def all_here(cls) -> list["RunDirectory"]:
        """Return the runs in and just below the working directory, the latest first."""
        journals = {path for pattern in ("runs/*/", "*/", "") for path in Path().glob(f"{pattern}events.jsonl")}
        runs = [
            cls(path.parent)
            for path in journals
            if (path.parent / "control").is_dir() or (path.parent / "config.toml").is_file()
        ]
        return sorted(runs, key=lambda run: -run.events.stat().st_mtime)

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Hold the run as its one trainer. The kernel lets go when every process with the descriptor has died."""
        with self._refusing_if_unwritable():
            self.control.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        with lock, self.followed():
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS  # a viewer's probe holds it for a moment
            while not try_lock(lock.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    self.refuse_if_taken()
                time.sleep(0.05)
            if self.has_members():
                self.refuse_if_taken()
            yield lock.fileno()

    def lock_if_free(self) -> IO[str] | None:
        """Take the run's lock if it is free. Of several workers, its holder writes the journal and the checkpoints."""
        lock = self._lock.open("a")
        if try_lock(lock.fileno(), fcntl.LOCK_EX):
            return lock
        lock.close()
        return None

    def refuse_if_taken(self, more: str = "") -> None:
        if self.has_trainer():
            raise BadInput(
                f"{self.path} is being trained by another process. {more}"
                f"Watch it with `moro-tui attach {self.path}`, or choose another --run-dir."
            )

    def refuse_if_foreign(self) -> None:
        if os.path.exists(self.events) or os.path.exists(self.control):  # noqa: PTH110 (never raises)
            return
        if taken := next(filter(os.path.lexists, (self.config, self.final, self.best, self.log)), None):
            raise BadInput(
                f"{self.path} is not a run, and its {taken.name} would be replaced. Choose another --run-dir."
            )

    def has_trainer(self) -> bool:
        return self.has_writer() or self.has_members()

    def has_writer(self) -> bool:
        return is_locked(self._lock)

    def has_members(self) -> bool:
        return any(map(is_locked, self.members.glob("*")))

    def start_over(self, *, with_results: bool = True) -> Path | None:
        """Move the earlier run into a run directory of its own, and say where. A script's results are its own."""
        parts = (self.config, self.events, self.log, self.ledger, self.healing_state, self.crash_report)
        if not with_results and not self.events.exists():
            return None
        results = (self.tensorboard, self.trackers, self.answers, self.evaluations, self.final, self.best)
        folders = (self.checkpoints, self.sample_losses.parent)
        return set_aside((*parts, *folders, *(results if with_results else ())), self.path)

    @contextmanager
    def _refusing_if_unwritable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(f"Cannot write to {self.path}: {error.strerror}. Choose another --run-dir.") from None
