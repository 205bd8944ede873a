"""A line to type in."""

from textual import events
from textual.widgets import Input


class Field(Input):
    def on_mount(self) -> None:
        self.cursor_blink = False  # each blink would cross the connection

    async def on_key(self, event: events.Key) -> None:
        """Keep keys that arrive together in order. Textual would take a letter at once, and an editing key later."""
        if (active := self.screen.active_bindings.get(event.key)) and active.node is self:
            event.stop()
            await self.run_action(active.binding.action)
