"""The main screen: its panes, and the keys."""

import re
import time
from functools import cached_property
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.widgets import Input, Static

from moro_core.text import date_and_time, printable
from moro_tui import actions
from moro_tui.dialogs.field import Field
from moro_tui.dialogs.message import Message
from moro_tui.explanations import explain, summary
from moro_tui.link import Link, News
from moro_tui.panes.chart import Chart
from moro_tui.panes.gauge import MemoryGauge
from moro_tui.panes.heal_log import HealLog
from moro_tui.panes.key_bar import KeyBar
from moro_tui.panes.ladder import LadderPane
from moro_tui.panes.status_bar import StatusBar
from moro_tui.panes.workers import WorkersPane
from moro_tui.replay import Replay
from moro_tui.steering import Steering, complain

_POLL_SECONDS = 0.25
_SECONDS_BETWEEN_ROUTINE_FRAMES = 0.95  # each frame takes the interpreter from a trainer in the same process
_STEERING = {binding.action.partition("(")[0] for binding in actions.STEERING}
_REPLAY = {binding.action.partition("(")[0] for binding in actions.REPLAY}
_BANNERS = {
    "dead": "The trainer has died.",
    "hung": "The trainer has fallen silent.",
    "stopped": "The run is stopped.",
    "crashed": "The run has ended on an error.",
    "gave_up": "The run has given up.",
}


