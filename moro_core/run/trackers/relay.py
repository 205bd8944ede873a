"""The process that hands a run's journal to a tracker. It goes on where the last one left off, so no step is lost."""

import fcntl
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from moro_core.files import write_atomically
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader, recorded_state
from moro_core.run.trackers.clients import Client, Mlflow, Point, Wandb
from moro_core.run.trackers.curves import points_of
from moro_core.text import first_line, printable, without_urls

_CLIENTS: dict[str, Callable[[dict[str, Any], str | None], Client]] = {"wandb": Wandb, "mlflow": Mlflow}
_SECONDS_BETWEEN_READS, _SECONDS_BETWEEN_TRIES, _SECONDS_AFTER_THE_TRAINER = 2.0, 30.0, 180.0
_SECRET = re.compile("KEY|TOKEN|PASSWORD|SECRET")


class Bookmark(msgspec.Struct):
    """The tracker's id of a run, and how many bytes of the journal it has been given."""

    id: str | None = None
    offset: int = 0


class Relay:
    def __init__(self, name: str, run: RunDirectory) -> None:
        self._name, self._run = name, run
        self._client: Client | None = None
        self._ending: events.Finished | None = None
        self._bookmark, self._journal = Bookmark(), RunReader(run)
        self._journal.was_started_over()  # from now on, that can be told
        with suppress(OSError, msgspec.DecodeError):
            self._bookmark = msgspec.json.decode(self._file.read_bytes(), type=Bookmark)

    def follow(self, trainer_is_gone: threading.Event, complain: Callable[[str], None]) -> None:
        """Send each new event until the trainer has gone. After a failure, try again from the same event."""
        has_complained = False
        while not self._journal.was_started_over():
            is_last, pause = trainer_is_gone.is_set(), _SECONDS_BETWEEN_READS
            try:
                client = self._catch_up()
                if is_last:
                    client.finish(self._ending)
            except Exception as error:  # a client may raise anything
                if not has_complained:
                    fix = f" If its run is gone, delete {self._file}" if self._bookmark.id and not self._client else ""
                    complain(f"Reporting to {self._name} fails, and is tried again: {_without_secrets(error)}.{fix}")
                has_complained, pause = True, _SECONDS_BETWEEN_TRIES
            if is_last:
                return
            trainer_is_gone.wait(pause)

    def _catch_up(self) -> Client:
        if not self._client:
            settings = recorded_state(self._run).settings
            settings.pop("dataset.system_prompt", None)  # it is the user's text
            self._client = _CLIENTS[self._name](settings, self._bookmark.id)
            self._mark(Bookmark(self._client.id, self._bookmark.offset))
        self._journal.offset = self._bookmark.offset
        for chunk in self._journal.new_chunks():
            if points := [Point(event.time, *found) for event in chunk if (found := points_of(event))]:
                self._client.log(points)
            for event in chunk:
                if isinstance(event, events.Started | events.Finished):
                    self._ending = event if isinstance(event, events.Finished) else None
            self._mark(Bookmark(self._client.id, self._journal.offset))
        return self._client

    def _mark(self, bookmark: Bookmark) -> None:
        self._bookmark = bookmark
        if not self._journal.was_started_over():
            with suppress(OSError):  # on a full disk, a later relay sends some points twice
                write_atomically(self._file, msgspec.json.encode(bookmark))

    @property
    def _file(self) -> Path:
        return self._run.trackers / f"{self._name}.json"


def _without_secrets(error: Exception) -> str:
    """Return an error's first line for the journal, less any key or password that it quotes."""
    line = first_line(error)
    for secret in (value for name, value in os.environ.items() if _SECRET.search(name) and len(value) > 3):
        line = line.replace(secret, "...")
    return printable(re.sub(r"[\w-]{32,}", "...", without_urls(line)))[:300].rstrip(".")


def _end_some_time_after_the_trainer(trainer_is_gone: threading.Event) -> None:
    os.read(0, 1)
    trainer_is_gone.set()
    time.sleep(_SECONDS_AFTER_THE_TRAINER)
    os.killpg(os.getpid(), signal.SIGKILL)  # with any helper that the client has started


def main(name: str, path: str) -> None:
    complaints = os.dup(1)
    os.dup2(2, 1)  # clients print, too

    def complain(message: str) -> None:
        with suppress(OSError):
            os.write(complaints, f"{message}\n".encode())

    run, trainer_is_gone = RunDirectory(Path(path)), threading.Event()
    threading.Thread(target=_end_some_time_after_the_trainer, args=[trainer_is_gone], daemon=True).start()
    run.trackers.mkdir(exist_ok=True)
    with run.followed(), (run.trackers / f"{name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the relay of the last trainer may still be catching up
        Relay(name, run).follow(trainer_is_gone, complain)


if __name__ == "__main__":
    main(*sys.argv[1:])
