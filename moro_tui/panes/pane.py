"""What the panes share: they are drawn as lines, and only the lines that changed are sent to the terminal."""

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


class Framed(Lines, can_focus=True):
    """A pane that draws its own frame, because a change to Textual's border title repaints the whole widget."""

    ALLOW_MAXIMIZE = True

    def heading(self) -> list[str]:
        """Return the title's parts, the most important first: the last ones are left out where there is no room."""
        raise NotImplementedError

    def body(self, width: int, height: int) -> list[Content]:
        raise NotImplementedError

    def draw(self, width: int, height: int) -> list[Content]:
        parts, colour = [part for part in self.heading() if part], "$primary" if self.has_focus else FRAME
        while len(parts) > 1 and len(" · ".join(parts)) > width - 6:
            parts.pop()
        title = Content.styled(one_line(" · ".join(parts)), "bold").truncate(width - 6, ellipsis=True)
        top = Content.assemble(("╭─ ", colour), title, (f" {'─' * (width - 5 - title.cell_length)}╮", colour))
        rows = (self.body(width - 4, height - 2) + [Content()] * height)[: height - 2] if height > 2 else []
        sides = [Content.assemble(("│ ", colour), fitted(row, width - 4), (" │", colour)) for row in rows]
        return [top, *sides, Content.styled(f"╰{'─' * (width - 2)}╯", colour)]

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


def fitted(line: Content, width: int) -> Content:
    return line.truncate(width, ellipsis=True, pad=True)


def one_line(text: object) -> str:
    return printable(str(text)).replace("\n", " ")


def bar(share: float, width: int, style: str) -> Content:
    filled = round(min(1.0, max(0.0, share)) * width)
    return Content.assemble(("━" * filled, style), ("─" * (width - filled), FRAME))
