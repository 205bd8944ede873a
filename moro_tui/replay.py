"""A link that plays a journal back at a pace of its own."""

import time
from collections.abc import Callable, Iterator
from itertools import chain

from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_tui.link import Link, News

_LONGEST_GAP_SECONDS = 1.5  # as watched; a night between two starts is not played out
_SLOWEST, _FASTEST = 0.5, 2.0**14


class Replay(Link):
    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run, read_only=True, may_skim=False)
        self._source, self.speed, self.playing = run, 8.0, True
        self._news, self._clock, self._polled_at = News(), 0.0, 0.0
        self._rewind()

    @property
    def mode(self) -> str:
        return f"replay {'▶' if self.playing and self._next else '‖'} {self.speed:g}×"

    def change_speed(self, factor: float) -> None:
        self.speed = min(_FASTEST, max(_SLOWEST, self.speed * factor))

    def jump(self, direction: int) -> None:
        """Jump to the end of the next or the previous fault's healing, and pause there."""
        self.playing, wanted = False, len(self.state.story.incidents) + direction
        if direction < 0:
            self._rewind()
        self._play_while(
            lambda _: len(self.state.story.incidents) < wanted or self.state.state in {"healing", "restarting"}
        )
        self._news.changed = self._news.urgent = True

    def poll(self) -> News:
        now = time.monotonic()
        if self.playing and self._next:
            self._clock = max(
                self._clock + (now - self._polled_at) * self.speed, self._next.time - _LONGEST_GAP_SECONDS * self.speed
            )
            self._play_while(lambda event: event.time <= self._clock)
            self._news.urgent |= self._news.changed
        news, self._news, self._polled_at = self._news, News(), now
        return news

    def _rewind(self) -> None:
        self._events = chain.from_iterable(RunReader(self._source).new_chunks())
        self._next = next(self._events, None)
        self.state, self._news = RunState(), News(changed=True, starts_over=True)
        self._clock, self._polled_at = self._next.time if self._next else 0.0, time.monotonic()

    def _play_while(self, wanted: Callable[[events.Event], bool]) -> None:
        def played() -> Iterator[events.Event]:
            while (event := self._next) and wanted(event):
                self.state.apply(event)
                self._next, self._clock = next(self._events, None), max(self._clock, event.time)
                yield event

        self._take(played(), self._news)
