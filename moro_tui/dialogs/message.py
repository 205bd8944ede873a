"""Text to be read."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import ModalScreen
from textual.widgets import Static

from moro_tui.dialogs.frame import Frame, key_hints


class Message(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [("escape,enter,question_mark", "dismiss"), ("q", "leave")]

    def __init__(self, title: str, text: str, *, is_error: bool = False) -> None:
        super().__init__()
        self._heading, self.text, self._is_error = title, text, is_error

    def compose(self) -> ComposeResult:
        with Frame(self._heading, classes="-error" if self._is_error else ""):
            yield Static(self.text, markup=False)
            yield key_hints(esc="close", q="quit")

    def action_leave(self) -> None:
        self.dismiss()
        self.app.call_later(self.app.action_quit)
