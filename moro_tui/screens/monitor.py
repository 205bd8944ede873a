"""The first screen of a run: its panes, and their keys. It follows the run for all the run's other screens too."""

import re
import time
from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.widgets import Input

from moro_core.heap import here_to_stay
from moro_core.run.directory import RunDirectory
from moro_core.text import date_and_time
from moro_tui import actions
from moro_tui.dialogs.field import Field
from moro_tui.dialogs.message import Message, Sections
from moro_tui.digest import last_look, note_a_look
from moro_tui.explanations import explain, explain_the_end, summary
from moro_tui.link import Link, News
from moro_tui.panes.chart import Chart, SmallCharts
from moro_tui.panes.chart_view import ChartView
from moro_tui.panes.gauge import MemoryGauge
from moro_tui.panes.heal_log import HealLog
from moro_tui.panes.ladder import LadderPane
from moro_tui.panes.tabs import MONITOR
from moro_tui.panes.workers import WorkersPane
from moro_tui.replay import Replay
from moro_tui.screens.run_screen import RunScreen
from moro_tui.steering import complain

_POLL_SECONDS, _EAGER_POLL_SECONDS = 0.5, 0.1
_HEADER, _PANES, _SMALL_CHARTS = "header", "panes", "small charts"
_SHARE_OF_A_CORE = {_HEADER: 0.005, _PANES: 0.003, _SMALL_CHARTS: 0.001}
_SHORTEST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.95, 5.0
_REPLAY = {binding.action.partition("(")[0] for binding in actions.REPLAY}
_MARKS = [
    ("•  ★", "A validation, and the best whose weights are kept"),
    ("◆  ◇", "A certified checkpoint, and one that is not yet"),
    ("▼2", "A heal, and its level"),
    ("✗", "A rejected step. At the edge, it lies beyond the chart."),
    ("╌", "The loss above which a step is a spike"),
    ("┊", "The start of an epoch"),
]


