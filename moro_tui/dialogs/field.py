"""A line to type in."""

from textual.widgets import Input


class Field(Input):
    def on_mount(self) -> None:
        self.cursor_blink = False  # each blink would cross the connection
