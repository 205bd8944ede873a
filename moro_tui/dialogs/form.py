"""A dialog of fields, which says what Enter would do with them, or why it cannot."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Label, Static

from moro_core.errors import BadInput
from moro_core.text import printable
from moro_tui.dialogs.field import Field
from moro_tui.dialogs.frame import Body, Frame, Hints


class FormField(NamedTuple):
    """One field of a form."""

    name: str
    label: str
    value: str
    meaning: str


class Form(ModalScreen[None]):
    AUTO_FOCUS = "Field"
    HINTS: ClassVar[dict[str, str]] = {"enter": "go on", "escape": "cancel"}
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "cancel"),
        Binding("down", "app.focus_next", priority=True),  # or on a small screen the dialog would scroll instead
        Binding("up", "app.focus_previous", priority=True),
        ("pagedown", "scroll(1)"),
        ("pageup", "scroll(-1)"),
    ]

    def __init__(self, title: str, fields: Sequence[FormField]) -> None:
        super().__init__()
        self._heading, self._defined = title, {each.name: each for each in fields}
        self.fields = {each.name: Field(printable(each.value), name=each.name, compact=True) for each in fields}
        self._meaning, self._outcome = Static(id="meaning", markup=False), Static(id="outcome")

    def outcome(self) -> Content:
        """Return what Enter would do, or raise `BadInput`."""
        raise NotImplementedError

    def submit(self) -> None:
        """Act on values that `outcome` has accepted."""
        raise NotImplementedError

    @property
    def values(self) -> dict[str, str]:
        return {name: field.value.strip() for name, field in self.fields.items()}

    @property
    def changed(self) -> dict[str, str]:
        return {name: text for name, text in self.values.items() if text != self._defined[name].value}

    def compose(self) -> ComposeResult:
        with Frame(self._heading, classes="-reading"):
            with Body(can_focus=False):
                for name, each in self._defined.items():
                    yield Horizontal(Label(f"  {each.label}", markup=False), self.fields[name], classes="field")
                yield self._meaning
                yield self._outcome
            yield Hints(self.HINTS)

    def on_descendant_focus(self) -> None:
        for each, label in zip(self._defined.values(), self.query(Label), strict=True):
            is_chosen = self.fields[each.name] is self.focused
            label.update(f"{'›' if is_chosen else ' '} {each.label}")
            if is_chosen:
                self._meaning.update(printable(f"{each.label}: {each.meaning}"))

    def on_mount(self) -> None:
        self.check()

    def on_input_changed(self) -> None:
        self.check()

    def on_input_submitted(self) -> None:
        if self.check():
            self.submit()

    def action_scroll(self, direction: int) -> None:
        self.query_one(Body).scroll_relative(y=5 * direction, animate=False)

    def action_cancel(self) -> None:
        self.dismiss()

    def check(self) -> bool:
        try:
            self._outcome.update(self.outcome())
        except BadInput as problem:
            self.refuse(str(problem))
            return False
        return True

    def refuse(self, why: str) -> None:
        self._outcome.update(Content.styled(f"✗ {printable(why)}", "$error"))
