"""The lines below the top one: how the run is doing, what to do next, and what has happened since the last look."""

import time

from textual.content import Content

from moro_tui.digest import digest
from moro_tui.headline import KeyOf, headline
from moro_tui.link import Link
from moro_tui.panes.pane import FAINT, Lines, OfARun, one_line

MOODS = {
    "good": ("✓", "$success"),
    "waiting": ("○", "$secondary"),
    "doubtful": ("▲", "$warning"),
    "bad": ("✗", "$error"),
}
_ROWS_FOR_A_THIRD_LINE, _CALM_SECONDS = 24, 60


class VerdictLine(OfARun, Lines):
    def __init__(self, link: Link, key_of: KeyOf) -> None:
        super().__init__()
        self.link, self._key_of = link, key_of

    def draw(self, width: int, height: int) -> list[Content]:
        lines = self._lines_for(width)
        faults = self.state.story.incidents
        is_calm = self.state.ended or not faults or time.time() - faults[-1].time > _CALM_SECONDS
        if len(lines) > height or (len(lines) < height and is_calm):  # the panes must not jump with each fault
            self.styles.height = len(lines)
        return lines

    def _lines_for(self, width: int) -> list[Content]:
        """Put the parts on as few lines as they need. On a small screen the digest goes first, and then the advice."""
        mood, verdict, advice, _ = headline(self.state, self._key_of)
        mark, colour = MOODS[mood]
        news = Content.styled(digest(self.state, self.link.last_look), FAINT)
        parts = [Content.styled(one_line(verdict), f"bold {colour}"), Content(one_line(advice)), news]
        most = 3 if self.app.size.height - 3 * len(self.state.workers[:4]) >= _ROWS_FOR_A_THIRD_LINE else 2
        while len(lines := _flowed(parts, width - 3)) > most and len(parts) > 1:
            parts.pop()
        return [Content.styled(f" {mark} " if y == 0 else "   ", colour) + line for y, line in enumerate(lines[:most])]


def _flowed(parts: list[Content], width: int) -> list[Content]:
    """Put each part after the one before if it fits there whole, and otherwise on lines of its own."""
    lines: list[Content] = []
    for part in filter(None, parts):
        if lines and lines[-1].cell_length + 1 + part.cell_length <= width:
            lines[-1] = Content.assemble(lines[-1], " ", part)
        else:
            lines += [line.rstrip() for line in part.wrap(max(1, width))]
    return lines
