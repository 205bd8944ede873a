"""Keys that arrive together, as over a slow link, are handled one at a time.

Textual hands each key to the focused widget at once, but acts on its binding later. A letter could then overtake the
arrow key before it, and land in another field than the user meant, or steer the run while a dialog is still opening.
"""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any

from textual import events
from textual.app import App
from textual.message_pump import MessagePump

_LONGEST_WAIT_SECONDS = 2.0


class KeyOrder:
    """Holds each key back until the one before it has had its whole effect."""

    def __init__(self, app: App[Any]) -> None:
        self._app, self._waiting, self._has_keys = app, deque[events.Event](), asyncio.Event()
        self._admitted: events.Event | None = None

    @property
    def is_idle(self) -> bool:
        return not self._has_keys.is_set()

    def holds_back(self, event: events.Event) -> bool:
        """Take a key that has just arrived. The app gets it again when its turn has come."""
        is_new = isinstance(event, events.Key | events.Paste) and not event.is_forwarded and event is not self._admitted
        if is_new:
            self._waiting.append(event)
            self._has_keys.set()
        return is_new

    async def admit_in_turn(self) -> None:
        while await self._has_keys.wait():
            while self._waiting:
                await self._admit(self._waiting.popleft())
            self._has_keys.clear()

    async def _admit(self, key: events.Event) -> None:
        screen, self._admitted = self._app.screen, key
        self._app.post_message(key)
        await _caught_up(self._app)
        for _ in range(2):  # the key goes up from the focus to the app, and then so does what it has caused
            for node in (self._app.focused or self._app.screen).ancestors_with_self:
                await _caught_up(node)
        if _is_enter(key) and self._app.screen is not screen:
            while self._waiting and _is_enter(self._waiting[0]):  # pressed again out of impatience, unseen
                self._waiting.popleft()


def _is_enter(event: events.Event) -> bool:
    return isinstance(event, events.Key) and event.key == "enter"


async def _caught_up(node: MessagePump) -> None:
    """Wait until a node has handled the messages that it has now, or has been closed."""
    done, deadline = asyncio.Event(), asyncio.get_running_loop().time() + _LONGEST_WAIT_SECONDS
    is_open = node.call_later(done.set)
    while is_open and not done.is_set() and asyncio.get_running_loop().time() < deadline:
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), 0.02)
        is_open = node.is_attached
