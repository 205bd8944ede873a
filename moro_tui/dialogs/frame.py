"""What the dialogs share."""

from typing import TypeVar

from textual.await_complete import AwaitComplete
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from moro_core.text import printable

Result = TypeVar("Result")


class Dialog(ModalScreen[Result]):
    def dismiss(self, result: Result | None = None) -> AwaitComplete:
        """Close the dialog once. Keys that arrive together, as after a stall, can ask for this twice."""
        return super().dismiss(result) if self.is_active else AwaitComplete()


class Frame(VerticalScroll):
    def __init__(self, title: str, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.border_title = Content(printable(title))


class _Hint(Static):
    def __init__(self, key: str, deed: str) -> None:
        super().__init__(Content.assemble(("esc" if key == "escape" else key, "bold $accent"), f" {deed}"))
        self._key = key

    def on_click(self) -> None:
        self.app.simulate_key(self._key)


def key_hints(deeds: dict[str, str]) -> Horizontal:
    """Return the hints for a dialog's keys. A click on one is a press of its key."""
    return Horizontal(*(_Hint(key, deed) for key, deed in deeds.items()), classes="hints")
