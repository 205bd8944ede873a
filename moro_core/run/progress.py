"""Reports from the slow work before the first step."""

import time
from collections.abc import Callable

from moro_core.run.events import Loading

_SECONDS_BETWEEN_REPORTS = 0.5


def _nothing() -> None:
    pass


class Progress:
    def __init__(
        self, emit: Callable[[Loading], None], beat: Callable[[], None] = _nothing, pulse: Callable[[], None] = _nothing
    ) -> None:
        """`beat` is a sign of life. `pulse` may raise, to stop the work."""
        self._emit, self._beat, self.pulse = emit, beat, pulse
        self._message, self._in_bytes, self._reported_at = "", False, 0.0

    def begin(self, message: str, *, in_bytes: bool = False) -> None:
        self.pulse()
        self._message, self._in_bytes, self._reported_at = message, in_bytes, time.monotonic()
        self._emit(Loading(message=message))

    def report(self, done: float, total: float) -> bool:
        """Report progress if that is due, and return whether it was. It never raises, so a library may call it."""
        self._beat()
        due = time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS
        if due and done:
            self._reported_at = time.monotonic()
            self._emit(Loading(message=self._message, done=done, total=total, in_bytes=self._in_bytes))
        return due

    def advance(self, done: float, total: float) -> None:
        """Report, and give a stop the chance to interrupt."""
        if self.report(done, total):
            self.pulse()
