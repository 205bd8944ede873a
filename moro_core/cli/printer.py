"""Log lines to the terminal, from a thread of their own: a reader that stalls must not stall the trainer."""

import os
import queue
import sys
import threading
from typing import TextIO

from moro_core.run import events
from moro_core.run.progress import Progress
from moro_core.text import printable

_LINES_KEPT = 10_000
_BAR_WIDTH, _CLEAR_LINE = 24, "\x1b[K"


class Printer:
    def __init__(self, log: TextIO | None = None) -> None:
        """Log lines go to `log`, or else to stdout."""
        self._log = log or sys.stdout
        self._texts: queue.SimpleQueue[tuple[TextIO, str] | None] = queue.SimpleQueue()
        self._dropped, self._shows_bar = 0, False
        self._thread = threading.Thread(target=self._write, name="moro-printer", daemon=True)
        self._thread.start()

    def __call__(self, event: events.Event, line: str | None) -> None:
        if isinstance(event, events.Loading) and event.done and sys.stderr.isatty():
            self._texts.put((sys.stderr, _bar(event)))
            self._shows_bar = True
        if not line:
            return
        self._clear_bar()
        if self._texts.qsize() >= _LINES_KEPT and not isinstance(event, events.Finished):
            self._dropped += 1
            return
        if self._dropped:
            self._texts.put((self._log, f"[INFO] {self._dropped:,} lines were not read in time; see train.log\n"))
            self._dropped = 0
        failed = isinstance(event, events.Finished) and event.status in {"crashed", "gave_up"}
        self._texts.put((sys.stderr if failed else self._log, f"{line}\n"))

    def say(self, line: str) -> None:
        self._clear_bar()
        self._texts.put((self._log, f"{line}\n"))

    def progress(self) -> Progress:
        """Print the progress of a command that has no journal."""
        return Progress(lambda event: self(event, None))

    def close(self) -> None:
        self._clear_bar()
        self._texts.put(None)
        self._thread.join()

    def _clear_bar(self) -> None:
        if self._shows_bar:
            self._texts.put((sys.stderr, _CLEAR_LINE))
            self._shows_bar = False

    def _write(self) -> None:
        while item := self._texts.get():
            stream, text = item
            try:
                stream.write(text)
                stream.flush()
            except OSError:  # nobody reads any more
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _bar(event: events.Loading) -> str:
    label = printable(event.message)[:44]
    if not event.total:
        return f"{_CLEAR_LINE}{label}: {event.done:,.0f}\r"
    share = min(1.0, event.done / event.total)
    return f"{_CLEAR_LINE}[{'#' * round(share * _BAR_WIDTH):-<{_BAR_WIDTH}}] {share:4.0%} {label}\r"
