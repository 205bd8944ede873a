"""Everything but the routine steps. It follows the tail until it is scrolled."""

import time

from rich.cells import cell_len
from textual.content import Content
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.visual import Visual

from moro_tui.link import Entry
from moro_tui.panes.pane import FAINT

_STAMP_WIDTH = len("12:00:00 ")
_COLOURS = {
    "[WARN]": "$warning",
    "[DATA]": "$warning",
    "[HEAL]": "$success",
    "[SUCCESS]": "bold $success",
    "[RESUME]": "$secondary",
    "[DRILL]": "$accent",
    "[CTL]": "$primary",
    "[INFO]": FAINT,
    "[ERROR]": "bold $error",
    "[GAVE UP]": "bold $error",
}


class HealLog(ScrollView, can_focus=True):
    """Only the visible rows are ever styled, so a long history costs nothing to show."""

    BORDER_TITLE = "Heal log"

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._rows: list[tuple[int, str]] = []  # an entry's place, and a part of its line
        self._text_width = 0
        self._follows = True

    def extend(self, entries: list[Entry]) -> None:
        if entries:
            self.entries += entries
            self._lay_out(len(self.entries) - len(entries))

    def on_resize(self) -> None:
        self._text_width, self._rows = max(10, self.size.width - _STAMP_WIDTH - 1), []
        self._lay_out(0)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._follows = new_value >= self.max_scroll_y

    def action_scroll_end(self) -> None:
        self.scroll_end(animate=False, immediate=True, force=True, x_axis=False)

    def render_line(self, y: int) -> Strip:
        row, width = int(self.scroll_y) + y, self.size.width
        if row >= len(self._rows):
            return Strip.blank(width, self.rich_style)
        place, text = self._rows[row]
        entry, continues = self.entries[place], row > 0 and self._rows[row - 1][0] == place
        stamp = " " * _STAMP_WIDTH if continues else time.strftime("%H:%M:%S ", time.localtime(entry.event.time))
        colour = next((colour for tag, colour in _COLOURS.items() if entry.line.startswith(tag)), "")
        return Visual.to_strips(self, Content.assemble((stamp, FAINT), (text, colour)), width, 1, self.visual_style)[0]

    def _lay_out(self, first: int) -> None:
        if not self._text_width:
            return
        for place in range(first, len(self.entries)):
            self._rows += [(place, part) for part in _wrapped(self.entries[place].line, self._text_width)]
        follows, self.virtual_size = self._follows, Size(0, len(self._rows))
        if follows:
            self.action_scroll_end()
        self.refresh()


def _wrapped(line: str, width: int) -> list[str]:
    if "\n" not in line and cell_len(line) <= width:
        return [line]
    return [part.plain for part in Content(line).wrap(width)]
