"""Everything but the routine steps. It follows the tail until it is scrolled."""

import time

from textual.content import Content
from textual.widgets import OptionList

from moro_tui.link import Entry
from moro_tui.panes.pane import FAINT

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


class HealLog(OptionList):
    BORDER_TITLE = "Heal log"

    def on_mount(self) -> None:
        self.anchor()

    def extend(self, entries: list[Entry]) -> None:
        if entries:
            self.add_options(map(_styled, entries))


def _styled(entry: Entry) -> Content:
    colour = next((colour for tag, colour in _COLOURS.items() if entry.line.startswith(tag)), "")
    return Content.assemble((time.strftime("%H:%M:%S ", time.localtime(entry.event.time)), FAINT), (entry.line, colour))
