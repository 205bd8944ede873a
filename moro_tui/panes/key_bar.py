"""The bottom line. Help and quit come last, so other keys make room for them on a narrow screen."""

from textual.app import ComposeResult
from textual.widgets import Footer

_LEAST_WIDTH = {"margin(1)": 96, "open('checkpoints')": 112, "checkpoint": 78, "find(True)": 78, "speed(2)": 78}


class KeyBar(Footer):
    def compose(self) -> ComposeResult:
        for key in super().compose():
            if self.app.size.width >= _LEAST_WIDTH.get(getattr(key, "action", ""), 0):
                yield key

    def on_resize(self) -> None:
        self.refresh(recompose=True)
