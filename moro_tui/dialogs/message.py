"""Text to be read, in sections with headings."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from moro_core.text import printable
from moro_tui import actions
from moro_tui.dialogs.frame import Body, Frame, Hints, text_width

Sections = Sequence[tuple[str, str | Sequence[tuple[str, str]]]]
"""Each has a heading, and either text or pairs of a key and its meaning."""

_KEY_WIDTH = 6


class Message(ModalScreen[None]):
    AUTO_FOCUS = "Body"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape,enter,question_mark", "dismiss"),
        actions.reused("back", "dismiss", "Close"),
        actions.BY_NAME["quit"],
    ]

    def __init__(self, title: str, sections: Sections, *, is_error: bool = False) -> None:
        super().__init__()
        self._heading, self.sections, self._is_error = title, sections, is_error

    def compose(self) -> ComposeResult:
        with Frame(self._heading, classes="-reading -error" if self._is_error else "-reading"):
            with Body():
                for heading, content in self.sections:
                    text = Content(printable(content)) if isinstance(content, str) else self._in_two_columns(content)
                    yield Static(
                        Content.assemble((heading and f"{heading}\n", "bold $primary"), text), classes="section"
                    )
            yield Hints({"escape": "close", "q": "quit"})

    def _in_two_columns(self, pairs: Sequence[tuple[str, str]]) -> Content:
        width, lines = text_width(self.app) - _KEY_WIDTH - 2, []
        for key, meaning in pairs:
            for position, line in enumerate(Content(meaning).wrap(width)):
                lines.append(Content.assemble((f"{'' if position else key:>{_KEY_WIDTH}}  ", "bold $accent"), line))
        return Content("\n").join(lines)
