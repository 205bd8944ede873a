"""The terminal, kept for the screen alone, and survived when it stalls or goes away."""

import io
import os
import select
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

_STALL_SECONDS = 2.0


class Terminal(io.TextIOBase):
    """What Textual draws on. A write never raises, and never waits long: on a stalled link, frames are dropped."""

    encoding = "utf-8"

    def __init__(self) -> None:
        try:
            self._descriptor = os.open(os.ttyname(2), os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
        except OSError:  # after su, it belongs to another user
            self._descriptor = os.dup(2)
        self._hung_up = self._stalled = self._missed_frames = False
        self._early_output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._log: Path | None = None

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Reserve the terminal for the screen.

        Meanwhile, whatever a library writes to descriptors 1 and 2 goes to a log.
        """
        signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_hung_up", True))
        descriptors, streams = {number: os.dup(number) for number in (1, 2)}, (sys.__stdout__, sys.__stderr__)
        sys.stdout.flush()
        for number in descriptors:
            os.dup2(self._early_output.fileno(), number)
        vars(sys).update(__stdout__=self, __stderr__=self)
        try:
            yield
        finally:
            vars(sys).update(__stdout__=streams[0], __stderr__=streams[1])
            for number, original in descriptors.items():
                if not self.is_gone and not self._stalled:
                    os.dup2(original, number)
                os.close(original)

    def last_output(self) -> str:
        """Return the end of what was kept from the screen, such as the reason why it failed."""
        with suppress(OSError), self._log.open("rb") if self._log else nullcontext(self._early_output) as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 8000))
            return output.read().decode(errors="replace")
        return ""

    def log_to(self, path: Path) -> None:
        if path != self._log:
            self._log = path
            with suppress(OSError), path.open("ab") as log:
                self._early_output.seek(0)
                log.write(self._early_output.read())
                self._early_output.truncate(0)
                for number in (1, 2):
                    os.dup2(log.fileno(), number)

    @property
    def is_gone(self) -> bool:
        return self._hung_up or self._poll(0, seconds=0) != 0

    def needs_repaint(self) -> bool:
        """Return True once, when a link that had stalled takes output again."""
        if self._missed_frames and self._poll(select.POLLOUT, seconds=0):
            self._missed_frames = False
            return True
        return False

    def write(self, text: str) -> int:
        rest = memoryview(text.encode(errors="replace"))
        while rest and not self._hung_up:
            self._stalled = not self._poll(select.POLLOUT, seconds=0 if self._stalled else _STALL_SECONDS)
            if self._stalled:
                self._missed_frames = True
                break
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [], [], 0.01)
            except OSError:
                self._hung_up = True
        return len(text)

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return True

    def _poll(self, wanted: int, seconds: float) -> int:
        """Poll the terminal. A hang-up is always reported, wanted or not."""
        poller = select.poll()
        poller.register(self._descriptor, wanted)
        return next((happened for _, happened in poller.poll(seconds * 1000)), 0)
