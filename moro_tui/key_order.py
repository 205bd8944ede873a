"""Keys that arrive together, as over a slow link, are handled one at a time.

Textual hands each key to the focused widget at once, but acts on its binding later. A letter could then overtake the
arrow key before it, and land in another field than the user meant, or steer the run while a dialog is still opening.
"""

import asyncio
from contextlib import suppress
from typing import Any

from textual import events
from textual.app import App
from textual.message_pump import MessagePump

_LONGEST_WAIT_SECONDS = 2.0


class KeyOrder:
    """Holds each key back until the one before it has had its whole effect."""

    def __init__(self, app: App[Any]) -> None:
        self._app, self._waiting = app, asyncio.Queue[events.Event]()
        self._admitted: events.Event | None = None

    def holds_back(self, event: events.Event) -> bool:
        """Take a key that has just arrived. The app gets it again when its turn has come."""
        is_new = isinstance(event, events.Key | events.Paste) and not event.is_forwarded and event is not self._admitted
        if is_new:
            self._waiting.put_nowait(event)
        return is_new

    async def admit_in_turn(self) -> None:
        while True:
            self._admitted = await self._waiting.get()
            self._app.post_message(self._admitted)
            await _caught_up(self._app)
            for _ in range(2):  # the key goes up from the focus to the app, and then so does what it has caused
                for node in (self._app.focused or self._app.screen).ancestors_with_self:
                    await _caught_up(node)
            self._waiting.task_done()

    async def all_handled(self) -> None:
        await self._waiting.join()


async def _caught_up(node: MessagePump) -> None:
    """Wait until a node has handled the messages that it has now, or has been closed."""
    done, deadline = asyncio.Event(), asyncio.get_running_loop().time() + _LONGEST_WAIT_SECONDS
    is_open = node.call_later(done.set)
    while is_open and not done.is_set() and asyncio.get_running_loop().time() < deadline:
        with suppress(TimeoutError):
            await asyncio.wait_for(done.wait(), 0.02)
        is_open = node.is_attached
