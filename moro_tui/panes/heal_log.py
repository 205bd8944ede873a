"""Everything but the routine steps. It follows the tail until it is scrolled."""

import re
from bisect import bisect_left

from rich.cells import cell_len
from textual import events
from textual.content import Content
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.visual import Visual

from moro_core.text import time_of_day
from moro_tui.link import Entry
from moro_tui.panes.pane import FAINT, fitted, one_line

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
    "[FAILED]": "bold $error",
    "[VERDICT]": "bold",
}


class HealLog(ScrollView, can_focus=True):
    """The log of everything but routine steps.

    Only the visible rows are styled, so a long history costs nothing to show.
    """

    ALLOW_MAXIMIZE = True
    BORDER_TITLE = "Heal log"

    class Opened(Message):
        """An entry was clicked twice."""

    class Chosen(Message):
        """An entry was chosen."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.chosen: int | None = None  # a place in `entries`
        self.sought, self.filters, self.faults_only = "", False, False
        self._rows: list[tuple[int, str]] = []  # an entry's place, and a part of its line
        self._text_width = 0
        self._follows = True

    def clear(self) -> None:
        self.entries, self.chosen, self._follows = [], None, True
        self.lay_out()

    def extend(self, entries: list[Entry]) -> None:
        if entries:
            self.entries += entries
            self.lay_out(len(self.entries) - len(entries))

    def find(self, text: str, *, filters: bool) -> None:
        self.sought, self.filters, self.chosen, self._follows = text.casefold(), filters, None, True
        self.lay_out()
        if text and not filters:
            self.choose_next_match()

    def choose_next_match(self) -> None:
        """Choose the next match upwards, since the newest matter most."""
        matches = [
            place for place, _ in self._rows if self.sought and self.sought in self.entries[place].line.casefold()
        ]
        if matches:
            self._choose(matches[bisect_left(matches, len(self.entries) if self.chosen is None else self.chosen) - 1])

    def _add_rows(self, first: int, width: int) -> None:
        sought = self.sought if self.filters else ""
        for place in range(first, len(self.entries)):
            line = self.entries[place].line
            if (sought and sought not in line.casefold()) or (self.faults_only and line.startswith("[INFO]")):
                continue
            if "\n" not in line and (len(line) if line.isascii() else cell_len(line)) <= width:
                self._rows.append((place, line))
            else:
                self._rows += [(place, part.plain) for part in Content(line).wrap(width)]

    def lay_out(self, first: int = 0) -> None:
        if not first:
            notes = ["faults only"] if self.faults_only else []
            if self.sought and self.filters:
                notes.append(f'with "{one_line(self.sought)}"')
            self._rows, self.border_title = [], Content(" · ".join(["Heal log", *notes]))
        if width := self._text_width:
            self._add_rows(first, width)
        follows, self.virtual_size = self._follows, Size(0, len(self._rows))
        if follows:
            self.action_scroll_end()
        if follows or not first:
            self.refresh()

    def on_resize(self) -> None:
        if (width := max(10, self.size.width - _STAMP_WIDTH - 1)) != self._text_width:
            self._text_width = width
            self.lay_out()
        elif self._follows:
            self.action_scroll_end()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        self._follows = new_value >= self.max_scroll_y and self.chosen is None

    def action_scroll_end(self) -> None:
        self.chosen, self._follows = None, True
        self.scroll_end(animate=False, immediate=True, force=True, x_axis=False)
        self.refresh()

    def action_scroll_up(self) -> None:
        visible_end = min(len(self._rows), int(self.scroll_y) + self.size.height)
        row = visible_end if self.chosen is None else bisect_left(self._rows, (self.chosen, ""))
        if self._rows:
            self._choose(self._rows[max(0, row - 1)][0])

    def action_scroll_down(self) -> None:
        row = int(self.scroll_y) if self.chosen is None else bisect_left(self._rows, (self.chosen + 1, ""))
        if row >= len(self._rows) or self._follows:
            self.action_scroll_end()
        else:
            self._choose(self._rows[row][0])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in {"scroll_left", "scroll_right"}  # those keys move the chart's cursor

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and (row := int(self.scroll_y) + offset.y) < len(self._rows):
            self._choose(self._rows[row][0])
            if event.chain > 1:
                self.post_message(self.Opened())

    def render_line(self, y: int) -> Strip:
        row, width = int(self.scroll_y) + y, self.size.width
        if row >= len(self._rows):
            return Strip.blank(width, self.rich_style)
        place, text = self._rows[row]
        entry, continues = self.entries[place], row > 0 and self._rows[row - 1][0] == place
        stamp = " " * _STAMP_WIDTH if continues else f"{time_of_day(entry.event.time)} "
        part = next((part for part in entry.line.split("\n") if text.strip() in part), entry.line)  # each has its tag
        colour = next((colour for tag, colour in _COLOURS.items() if part.startswith(tag)), "")
        line = fitted(Content.assemble((stamp, FAINT), (text, colour)), width)
        if self.sought:
            for match in re.finditer(re.escape(self.sought), line.plain, re.IGNORECASE):
                line = line.stylize("bold underline", *match.span())
        if place == self.chosen:
            line = line.stylize("reverse $foreground")
        return Visual.to_strips(self, line, width, 1, self.visual_style)[0]

    def _choose(self, place: int) -> None:
        self.chosen, self._follows = place, False
        self.post_message(self.Chosen())
        row = bisect_left(self._rows, (place, ""))
        self.scroll_to_region(Region(0, row, 1, 1), animate=False, immediate=True, force=True, x_axis=False)
        self.refresh()
