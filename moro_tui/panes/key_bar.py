"""The bottom line: as many of a screen's keys as fit, and always help and quit."""

from collections.abc import Callable, Sequence

from textual import events
from textual.binding import Binding
from textual.content import Content

from moro_tui.panes.pane import Clickable

_ALWAYS_SHOWN = 2
_ARROWS = {"cursor_left": "cursor_right"}


class KeyBar(Clickable):
    def __init__(self, keys: Callable[[], Sequence[Binding]], key_of: Callable[[str], str]) -> None:
        """`keys` come with the most important first, and end with those that are always shown."""
        super().__init__()
        self._keys, self._key_of = keys, key_of
        self._shown: list[Binding] = []

    def draw(self, width: int, height: int) -> list[Content]:
        keys = list(self._keys())
        labels = [self._label(key) for key in keys]
        while len(keys) > _ALWAYS_SHOWN and sum(label.cell_length for label in labels) > width:
            del keys[-_ALWAYS_SHOWN - 1], labels[-_ALWAYS_SHOWN - 1]
        self._shown = keys
        return [self.in_a_row(labels)]

    def on_click(self, event: events.Click) -> None:
        if (position := self.clicked(event)) is not None:
            self.app.simulate_key(self._shown[position].key)

    def _label(self, key: Binding) -> Content:
        pair = self._key_of(other) if (other := _ARROWS.get(str(key.id))) else ""
        return Content.assemble((f" {self._key_of(str(key.id))}{pair}", "bold $accent"), f" {key.description} ")
