"""The runs in this folder."""

import time
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

import numpy as np
from textual.binding import Binding, BindingType
from textual.content import Content

from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader
from moro_core.text import duration
from moro_tui.link import Link
from moro_tui.panes.braille import sparkline
from moro_tui.panes.status_bar import activity_of, badge
from moro_tui.replay import Replay
from moro_tui.screens.monitor import Monitor
from moro_tui.screens.overlay import Overlay
from moro_tui.screens.table import Row, TableScreen
from moro_tui.steering import complain, offer_resume


class Home(TableScreen):
    HEADING = "moro · runs here"
    IF_EMPTY = "There is no run here yet.\n\nTry  moro-tui --demo  or  moro-tui --model-size small --data FILE"
    COLUMNS = (" ", "Run", "State", "Step", "Loss", "Curve", "Last seen")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "attach", "attach", priority=True),
        Binding("R", "resume", "resume", id="resume"),
        ("y", "replay", "replay"),
        ("space", "mark", "mark"),
        ("o", "overlay", "overlay"),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[Path, RunReader] = {}
        self._marked: set[Path] = set()

    def rows(self) -> list[Row]:
        if not self.is_current and self._shown is not None:
            return self._shown
        for run in RunDirectory.all_here():
            if run.path not in self._readers or self._readers[run.path].was_started_over():
                self._readers[run.path] = RunReader(run)
        return [self._row(reader) for reader in self._readers.values()]

    def _row(self, reader: RunReader) -> Row:
        start = "✓" if reader.run.path in self._marked else " ", reader.run.path.resolve().name
        with suppress(BadInput, OSError):
            state, idle = reader.catch_up(), time.time() - reader.run.events.stat().st_mtime
            curve = Content.styled(
                sparkline(np.array(state.curve.losses), max(8, min(40, self.size.width - 68))), "$primary"
            )
            loss = "" if state.loss is None else f"{state.loss:.3f}"
            seen = "now" if idle < 60 else f"{duration(idle // 60 * 60)} ago"
            return (
                *start,
                badge(activity_of(state)),
                f"{state.step:,}/{state.total_steps:,}",
                loss,
                curve,
                seen.replace(" 00s", ""),
            )
        return (*start, badge("unreadable"), "", "", "", "")

    def _chosen(self) -> RunReader | None:
        if not self._readers:
            return None
        reader = list(self._readers.values())[self.table.cursor_row]
        try:
            reader.check_format()
        except BadInput as problem:
            complain(self.app, str(problem))
            return None
        return reader

    def action_attach(self) -> None:
        if reader := self._chosen():
            self.app.push_screen(Monitor(Link(reader.run)))

    def on_data_table_row_selected(self) -> None:
        self.action_attach()

    def action_replay(self) -> None:
        if reader := self._chosen():
            self.app.push_screen(Monitor(Replay(reader.run)))

    def action_resume(self) -> None:
        if not (reader := self._chosen()):
            return
        if reader.state.is_down:
            offer_resume(self.app, reader.run, reader.state)
        else:
            complain(self.app, f"The run is {reader.state.state}, so there is nothing to resume.")

    def action_mark(self) -> None:
        if reader := self._chosen():
            self._marked ^= {reader.run.path}
            self.fill()
            self.table.action_cursor_down()

    def action_overlay(self) -> None:
        if readers := [reader for path, reader in self._readers.items() if path in self._marked or not self._marked]:
            self.app.push_screen(Overlay(readers))
