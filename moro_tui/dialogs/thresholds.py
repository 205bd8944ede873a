"""Editing the healing thresholds of a running trainer."""

from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from moro_core.config.resolve import resolve
from moro_core.config.sources import from_mapping
from moro_core.errors import BadInput
from moro_core.text import printable
from moro_tui.dialogs.frame import Frame, key_hints

_FIELDS = {
    "healing.spike_factor": ("Spike factor", "roll back above this × the ema"),
    "healing.lr_backoff": ("Rate backoff", "× the rate at each rollback"),
    "healing.clamp_percentile": ("Clamp percentile", "of the samples' lengths"),
    "memory.safety_margin_mb": ("Safety margin", "MB kept free"),
}


class Thresholds(ModalScreen[list[str]]):
    """Returns an assignment for each value that was changed."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "dismiss([])"),
        ("down", "app.focus_next"),
        ("up", "app.focus_previous"),
    ]

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self._shown = {key: f"{settings[key]:.10g}" for key in _FIELDS}

    def compose(self) -> ComposeResult:
        with Frame("Thresholds") as frame:
            frame.can_focus = False
            for key, (label, meaning) in _FIELDS.items():
                with Horizontal(classes="field"):
                    yield Label(label, classes="name")
                    yield Input(self._shown[key], name=key, compact=True)
                    yield Label(meaning, classes="meaning")
            yield Static(id="problem", markup=False)
            yield key_hints(enter="apply", tab="next", esc="cancel")

    def on_input_changed(self) -> None:
        self._check()

    def on_input_submitted(self) -> None:
        if self._check():
            self.dismiss([f"{key}={text}" for key, text in self._typed().items() if text != self._shown[key]])

    def _typed(self) -> dict[str, str]:
        return {str(field.name): field.value.strip() for field in self.query(Input)}

    def _check(self) -> bool:
        problems = {key: _problem(key, text) for key, text in self._typed().items()}
        for field in self.query(Input):
            field.set_class(bool(problems[str(field.name)]), "-wrong")
        self.query_one("#problem", Static).update(next(filter(None, problems.values()), ""))
        return not any(problems.values())


def _problem(key: str, text: str) -> str:
    """By the rules of the settings themselves, so that the dialog and the trainer cannot disagree."""
    try:
        resolve(from_mapping({"model.name": "any", "dataset.source": "any", key: text}, "here"))
    except BadInput as problem:
        return printable(str(problem).replace(f"here: {key}", _FIELDS[key][0]))
    return ""
