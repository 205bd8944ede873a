"""What the panes share: they are drawn as lines, and only the lines that changed are sent to the terminal."""

from collections.abc import Iterable
from itertools import accumulate

from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.strip import Strip
from textual.visual import Visual
from textual.widget import Widget

from moro_core.run.state import RunState
from moro_core.text import printable
from moro_tui.link import Link

FAINT, FRAME = "$faint", "$frame"


class Lines(Widget):
    def __init__(self) -> None:
        super().__init__()
        self.auto_links = False  # looking for them would be a tenth of each frame's work
        self._lines: list[Content] = []
        self._strips: dict[int, Strip] = {}

    def draw(self, width: int, height: int) -> list[Content]:
        raise NotImplementedError

    def redraw(self) -> None:
        width, height = self.size
        old, self._lines = self._lines, self.draw(width, height)[:height] if width > 4 and height else []
        for y in range(max(len(old), len(self._lines))):
            if y >= min(len(old), len(self._lines)) or not old[y].is_same(self._lines[y]):
                self._strips.pop(y, None)
                self.refresh(Region(0, y, width, 1))

    def on_resize(self) -> None:
        self._strips.clear()
        self.redraw()

    def notify_style_update(self) -> None:
        super().notify_style_update()
        self._strips.clear()

    def render_line(self, y: int) -> Strip:
        if y not in self._strips:
            line, width = self._lines[y] if y < len(self._lines) else Content(), self.size.width
            self._strips[y] = Visual.to_strips(self, fitted(line, width), width, 1, self.visual_style)[0].simplify()
        return self._strips[y]


class Clickable(Lines):
    """A row of labels that can be clicked."""

    def __init__(self) -> None:
        super().__init__()
        self._ends: list[int] = []

    def in_a_row(self, labels: list[Content]) -> Content:
        self._ends = list(accumulate(label.cell_length for label in labels))
        return Content.assemble(*labels)

    def clicked(self, event: events.Click) -> int | None:
        """Return the position of the label under the mouse."""
        return next((position for position, end in enumerate(self._ends) if event.x < end), None)


class Framed(Lines, can_focus=True):
    """A pane that draws its own frame, because a change to Textual's border title repaints the whole widget."""

    ALLOW_MAXIMIZE = True

    @property
    def colour(self) -> str:
        return "$primary" if self.has_focus else FRAME

    def heading(self) -> list[str]:
        """Return the title's parts, the most important first: the last ones are left out where there is no room."""
        raise NotImplementedError

    def legend(self) -> Iterable[Content]:
        """Return what goes into the bottom of the frame, as far as there is room."""
        return ()

    def body(self, width: int, height: int) -> list[Content]:
        raise NotImplementedError

    def draw(self, width: int, height: int) -> list[Content]:
        rows = self.body(width - 4, height - 2) if height > 2 else []
        title = as_many_as_fit([Content(one_line(part)) for part in self.heading() if part], " · ", width - 6)
        return [
            border("╭╮", title.stylize("bold"), width, self.colour),
            *self.between_sides(rows, width, height - 2),
            border("╰╯", as_many_as_fit(list(self.legend()), "  ", width - 6), width, self.colour),
        ]

    def between_sides(self, rows: list[Content], width: int, height: int) -> list[Content]:
        left, right, filled = ("│ ", self.colour), (" │", self.colour), (rows + [Content()] * height)[: max(0, height)]
        return [Content.assemble(left, fitted(row, width - 4), right) for row in filled]

    def watch_has_focus(self, _has_focus: bool) -> None:
        self.redraw()


class OfARun:
    link: Link

    @property
    def state(self) -> RunState:
        return self.link.state


class Pane(OfARun, Framed):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link


def border(corners: str, title: Content, width: int, colour: str) -> Content:
    """Return the top or the bottom of a frame."""
    if not title:
        return Content.styled(f"{corners[0]}{'─' * (width - 2)}{corners[1]}", colour)
    title = title.truncate(max(1, width - 6), ellipsis=True)
    rest = f" {'─' * (width - 5 - title.cell_length)}{corners[1]}"
    return Content.assemble((f"{corners[0]}─ ", colour), title, (rest, colour))


def as_many_as_fit(parts: list[Content], joint: str, width: int) -> Content:
    """Join the first parts, and at least one."""
    ends = accumulate(part.cell_length + len(joint) for part in parts)
    return Content(joint).join(parts[: max(1, sum(end - len(joint) <= width for end in ends))])


def fitted(line: Content, width: int) -> Content:
    return line.truncate(width, ellipsis=True, pad=True)


def one_line(text: object) -> str:
    return printable(str(text)).replace("\n", " ")


def bar(share: float, width: int, style: str) -> Content:
    filled = round(min(1.0, max(0.0, share)) * width)
    return Content.assemble(("━" * filled, style), ("─" * (width - filled), FRAME))
