"""Text to be read, in sections with headings."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import Static

from moro_core.text import printable
from moro_tui.actions import QUIT
from moro_tui.dialogs.frame import Dialog, Frame, key_hints


class Message(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [("escape,enter,question_mark", "dismiss"), QUIT]

    def __init__(self, title: str, sections: list[tuple[str, str]], *, is_error: bool = False) -> None:
        super().__init__()
        self._heading, self.sections, self._is_error = title, sections, is_error

    def compose(self) -> ComposeResult:
        with Frame(self._heading, classes="-reading -error" if self._is_error else "-reading"):
            for heading, text in self.sections:
                yield Static(
                    Content.assemble((heading and f"{heading}\n", "bold $primary"), printable(text)), classes="section"
                )
            yield key_hints({"escape": "close", "q": "quit"})
