"""Waiting for other workers. The time runs out only while none of them is at work."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moro_core.cluster.presence import Presence
from moro_core.training.surroundings import Surroundings

_SECONDS_BETWEEN_CHECKS, _LONGEST_NAP_SECONDS = 0.1, 0.02


class Patience:
    def __init__(self, presence: Presence, surroundings: Surroundings) -> None:
        self._presence, self._around = presence, surroundings
        self.seconds = surroundings.settings.cluster.collective_timeout
        self._may_stop = True

    def until(self, is_done: Callable[[], object], check: Callable[[], None]) -> bool:
        """False if the time ran out. `check` is called now and then, and may raise."""
        began = checked_at = time.monotonic()
        with self.clock() as has_time:
            while not is_done():
                now = time.monotonic()
                time.sleep(min(_LONGEST_NAP_SECONDS, 1e-4 + (now - began) / 20))
                if now - checked_at >= _SECONDS_BETWEEN_CHECKS and not is_done():
                    checked_at = now
                    if not has_time():
                        return False
                    check()
        return True

    @contextmanager
    def clock(self) -> Iterator[Callable[[], bool]]:
        """For a wait that has a loop of its own. Each call is a sign of life, and lets a stop through."""
        work_seen_at = looked_at = time.monotonic()

        def has_time() -> bool:
            nonlocal work_seen_at, looked_at
            self._presence.beat()
            if self._may_stop:
                self._around.check_in()
            if (now := time.monotonic()) - looked_at >= self.seconds / 4:
                looked_at = now
                work_seen_at = now if self._is_anyone_at_work() else work_seen_at
            return now - work_seen_at < self.seconds

        with self._presence.waiting():
            yield has_time

    @contextmanager
    def without_a_stop(self) -> Iterator[None]:
        self._may_stop = False
        try:
            yield
        finally:
            self._may_stop = True

    def _is_anyone_at_work(self) -> bool:
        return any(
            each.card.worker.rank is not None and not each.card.waits and not each.beat.is_overdue
            for each in self._presence.others()
        )
