"""One line for each of several workers. The arrow keys choose one, to drain."""

import time
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from moro_core.run.events import Worker
from moro_core.run.worker_table import COLUMNS, cells, headcount
from moro_tui.link import Link
from moro_tui.panes.pane import FAINT, Pane, one_line
from moro_tui.replay import Replay

_MOST_ROWS, _FRAME_AND_HEADER = 8, 3
_STYLES = {"training": "$success", "spare": FAINT, "loading": FAINT, "hung": "bold $error"}
_LEFT_OUT_FIRST = ("Link", "Pid", "Device", "Host", "Speed", "Memory")


class WorkersPane(Pane):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "choose(-1)", show=False),
        Binding("down", "choose(1)", show=False),
    ]

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._rank: int | None = None

    @property
    def chosen(self) -> Worker | None:
        ranked = self._ranked()
        return next((each for each in ranked if each.rank == self._rank), ranked[-1] if ranked else None)

    def redraw(self) -> None:
        self.display = bool(workers := self.state.workers)
        self.styles.height = min(len(workers), _MOST_ROWS, max(1, self.app.size.height // 6)) + _FRAME_AND_HEADER
        super().redraw()

    def heading(self) -> list[str]:
        unwell = sum(each.state not in {"training", "spare"} for each in self.state.workers)
        return ["Workers", headcount(self.state), f"{unwell} not training" if unwell else ""]

    def body(self, width: int, height: int) -> list[Content]:
        if not (workers := self.state.workers):
            return []
        now = max(each.heard for each in workers) if isinstance(self.link, Replay) else time.time()
        chosen, room = self.chosen, max(1, height - 1)
        first = max(0, min(workers.index(chosen) - room // 2, len(workers) - room)) if chosen else 0
        shown = workers[first : first + room]
        texts = (cells(each, now, is_paused=self.state.paused_by_command) for each in shown)
        rows = [{name: one_line(text) for name, text in row.items()} for row in texts]
        widths = {name: max(len(name), *(len(row[name]) for row in rows)) + 2 for name in COLUMNS}
        for name in _LEFT_OUT_FIRST:
            if sum(widths.values()) > width:
                del widths[name]
        lines = [Content.styled("  " + "".join(name.ljust(size) for name, size in widths.items()), FAINT)]
        for worker, row in zip(shown, rows, strict=True):
            styles = {"State": _STYLES.get(worker.state, "$warning")}
            parts = ((row[name].ljust(size), styles.get(name, "")) for name, size in widths.items())
            lines.append(Content.assemble(("› " if worker is chosen and self.has_focus else "  ", "$primary"), *parts))
        return lines

    def action_choose(self, direction: int) -> None:
        if chosen := self.chosen:
            ranked = self._ranked()
            self._rank = ranked[(ranked.index(chosen) + direction) % len(ranked)].rank
            self.redraw()

    def _ranked(self) -> list[Worker]:
        return [each for each in self.state.workers if each.rank is not None]
