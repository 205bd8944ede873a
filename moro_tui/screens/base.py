"""What every screen has: the key bar, the help, the command palette and the themes. Most have a filter too."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Input

from moro_tui import actions
from moro_tui.dialogs.field import Field
from moro_tui.dialogs.message import Message, Sections
from moro_tui.panes.key_bar import KeyBar
from moro_tui.preferences import NO_KEY

_GROUPS = {
    "Steering": actions.STEERING,
    "The model": actions.MODEL,
    "Screens": actions.TABS,
    "Anywhere": actions.GENERAL,
}


class MoroScreen(Screen[None]):
    ALLOW_SELECT = False
    BINDINGS: ClassVar[list[BindingType]] = list(actions.GENERAL)
    KEY_BAR: ClassVar[tuple[str, ...]] = ()  # the names of actions, the most important first

    def __init__(self) -> None:
        super().__init__()
        self.key_bar = KeyBar(lambda: list(self._for_the_key_bar()), self.key_of)
        self._working: dict[str, Binding] | None = None

    @property
    def working_keys(self) -> dict[str, Binding]:
        """The actions that can be taken now, by their names. They are kept, since every frame asks."""
        if self._working is None:
            active = reversed(self.active_bindings.values())
            self._working = {str(each.binding.id): each.binding for each in active if each.binding.id}
        return self._working

    @property
    def is_read_only(self) -> bool:
        """Whether the monitor was opened with --read-only, which holds for every run that it goes on to."""
        return bool(getattr(self.app, "is_read_only", False))

    def key_of(self, name: str) -> str:
        """Return an action's key as it is shown, or nothing if the action cannot be taken now."""
        binding = self.working_keys.get(name)
        return self.app.get_key_display(binding) if binding and not binding.key.startswith(NO_KEY) else ""

    def label_of(self, binding: Binding) -> str:
        """Return what the key bar says of an action, or nothing to leave it out."""
        return binding.description

    def refresh_bindings(self) -> None:
        super().refresh_bindings()
        self._working = None
        if self.key_bar.is_mounted:
            self.key_bar.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not (self.is_read_only and (action == "new_run" or (action, parameters) == ("use", ("clone",))))

    def action_back(self) -> None:
        if len(self.app.screen_stack) > 1:
            self.app.pop_screen()

    def action_help(self) -> None:
        names = [name for name in reversed(self.working_keys) if self.key_of(name)]
        common = {title: [str(key.id) for key in group if key.id in names] for title, group in _GROUPS.items()}
        groups = {"This screen": [name for name in names if not any(name in each for each in common.values())]} | common
        keys: Sections = [
            (title, [(self.key_of(name), self.working_keys[name].tooltip) for name in group])
            for title, group in groups.items()
            if group
        ]
        self.app.push_screen(Message("Keys", [*keys, *self.more_help()]))

    def more_help(self) -> Sections:
        return []

    def _for_the_key_bar(self) -> Iterator[Binding]:
        for name in (*self.KEY_BAR, "help", "quit"):
            if self.key_of(name) and (label := self.label_of(self.working_keys[name])):
                yield replace(self.working_keys[name], description=label)


class FilteredScreen(MoroScreen):
    """A screen that can show only the entries with some text."""

    def __init__(self) -> None:
        super().__init__()
        self.finder = Field(id="find", placeholder="Filter", compact=True)

    def fill(self) -> None:
        """Show the entries that the filter lets through."""
        raise NotImplementedError

    def footer(self) -> ComposeResult:
        yield from (self.finder, self.key_bar)

    def on_resize(self) -> None:
        self.fill()

    def action_find(self) -> None:
        self.finder.display = True
        self.set_focus(self.finder)

    def on_input_changed(self, _event: Input.Changed) -> None:
        self.fill()

    def on_input_submitted(self) -> None:
        self.finder.display = False
        self.set_focus(self.query_one(str(self.AUTO_FOCUS)))

    def action_back(self) -> None:
        if self.finder.display or self.finder.value:
            self.finder.value = ""
            self.on_input_submitted()
        else:
            super().action_back()
