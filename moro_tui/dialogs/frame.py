"""What the dialogs share."""

from typing import Any

from textual import events
from textual.app import App
from textual.containers import Vertical, VerticalScroll
from textual.content import Content
from textual.style import Style
from textual.widgets import Static

from moro_core.text import printable

_FRAME_AND_SCROLLBAR = 7
_KEY_NAMES = {"escape": "esc", "up": "↑↓"}


def text_width(app: App[Any], frame_width: int = 78) -> int:
    """Return the room for text in a dialog, by its width in the stylesheet."""
    return max(20, min(frame_width, app.size.width) - _FRAME_AND_SCROLLBAR)


class Frame(Vertical):
    def __init__(self, title: str, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.border_title = Content(printable(title))


class Body(VerticalScroll):
    """Text that scrolls up and down, and leaves the other two arrow keys to its screen."""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in {"scroll_left", "scroll_right"}


class Hints(Static):
    """A dialog's keys, and what each does. A click on one is a press of its key."""

    def __init__(self, deeds: dict[str, str]) -> None:
        super().__init__(_hints(deeds))

    def show(self, deeds: dict[str, str]) -> None:
        self.update(_hints(deeds))

    def on_click(self, event: events.Click) -> None:
        if key := event.style.meta.get("key"):
            self.app.simulate_key(key)


def _hints(deeds: dict[str, str]) -> Content:
    hints = []
    for key, deed in deeds.items():
        hint = Content.assemble((_KEY_NAMES.get(key, key), "bold $accent"), f" {deed}")
        hints.append(hint.stylize(Style.from_meta({"key": key})))
    return Content("   ").join(hints)
