"""A choice from a list that follows what is typed."""

from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from moro_tui.dialogs.field import Field
from moro_tui.dialogs.frame import Frame, Hints
from moro_tui.panes.pane import one_line


class Choice(NamedTuple):
    value: str
    note: str = ""
    leads_on: bool = False  # like a folder: choosing it only types it


class Picker(ModalScreen[None]):
    AUTO_FOCUS = "Field"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "cancel"),
        Binding("down", "move(1)", priority=True),
        Binding("up", "move(-1)", priority=True),
        Binding("tab", "complete", priority=True),
    ]

    def __init__(
        self,
        title: str,
        question: str,
        choices_for: Callable[[str], Sequence[Choice]],
        then: Callable[[str | None], None],
    ) -> None:
        """`then` is given the chosen value, or None."""
        super().__init__()
        self._then = then
        self._heading, self._question, self._choices_for = title, question, choices_for
        self._field = Field(placeholder="Type to search", compact=True, select_on_focus=False)
        self._list, self._choices = OptionList(compact=True), list[Choice]()
        self._list.can_focus = False

    def compose(self) -> ComposeResult:
        with Frame(self._heading, classes="-reading -list"):
            yield Static(self._question, markup=False, classes="section")
            yield self._field
            yield self._list
            yield Hints({"up": "choose", "tab": "complete", "enter": "go on", "escape": "back"})

    def on_mount(self) -> None:
        self.on_input_changed()

    def on_input_changed(self) -> None:
        self._choices = list(self._choices_for(self._field.value.strip()))
        options = [Content.assemble(one_line(each.value), (f"  {each.note}", "dim")) for each in self._choices]
        self._list.set_options(options).highlighted = 0 if options else None

    def action_move(self, direction: int) -> None:
        (self._list.action_cursor_down if direction > 0 else self._list.action_cursor_up)()

    def action_complete(self) -> None:
        if self._list.highlighted is not None:
            self._field.value = self._choices[self._list.highlighted].value
            self._field.action_end()

    def on_input_submitted(self) -> None:
        if self._list.highlighted is None:
            return
        if (choice := self._choices[self._list.highlighted]).leads_on:
            self.action_complete()
        else:
            self.dismiss()
            self._then(choice.value)

    def action_cancel(self) -> None:
        self.dismiss()
        self._then(None)

    def on_option_list_option_selected(self) -> None:
        self.on_input_submitted()
