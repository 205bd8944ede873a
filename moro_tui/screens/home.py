"""The runs in this folder."""

import math
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content

from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.ranking import best_loss
from moro_core.run.reader import RunReader
from moro_core.text import duration
from moro_tui import actions
from moro_tui.headline import headline, loss
from moro_tui.link import Link
from moro_tui.panes.braille import sparkline
from moro_tui.panes.chart_view import column
from moro_tui.panes.status_bar import activity_of, badge
from moro_tui.panes.verdict_line import MOODS
from moro_tui.replay import Replay
from moro_tui.screens.monitor import Monitor
from moro_tui.screens.table import Row, TableScreen
from moro_tui.steering import Steering, complain, offer_resume

_BEST_VERDICTS_FIRST = (
    "improved",
    "learning",
    "overfit",
    "overfitting",
    "unmeasured",
    "flat",
    "unchanged",
    "",
    "worse",
)
_ORDERS: dict[str, Callable[[RunReader], Any]] = {
    "the latest first": lambda reader: 0,
    "the best validation first": lambda reader: (reader.state.damage is not None, best_loss(reader.state)),
    "by verdict": lambda reader: _BEST_VERDICTS_FIRST.index(headline(reader.state).word),
    "by name": lambda reader: reader.run.name.casefold(),
}


class Home(TableScreen):
    COLUMNS = (" ", "Run", "State", "Step", "Verdict", "Best val.", "Loss", "Curve", "Last seen")
    LEFT_OUT_FIRST = ("Last seen", "Loss", "Curve", "Step")
    KEY_BAR = (
        "attach",
        "new_run",
        "clone",
        "mark",
        "compare",
        "sort",
        "chat",
        "export",
        "evaluate",
        "resume",
        "replay",
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        *actions.RUNS,
        *actions.MODEL,
        *map(actions.BY_NAME.__getitem__, ("stop", "resume")),
    ]

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[Path, RunReader] = {}
        self._marked: set[Path] = set()
        self._orders = cycle(_ORDERS)
        self._order = next(self._orders)

    def compose(self) -> ComposeResult:
        yield from self.framed_table()
        yield from self.footer()

    def on_mount(self) -> None:
        if not RunDirectory.all_here():
            self.call_after_refresh(self.action_new_run)

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self.refresh_bindings)
        self.fill()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (self.is_read_only and action in {"resume", "stop"}) and super().check_action(action, parameters)

    def heading(self) -> str:
        return f"moro · runs here, {self._order}{' · read-only' if self.is_read_only else ''}"

    def if_empty(self) -> str:
        return "There is no run here yet.\n\nPress N to start one, or quit and try  moro-tui --demo"

    def rows(self) -> list[Row]:
        """Return the runs. In the order of time, only new ones go to the top, so that live ones keep their places."""
        here = {run.path: run for run in RunDirectory.all_here()}
        readers = {path: RunReader(run) for path, run in here.items() if path not in self._readers}
        for path, reader in self._readers.items():
            if path in here:
                readers[path] = RunReader(here[path]) if reader.was_started_over() else reader
        self._readers, cells = readers, {path: self._cells(reader) for path, reader in readers.items()}
        return [
            Row(reader.run.path, cells[reader.run.path])
            for reader in sorted(readers.values(), key=_ORDERS[self._order])
        ]

    def _cells(self, reader: RunReader) -> tuple[str | Content, ...]:
        start = "✓" if reader.run.path in self._marked else " ", reader.run.name
        try:
            state, idle = reader.catch_up(), time.time() - reader.run.events.stat().st_mtime
        except (BadInput, OSError):
            return *start, badge("unreadable"), *[""] * (len(self.COLUMNS) - 3)
        told, best = headline(state), best_loss(state)
        return (
            *start,
            badge(activity_of(state)),
            f"{state.step:,}/{state.total_steps:,}" if state.total_steps else "",
            Content.styled(told.word, MOODS[told.mood][1]),
            "" if best == math.inf else loss(best),
            "" if state.loss is None else loss(state.loss),
            Content.styled(
                sparkline(column(state.curve.losses), max(8, min(40, self.app.size.width - 92))), "$primary"
            ),
            "now" if idle < 60 else f"{duration(idle // 60 * 60)} ago".replace(" 00s", ""),
        )

    def _chosen_run(self) -> RunReader | None:
        try:
            if reader := self._readers.get(self.chosen):
                reader.check_format()
        except BadInput as problem:
            complain(self.app, str(problem))
            return None
        return reader

    def open_the_row(self) -> None:
        self.action_attach()

    def action_attach(self) -> None:
        if reader := self._chosen_run():
            self.app.push_screen(Monitor(Link(reader.run, read_only=self.is_read_only)))

    def action_replay(self) -> None:
        if reader := self._chosen_run():
            self.app.push_screen(Monitor(Replay(reader.run)))

    def action_resume(self) -> None:
        if not (reader := self._chosen_run()):
            return
        if reader.state.is_down:
            offer_resume(self.app, reader.run, reader.state)
        else:
            complain(self.app, f"The run is {reader.state.state}, so there is nothing to resume.")

    def action_stop(self) -> None:
        if reader := self._chosen_run():
            (link := Link(reader.run)).poll()
            Steering(self.app, link).stop()

    def action_use(self, purpose: str) -> None:
        from moro_tui.model_actions import use

        if reader := self._chosen_run():
            use(self.app, purpose, reader.run, reader.state)

    def action_new_run(self) -> None:
        from moro_tui.new_run import NewRun

        NewRun(self.app, list(filter(None, map(_model_to_offer, self._readers.values())))).pick_a_file()

    def action_sort(self) -> None:
        self._order = next(self._orders)
        self.fill()

    def action_mark(self) -> None:
        if reader := self._chosen_run():
            self._marked ^= {reader.run.path}
            self.fill()
            self.table.action_cursor_down()

    def action_compare(self) -> None:
        from moro_tui.screens.compare import Compare

        paths = [path for path in self._readers if path in self._marked] or self.items
        if paths:
            self.app.push_screen(Compare([self._readers[path] for path in paths]))


def _model_to_offer(reader: RunReader) -> str:
    """Return a run's model, unless it is a script's, or lies in the run as the demo's toy does."""
    name = str(reader.state.settings.get("model.name") or "")
    return "" if reader.state.script or Path(name).is_relative_to(reader.run.path.absolute()) else name
