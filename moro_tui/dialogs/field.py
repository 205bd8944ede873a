"""A line to type in."""

from textual.widgets import Input


class Field(Input):
    def on_mount(self) -> None:
        self.cursor_blink = False  # each blink would cross the connection

    def on_blur(self) -> None:
        self.action_home()  # so that a long text shows its start

    def rewrite(self, text: str) -> str:
        self.value = text
        self.call_after_refresh(self.action_home)
        return text