class Monitor(Screen[None]):
    AUTO_FOCUS = "HealLog"
    ALLOW_SELECT = False
    ALLOW_IN_MAXIMIZED_VIEW = "Footer, StatusBar, #find"
    BINDINGS: ClassVar[list[BindingType]] = list(actions.ALL)

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self._status, self._chart, self._heal_log = StatusBar(link), Chart(link), HealLog()
        self._gauge, self._ladder = MemoryGauge(link), LadderPane(link)
        self._workers = WorkersPane(link)
        self._banner, self._finder = Static(id="banner", markup=False), Field(id="find", compact=True)
        self._is_stale, self._drawn_at, self._ending_shown, self._activity = False, 0.0, False, ""

    @cached_property
    def steering(self) -> Steering:
        return Steering(self.app, self.link)

    def compose(self) -> ComposeResult:
        yield self._status
        yield self._banner
        with Horizontal(id="top"):
            yield Vertical(self._chart, self._gauge)
            yield self._ladder
        yield self._workers
        yield self._heal_log
        yield self._finder
        yield KeyBar(show_command_palette=False)

    def on_mount(self) -> None:
        self._poll()
        self.set_interval(_POLL_SECONDS, self._poll)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "resume":
            return self.link.can_resume
        if action in _STEERING:
            applies = action != "drain" or bool(self.link.state.workers)
            return applies and not self.link.read_only and not self.link.state.ended
        return action not in _REPLAY or isinstance(self.link, Replay)

    def _poll(self) -> None:
        trainer = self.link.trainer
        trainer_ended = trainer is not None and trainer.ended  # asked first, so that its last events are read
        self._show(self.link.poll())
        if (self.link.stopping and not trainer and self.link.state.ended) or (
            trainer and trainer_ended and trainer.stop.reason
        ):
            self.app.exit()
        elif trainer and trainer_ended and trainer.failed and not trainer.needs_a_new_process():
            why = re.sub(r"(?m)^\[[A-Z ]+\] ", "", trainer.closing_line)
            self._announce(Message("The run could not go on", [("", why)], is_error=True))
        elif self.link.state.state == "done" and self.link.owns_run and self.link.run:
            self._announce(Message("Finished", summary(self.link.state, self.link.run)))

    def _announce(self, ending: Message) -> None:
        if not self._ending_shown:
            self._ending_shown = True
            self.app.push_screen(ending)

    def _show(self, news: News) -> None:
        if news.starts_over:
            self._heal_log.clear()
        self._heal_log.extend(news.entries)
        for answer in news.answers:
            if answer.status == "refused":
                complain(self.app, f"Refused {answer.action}: {answer.message}")
        for command in news.lost:
            complain(self.app, f"The trainer died before it answered {command.action}. Send it again.")
        self._is_stale |= news.changed or bool(self.link.state.workers)  # their heartbeats age
        if bool(self.link.state.workers) != self._workers.display:
            self._workers.redraw()
            self.refresh_bindings()
        if self._is_stale and (news.urgent or time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_ROUTINE_FRAMES):
            self._is_stale, self._drawn_at = False, time.monotonic()
            for pane in (self._chart, self._gauge, self._ladder, self._workers):
                pane.redraw()
            self._status.redraw()
        elif self.link.stopping or self.link.pending:
            self._status.redraw()
        self._update_banner()

    def _update_banner(self) -> None:
        state = self.link.state
        if (activity := state.state if state.state in (*_BANNERS, "done") else "") != self._activity:
            self._activity = activity
            self.refresh_bindings()
            resume = f" Press {self._key_of('resume')} to resume it." if self.link.can_resume else ""
            if state.script and state.ended and state.is_down:
                resume = printable(f" Run {state.script} again to resume it.")
            self._banner.update(_BANNERS.get(activity, "") + resume)
            self._banner.display = activity in _BANNERS and self.link.run is not None

    def _key_of(self, name: str) -> str:
        bound = (each.binding for each in self.active_bindings.values() if each.binding.id == name)
        return self.app.get_key_display(next(bound, actions.ALL[actions.NAMES.index(name)]))

    def _send(self, action: str) -> None:
        self.steering.send(action)
        self._status.redraw()

    def action_pause(self) -> None:
        self._send("resume" if self.link.pausing else "pause")

    def action_checkpoint(self) -> None:
        self._send("checkpoint")

    def action_margin(self, direction: int) -> None:
        self.steering.move_margin(direction)
        self._status.redraw()

    def action_roll_back(self) -> None:
        self.steering.roll_back()

    def action_thresholds(self) -> None:
        self.steering.edit_thresholds()

    def action_drain(self) -> None:
        if not self._workers.has_focus:
            self.set_focus(self._workers)
            self.notify(f"Choose a worker with the arrow keys, then press {self._key_of('drain')} again.", markup=False)
        elif worker := self._workers.chosen:
            self.steering.drain(worker)

    def action_stop(self) -> None:
        self.steering.stop()

    def action_resume(self) -> None:
        self.steering.resume()

    def action_leave(self) -> None:
        self.steering.leave()

    def action_play(self) -> None:
        if isinstance(self.link, Replay):
            self.link.playing = not self.link.playing
            self._status.redraw()

    def action_speed(self, factor: float) -> None:
        if isinstance(self.link, Replay):
            self.link.change_speed(factor)
            self._status.redraw()

    def action_jump(self, direction: int) -> None:
        if isinstance(self.link, Replay):
            self.link.jump(direction)
            self._poll()

    def action_chart(self, change: str) -> None:
        getattr(self._chart, change)()
        self._chart.redraw()

    def action_explain(self) -> None:
        log = self._heal_log
        candidates = log.entries if log.chosen is None else [log.entries[log.chosen]]
        if entry := next(
            (each for each in reversed(candidates) if each.incident), candidates[-1] if candidates else None
        ):
            self.app.push_screen(Message(date_and_time(entry.event.time), explain(entry, self.link.state)))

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
        elif len(self.app.screen_stack) > 1:
            self.app.pop_screen()

    def action_toggle_maximise(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)

    def action_open(self, name: str) -> None:
        from moro_tui.screens.details import SCREENS

        self.app.push_screen(SCREENS[name](self.link, self.steering))

    def action_summary(self) -> None:
        if self.link.run:
            self.app.push_screen(Message("Summary", summary(self.link.state, self.link.run)))

    def action_help(self) -> None:
        active = {each.binding.id for each in self.active_bindings.values()}
        sections = [
            (title, "\n".join(f"{self._key_of(str(key.id)):>6}  {key.tooltip}" for key in group if key.id in active))
            for title, group in actions.GROUPS.items()
        ]
        marks = "▼2 a heal and its level   ◆ certified   ◇ not yet   • validation\n╌ spike threshold   ✗ rejected spike"
        self.app.push_screen(Message("Keys", [*(each for each in sections if each[1]), ("In the chart", marks)]))
