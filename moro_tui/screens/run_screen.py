"""What the screens of one run share: the lines at the top, the tabs, and the keys that steer it or use its model."""

from functools import cached_property
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from moro_tui import actions
from moro_tui.link import Link
from moro_tui.panes.pane import OfARun
from moro_tui.panes.status_bar import StatusBar
from moro_tui.panes.tabs import MONITOR, Tabs
from moro_tui.panes.verdict_line import VerdictLine
from moro_tui.replay import Replay
from moro_tui.screens.base import MoroScreen
from moro_tui.steering import Steering

_STEERING = {binding.action.partition("(")[0] for binding in actions.STEERING}


class RunScreen(OfARun, MoroScreen):
    TAB: ClassVar[str]
    BINDINGS: ClassVar[list[BindingType]] = [
        *(binding for binding in actions.STEERING if binding.id != "drain"),
        *actions.MODEL,
        *actions.TABS,
    ]

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.status_bar, self.verdict_line = StatusBar(link), VerdictLine(link, self.key_of)
        self._tabs = Tabs(self.TAB, self.key_of)
        self._keys_depend_on: object = None

    @cached_property
    def steering(self) -> Steering:
        return Steering(self.app, self.link)

    @property
    def chosen_step(self) -> int | None:
        """The step whose weights the screen points at, if any."""
        return None

    def header(self) -> ComposeResult:
        yield from (self.status_bar, self.verdict_line, self._tabs)

    def on_mount(self) -> None:
        if self.TAB != MONITOR:  # which polls the run for all of them
            self.set_interval(0.5, self.redraw_the_header)

    def on_screen_resume(self) -> None:
        self._keys_depend_on = None
        self.call_after_refresh(self.redraw_the_header)

    def redraw_the_header(self) -> None:
        if not self.is_active:  # under a dialog, none of its keys work
            self.status_bar.redraw()
            return
        self.follow_with_the_keys()
        self.status_bar.redraw()
        self.verdict_line.redraw()

    def follow_with_the_keys(self) -> None:
        """Show the keys that work now, if those may have changed."""
        state = self.state
        now = (
            state.ended,
            state.is_down,
            state.state == "queued",
            bool(state.workers),
            self._has_a_model,
            self.link.pausing,
        )
        if now != self._keys_depend_on:
            self._keys_depend_on = now
            self.refresh_bindings()
            self._tabs.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        link, state = self.link, self.state
        if action == "resume":
            return link.can_resume
        if action == "use":
            is_usable = bool(state.settings) if parameters == ("clone",) else self._has_a_model
            is_usable = is_usable and not state.script and not isinstance(link, Replay)
            return is_usable and super().check_action(action, parameters)
        if action in _STEERING:
            return not link.read_only and not state.ended and (action == "stop" or state.state != "queued")
        return True

    def label_of(self, binding: Binding) -> str:
        if binding.id == "pause" and self.link.pausing:
            return "go on"
        if binding.id == "stop":
            return "leave the queue" if self.state.state == "queued" else ""
        return binding.description

    @property
    def _has_a_model(self) -> bool:
        return self.state.completed or any(self.state.checkpoints)

    def action_open(self, name: str) -> None:
        if name == self.TAB:
            return
        if name == MONITOR:
            self.app.pop_screen()
            return
        from moro_tui.screens import answers, details, samples  # not before the first frame

        tabs = (details.Checkpoints, details.Ledger, details.Health, details.Config, details.Summary)
        screen = next(tab for tab in (*tabs, samples.Samples, answers.Answers) if name == tab.TAB)(self.link)
        (self.app.push_screen if self.TAB == MONITOR else self.app.switch_screen)(screen)

    def action_use(self, purpose: str) -> None:
        from moro_tui.model_actions import use

        if self.link.run:
            use(self.app, purpose, self.link.run, self.state, step=self.chosen_step)

    def action_pause(self) -> None:
        self._send("resume" if self.link.pausing else "pause")

    def action_checkpoint(self) -> None:
        self._send("checkpoint")

    def action_margin(self, direction: int) -> None:
        self.steering.move_margin(direction)
        self.redraw_the_header()

    def action_roll_back(self) -> None:
        self.steering.roll_back()

    def action_thresholds(self) -> None:
        self.steering.edit_thresholds()

    def action_stop(self) -> None:
        self.steering.stop()

    def action_resume(self) -> None:
        self.steering.resume()

    def _send(self, action: str) -> None:
        self.steering.send(action)
        self.redraw_the_header()
