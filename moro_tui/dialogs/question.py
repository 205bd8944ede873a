"""A question whose answers are single keys."""

from collections.abc import Callable, Mapping

from textual import events
from textual.app import ComposeResult
from textual.screen import ModalScreen
from textual.widgets import Static

from moro_core.text import printable
from moro_tui.dialogs.frame import Body, Frame, Hints


class Question(ModalScreen[None]):
    def __init__(self, question: str, detail: str, choices: Mapping[str, tuple[str, Callable[[], object]]]) -> None:
        super().__init__()
        self._question, self._detail, self._choices = question, detail, choices

    def compose(self) -> ComposeResult:
        with Frame(self._question):
            yield Body(Static(printable(self._detail), markup=False, classes="section"))
            yield Hints({key: deed for key, (deed, _) in self._choices.items()} | {"n": "cancel"})

    def on_key(self, event: events.Key) -> None:
        if self.is_active and event.key in (*self._choices, "n", "escape"):
            event.stop()
            self.dismiss()
            if event.key in self._choices:
                self._choices[event.key][1]()
