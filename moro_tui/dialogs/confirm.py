"""A question that takes yes or no."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.screen import ModalScreen
from textual.widgets import Static

from moro_tui.dialogs.frame import Frame, key_hints


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [("y", "dismiss(True)"), ("n,escape", "dismiss(False)")]

    def __init__(self, question: str, detail: str, deed: str) -> None:
        super().__init__()
        self._question, self._detail, self._deed = question, detail, deed

    def compose(self) -> ComposeResult:
        with Frame(self._question):
            yield Static(self._detail, markup=False)
            yield key_hints(y=self._deed, n="cancel")