class Monitor(RunScreen):
    TAB = MONITOR
    AUTO_FOCUS = "HealLog"
    ALLOW_IN_MAXIMIZED_VIEW = "KeyBar, StatusBar, VerdictLine, #find"
    BINDINGS: ClassVar[list[BindingType]] = [*actions.REPLAY, *actions.CHART, *actions.LOG, actions.BY_NAME["drain"]]
    KEY_BAR = (
        *(
            "play",
            "next_heal",
            "faster",
            "resume",
            "stop",
            "pause",
            "roll_back",
            "explain",
            "cursor_left",
            "thresholds",
        ),
        *("drain", "chat", "evaluate", "export", "clone", "checkpoint", "smoothing", "filter", "margin_up"),
    )

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.view = ChartView(link)
        self._chart, self._small_charts, self._heal_log = Chart(self.view), SmallCharts(self.view), HealLog()
        self._gauge, self._ladder, self._workers = MemoryGauge(link), LadderPane(link), WorkersPane(link)
        self._finder = Field(id="find", compact=True)
        self._stale, self._due_at, self._ending_shown = set[str](), dict[str, float](), False

    @property
    def chosen_step(self) -> int | None:
        return self.view.cursor.step if self.view.cursor else None

    def compose(self) -> ComposeResult:
        yield from self.header()
        with Horizontal(id="top"):
            yield Vertical(self._chart, self._gauge)
            yield self._small_charts
            yield self._ladder
        yield self._workers
        yield self._heal_log
        yield self._finder
        yield self.key_bar

    def on_mount(self) -> None:
        with here_to_stay():  # collections would only walk through a long history again and again
            self._poll()
        if (run := self._run_to_remember) and not self.link.owns_run:
            self.link.last_look = last_look(run, self.state)
            note_a_look(run, self.state)
        self.set_timer(_EAGER_POLL_SECONDS, self._keep_polling)

    def on_unmount(self) -> None:
        if run := self._run_to_remember:
            note_a_look(run, self.state)

    @property
    def _run_to_remember(self) -> RunDirectory | None:
        return None if isinstance(self.link, Replay) else self.link.run

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action in _REPLAY:
            return isinstance(self.link, Replay)
        return (action != "drain" or bool(self.state.workers)) and super().check_action(action, parameters)

    def label_of(self, binding: Binding) -> str:
        if binding.id == "explain":
            return "its rows" if self.view.cursor and self._heal_log.chosen is None else ""
        return "" if binding.id == "cursor_left" and self.view.cursor else super().label_of(binding)

    def more_help(self) -> Sections:
        return [("In the chart", _MARKS)]

    def _keep_polling(self) -> None:
        self._poll()
        is_eager = (
            self.link.pending
            or self.link.stopping
            or (isinstance(self.link, Replay) and self.link.playing and not self.state.ended)
        )
        self.set_timer(_EAGER_POLL_SECONDS if is_eager else _POLL_SECONDS, self._keep_polling)

    def _poll(self) -> None:
        link, trainer = self.link, self.link.trainer
        trainer_ended = trainer is not None and trainer.ended  # asked first, so that its last events are read
        self._show(link.poll())
        if (link.stopping and not trainer and link.state.ended) or (trainer and trainer_ended and trainer.stop.reason):
            self.app.exit()
        elif self._ending_shown or not self.is_active:
            return
        elif trainer and trainer_ended and trainer.failed and not trainer.needs_a_new_process():
            why = re.sub(r"(?m)^\[[A-Z ]+\] ", "", trainer.closing_line)
            self._announce(Message("The run could not go on", [("", why)], is_error=True))
        elif link.state.state == "done" and link.owns_run and link.run:
            self._announce(Message("Finished", summary(link.state, link.run)))

    def _announce(self, ending: Message) -> None:
        self._ending_shown = True
        self.app.push_screen(ending)

    def _show(self, news: News) -> None:
        if news.starts_over:
            self._heal_log.clear()
        self._heal_log.extend(news.entries)
        for answer in news.answers:
            if answer.status == "refused":
                complain(self.app, f"Refused {answer.action}: {answer.message}")
        for message in news.lost:
            complain(self.app, message)
        if news.changed or self.state.workers:  # their heartbeats age
            self._stale |= {_HEADER, _PANES, _SMALL_CHARTS}
        if self.is_current:
            self._redraw_what_is_due(is_urgent=news.urgent)

    def _redraw_what_is_due(self, *, is_urgent: bool) -> None:
        """Redraw each part as often as its cost allows.

        A frame takes the interpreter from a trainer in the same process, and crosses the connection.
        """
        parts: dict[str, list[Callable[[], None]]] = {
            _HEADER: [self.redraw_the_header],
            _PANES: [pane.redraw for pane in (self._chart, self._gauge, self._ladder, self._workers)],
            _SMALL_CHARTS: [self._small_charts.redraw],
        }
        for part, redraws in parts.items():
            cannot_wait = is_urgent and (part != _SMALL_CHARTS or self.state.state != "training")
            if cannot_wait or (part in self._stale and time.monotonic() >= self._due_at.get(part, 0)):
                began = time.thread_time()
                for redraw in redraws:
                    redraw()
                affordable = (time.thread_time() - began) / _SHARE_OF_A_CORE[part]
                self._due_at[part] = time.monotonic() + max(
                    _SHORTEST_WAIT_SECONDS, min(_LONGEST_WAIT_SECONDS, affordable)
                )
                self._stale.discard(part)
        if self.link.stopping or self.link.pending:
            self.status_bar.redraw()

    def action_drain(self) -> None:
        if not self._workers.has_focus:
            self.set_focus(self._workers)
            self.notify(f"Choose a worker with the arrow keys, then press {self.key_of('drain')} again.", markup=False)
        elif worker := self._workers.chosen:
            self.steering.drain(worker)

    def action_play(self) -> None:
        if isinstance(self.link, Replay):
            self.link.playing = not self.link.playing
            self.status_bar.redraw()

    def action_speed(self, factor: float) -> None:
        if isinstance(self.link, Replay):
            self.link.change_speed(factor)
            self.status_bar.redraw()

    def action_jump(self, direction: int) -> None:
        if isinstance(self.link, Replay):
            self.link.jump(direction)
            self._poll()

    def action_chart(self, change: str) -> None:
        before = self.view.cursor
        getattr(self.view, change)()
        if self.view.cursor != before and self._heal_log.chosen is not None:
            self._heal_log.action_scroll_end()  # Enter is for what was chosen last
        self.on_chart_pane_changed()

    def on_chart_pane_changed(self) -> None:
        for pane in (self._chart, self._small_charts, self.key_bar):
            pane.redraw()

    def on_heal_log_chosen(self) -> None:
        self.key_bar.redraw()

    def action_explain(self) -> None:
        log, state = self._heal_log, self.state
        if log.chosen is None and self.view.cursor:
            from moro_tui.screens.samples import Samples

            self.app.push_screen(Samples(self.link, self.view.cursor.step, self.view.rejection))
        elif log.chosen is None and state.is_down and self.link.run:
            self.app.push_screen(Message("Why it is not training", explain_the_end(state, self.link.run)))
        else:
            candidates = log.entries if log.chosen is None else [log.entries[log.chosen]]
            faults = (each for each in reversed(candidates) if each.is_of_a_fault)
            if (entry := next(faults, candidates[-1] if candidates else None)) and self.link.run:
                self.app.push_screen(Message(date_and_time(entry.event.time), explain(entry, state, self.link.run)))

    def on_heal_log_opened(self) -> None:
        self.action_explain()

    def action_find(self, filters: bool) -> None:
        self._heal_log.filters, self._finder.placeholder = filters, "Filter" if filters else "Search"
        self._finder.display = True
        self.set_focus(self._finder)

    def on_input_changed(self, event: Input.Changed) -> None:
        self._heal_log.find(event.value, filters=self._heal_log.filters)

    def on_input_submitted(self) -> None:
        self._finder.display = False
        self.set_focus(self._heal_log)

    def action_next_match(self) -> None:
        self._heal_log.choose_next_match()

    def action_faults_only(self) -> None:
        self._heal_log.faults_only = not self._heal_log.faults_only
        self._heal_log.lay_out()

    def action_back(self) -> None:
        if self._finder.display or self._finder.value:
            self._finder.value = ""
            self.on_input_submitted()
        elif self._heal_log.chosen is not None:
            self._heal_log.action_scroll_end()
            self.key_bar.redraw()
        elif self.view.cursor:
            self.view.cursor = None
            self.on_chart_pane_changed()
        else:
            super().action_back()

    def action_toggle_maximise(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)
