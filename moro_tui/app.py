"""The application: wiring only."""

import os
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar

from textual import events
from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.filter import LineFilter, NoColor
from textual.screen import Screen

from moro_core.run.commands import StopFlag
from moro_core.text import printable
from moro_tui import actions
from moro_tui.filters import AsciiOnly
from moro_tui.key_order import KeyOrder
from moro_tui.link import Link
from moro_tui.preferences import NO_KEY, Preferences
from moro_tui.replay import Replay
from moro_tui.screens.monitor import Monitor
from moro_tui.terminal import Terminal

_SECONDS_BETWEEN_CHECKS = 0.5


class MoroApp(App[None]):
    CSS_PATH = "moro.tcss"
    TITLE = "moro"
    HORIZONTAL_BREAKPOINTS = [(0, "-tiny"), (76, "-narrow"), (100, "-medium"), (120, "-broad"), (150, "-wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "-short"), (22, "-tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", show=False, priority=True)]

    def __init__(
        self,
        link: Link | None,
        *,
        terminal: Terminal | None = None,
        leave: StopFlag | None = None,
        ascii_only: bool = False,
    ) -> None:
        self._extra_filters: list[LineFilter] = [AsciiOnly()] if ascii_only else []
        if os.environ.get("NO_COLOR"):
            self._extra_filters.append(NoColor())
        super().__init__()
        self.link, self._terminal, self._leave = link, terminal, leave or StopFlag()
        self.is_read_only = link is not None and link.read_only and not isinstance(link, Replay)
        self.animation_level = "none"  # every frame of one would cross the connection
        self._preferences = Preferences({name: each.key for name, each in actions.BY_NAME.items()}, actions.GIVE_WAY)
        self.key_order = KeyOrder(self)
        built_in = set(self.available_themes) - set(self._preferences.themes)
        for theme in self._preferences.themes.values():
            self.register_theme(theme)
        self.theme = self._preferences.theme(has_few_colours=self.console.color_system == "standard")
        for name in built_in:
            self.unregister_theme(name)

    def get_default_screen(self) -> Screen[Any]:
        if self.link:
            return Monitor(self.link)
        from moro_tui.screens.home import Home

        return Home()

    def get_theme_variable_defaults(self) -> dict[str, str]:
        return {"faint": "grey", "frame": "grey"}  # the stylesheet is read before a theme is chosen

    def get_key_display(self, binding: Binding) -> str:
        return "enter" if binding.key == "enter" else super().get_key_display(binding)  # few fonts have its symbol

    def get_line_filters(self) -> Sequence[LineFilter]:
        return [*super().get_line_filters(), *self._extra_filters]

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for active in {each.binding.id: each for each in screen.active_bindings.values()}.values():
            if (binding := active.binding).id and binding.id != "palette":
                key = "" if binding.key.startswith(NO_KEY) else f"Key: {self.get_key_display(binding)}"
                yield SystemCommand(binding.tooltip, key, partial(self.run_action, binding.action, active.node))
        for name in self._preferences.themes:
            yield SystemCommand(f"Theme: {name}", "", partial(self._choose_theme, name))

    async def on_event(self, event: events.Event) -> None:
        if not self.key_order.holds_back(event):
            await super().on_event(event)

    def on_mount(self) -> None:
        self.run_worker(self.key_order.admit_in_turn())
        self.set_keymap(self._preferences.keys)
        for problem in self._preferences.problems:
            self.notify(printable(problem), severity="warning", markup=False, timeout=15)
        if self._terminal:  # Textual would drop what is printed; descriptor 2 leads to the log
            sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
        self.set_interval(_SECONDS_BETWEEN_CHECKS, self._check_surroundings)

    def on_ready(self) -> None:
        """Start the trainer only after the first frame, because importing torch holds the interpreter for seconds."""
        if self.link and self.link.trainer:
            self.link.trainer.start()

    def _check_surroundings(self) -> None:
        trainer, terminal = self.link.trainer if self.link else None, self._terminal
        if self._leave.reason or (terminal and terminal.is_gone) or (trainer and trainer.needs_a_new_process()):
            self.exit()
        elif terminal and terminal.needs_repaint():
            self.screen.refresh(layout=True)
        if terminal and trainer and trainer.directory:
            terminal.log_to(trainer.directory.output)

    async def action_runs(self) -> None:
        from moro_tui.screens.home import Home

        if not (home := next((screen for screen in self.screen_stack if isinstance(screen, Home)), None)):
            self.push_screen(Home())
        while home and self.screen is not home:
            await self.pop_screen()

    def action_next_theme(self) -> None:
        names = list(self._preferences.themes)
        self._choose_theme(names[(names.index(self.theme) + 1) % len(names)])

    def _choose_theme(self, name: str) -> None:
        self.theme = name
        self._preferences.remember_theme(name)

    async def action_quit(self) -> None:
        """Quit from any screen by way of the first monitor, which knows what quitting would stop."""
        monitor = self.screen_stack[0]
        if not isinstance(monitor, Monitor):
            self.exit()
            return
        while len(self.screen_stack) > 1:
            await self.pop_screen()
        monitor.steering.leave()
