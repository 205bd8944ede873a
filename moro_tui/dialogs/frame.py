"""What the dialogs share."""

from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static


class Frame(VerticalScroll):
    def __init__(self, title: str, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.border_title = Content(title)


def key_hints(**deeds: str) -> Static:
    hints = [Content.assemble((key, "bold $accent"), f" {deed}") for key, deed in deeds.items()]
    return Static(Content("    ").join(hints), classes="hints")
