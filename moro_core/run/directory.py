"""The files of a run, and the lock that says whether a trainer holds it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from moro_core.errors import BadInput
from moro_core.files import is_locked, set_aside, try_lock
from moro_core.text import did_you_mean

_LOCK_PATIENCE_SECONDS = 1.0


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.toml"
        self.events = path / "events.jsonl"
        self.log = path / "train.log"
        self.ledger = path / "lineage.jsonl"
        self.lessons = path / "healing.json"
        self.crash_report = path / "crash.txt"
        self.stacks = path / "stacks.txt"
        self.output = path / "output.log"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"
        self.final = path / "final"
        self.control = path / "control"
        self.mailbox = self.control / "commands"
        self.heartbeat = self.control / "heartbeat"
        self.members = self.control / "members"
        self._lock = self.control / "lock"

    @classmethod
    def find(cls, name: str) -> "RunDirectory":
        """An existing run, by its path or by its name under ./runs."""
        runs = Path("runs")
        for candidate in (cls(Path(name).expanduser()), cls(runs / name)):
            if candidate.events.is_file():
                return candidate
        known = sorted(events.parent.name for events in runs.glob("*/events.jsonl"))
        hint = did_you_mean(Path(name).name, known) or (f" Runs here: {', '.join(known)}." if known else "")
        raise BadInput(f"{name} is not a run: it holds no events.jsonl.{hint}")

    @classmethod
    def all_here(cls) -> list["RunDirectory"]:
        """In and just below the working directory, the latest first."""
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
        try:
            self.control.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise BadInput(f"Cannot write to {self.path}: {error.strerror}. Choose another --run-dir.") from None
        with lock:
            deadline = time.monotonic() + _LOCK_PATIENCE_SECONDS  # a viewer's probe holds it for a moment
            while not try_lock(lock.fileno(), fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    self.refuse_if_taken()
                time.sleep(0.05)
            if self.has_members():
                self.refuse_if_taken()
            yield lock.fileno()

    def lock_if_free(self) -> IO[str] | None:
        """For one of several workers: whoever holds this writes the journal and the checkpoints."""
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
        if taken := next((path for path in (self.config, self.final, self.log) if os.path.lexists(path)), None):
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
        parts = (self.config, self.events, self.log, self.ledger, self.lessons, self.crash_report)
        if not with_results and not self.events.exists():
            return None
        return set_aside((*parts, self.checkpoints, *(self.tensorboard, self.final) * with_results), self.path)
