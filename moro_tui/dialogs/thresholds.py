"""Editing the thresholds of a running trainer."""

from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Label, Static

from moro_core.config.resolve import validate_alone
from moro_core.config.sources import from_mapping
from moro_core.config.thresholds import save_thresholds
from moro_core.errors import BadInput
from moro_core.text import printable
from moro_tui.dialogs.field import Field
from moro_tui.dialogs.frame import Dialog, Frame, key_hints

_FIELDS = {
    "healing.spike_factor": ("Spike factor", "roll back above this × the ema"),
    "healing.lr_backoff": ("LR backoff", "× the learning rate per rollback"),
    "healing.clamp_percentile": ("Clamp percentile", "of the samples' lengths"),
    "memory.safety_margin_mb": ("Safety margin", "MB kept free"),
    "training.learning_rate": ("Learning rate", "at its peak, or auto"),
    "training.save_steps": ("Save every", "steps"),
}


class Thresholds(Dialog[list[str]]):
    """Returns an assignment for each value that was changed."""

    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        ("escape", "dismiss([])"),
        ("down", "app.focus_next"),
        ("up", "app.focus_previous"),
        ("ctrl+s", "save"),
    ]

    def __init__(self, settings: dict[str, Any], steered: dict[str, Any]) -> None:
        super().__init__()
        self._output_dir, self._steered = settings["training.output_dir"], steered
        self._shown = {key: value if isinstance(value := settings[key], str) else f"{value:.10g}" for key in _FIELDS}

    def compose(self) -> ComposeResult:
        with Frame("Thresholds") as frame:
            frame.can_focus = False
            for key, (label, meaning) in _FIELDS.items():
                with Horizontal(classes="field"):
                    yield Label(label, classes="name")
                    yield Field(self._shown[key], name=key, compact=True)
                    yield Label(meaning, classes="meaning")
            yield Static(id="problem", markup=False)
            yield key_hints({"enter": "apply", "ctrl+s": "also for later runs", "escape": "cancel"})

    def on_input_changed(self) -> None:
        self._changes()

    def on_input_submitted(self) -> None:
        if (changes := self._changes()) is not None:
            self.dismiss([f"{key}={value}" for key, value in changes.items()])

    def action_save(self) -> None:
        if (changes := self._changes()) is None:
            return
        try:
            if not (tuned := {key: value for key, value in self._steered.items() if key in _FIELDS} | changes):
                raise BadInput("Nothing has been changed, so there is nothing to save.")
            path = save_thresholds(self._output_dir, tuned)
        except BadInput as problem:
            self.query_one("#problem", Static).update(printable(str(problem)))
            return
        self.notify(printable(f"Saved to {path}"), markup=False)
        self.on_input_submitted()

    def _changes(self) -> dict[str, Any] | None:
        """Return the changed values, checked as settings are. If one is wrong, show the problem and return None."""
        changes, problems = {}, list[str]()
        for field in self.query(Input):
            key, text, count = str(field.name), field.value.strip(), len(problems)
            try:
                if text != self._shown[key]:
                    changes[key] = validate_alone(from_mapping({key: text}, "here")).flat()[key]
            except BadInput as problem:
                problems.append(printable(str(problem).replace(f"here: {key}", _FIELDS[key][0])))
            field.set_class(len(problems) > count, "-wrong")
        self.query_one("#problem", Static).update(problems[0] if problems else "")
        return None if problems else changes
