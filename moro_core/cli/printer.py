"""Log lines to the terminal, from a thread of their own: a reader that stalls must not stall the trainer."""

import os
import queue
import sys
import threading
from typing import TextIO

from moro_core.run import events

_LINES_KEPT = 10_000


class Printer:
    def __init__(self) -> None:
        self._texts: queue.SimpleQueue[tuple[TextIO, str] | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="moro-printer", daemon=True)
        self._thread.start()

    def __call__(self, event: events.Event, line: str | None) -> None:
        if isinstance(event, events.Loading) and event.total and sys.stdout.isatty():
            self._texts.put((sys.stdout, f"{event.done / event.total:4.0%}\r"))
        if not line:
            return
        if self._texts.qsize() >= _LINES_KEPT and not isinstance(event, events.Finished):
            self._dropped += 1
            return
        if self._dropped:
            self._texts.put((sys.stdout, f"[INFO] {self._dropped:,} lines were not read in time; see train.log\n"))
            self._dropped = 0
        failed = isinstance(event, events.Finished) and event.status in {"crashed", "gave_up"}
        self._texts.put((sys.stderr if failed else sys.stdout, f"{line}\n"))

    def close(self) -> None:
        self._texts.put(None)
        self._thread.join()

    def _write(self) -> None:
        while item := self._texts.get():
            stream, text = item
            try:
                stream.write(text)
                stream.flush()
            except OSError:  # nobody reads any more
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
