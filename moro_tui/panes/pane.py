"""What the panes share."""

from textual.content import Content
from textual.widget import Widget

from moro_core.run.state import RunState
from moro_core.text import printable
from moro_tui.link import Link

FAINT = "$foreground 55%"


class Pane(Widget):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    @property
    def state(self) -> RunState:
        return self._link.state

    def on_mount(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        if heading := self.heading():
            self.border_title = Content(printable(heading))
        self.refresh()

    def heading(self) -> str:
        return ""


def joined(*parts: object) -> str:
    """The parts that are there, with dots between them."""
    return " · ".join(part for part in parts if part and isinstance(part, str))


def lines(rows: list[Content]) -> Content:
    return Content("\n").join(rows)


def bar(share: float, width: int, style: str) -> Content:
    filled = round(min(1.0, max(0.0, share)) * width)
    return Content.assemble(("━" * filled, style), ("─" * (width - filled), "$foreground 25%"))
