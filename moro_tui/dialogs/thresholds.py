"""Editing the thresholds of a running trainer."""

from collections.abc import Callable
from typing import Any, ClassVar

from textual.binding import BindingType
from textual.content import Content

from moro_core.config.resolve import validate_alone
from moro_core.config.sources import from_mapping
from moro_core.config.thresholds import save_thresholds
from moro_core.errors import BadInput
from moro_core.text import printable
from moro_tui.dialogs.form import Form, FormField

_FIELDS = {
    "healing.spike_factor": ("Spike factor", "A loss above this many times its average has the weights checked."),
    "healing.lr_backoff": ("LR backoff", "A rollback multiplies the learning rate by this."),
    "healing.clamp_percentile": ("Clamp percentile", "A row that does not fit is clamped to this share's length."),
    "memory.safety_margin_mb": ("Safety margin", "The MB that are kept free."),
    "training.learning_rate": ("Learning rate", "At its peak, or auto."),
    "training.save_steps": ("Save every", "The steps between two checkpoints."),
}


class Thresholds(Form):
    HINTS: ClassVar[dict[str, str]] = {"enter": "apply", "ctrl+s": "also for later runs", "escape": "cancel"}
    BINDINGS: ClassVar[list[BindingType]] = [("ctrl+s", "save")]

    def __init__(self, settings: dict[str, Any], steered: dict[str, Any], apply: Callable[..., object]) -> None:
        """`apply` is given an assignment for each value that was changed."""
        self._output_dir, self._steered, self._apply = settings["training.output_dir"], steered, apply
        self._before = {key: _written(settings[key]) for key in _FIELDS}
        super().__init__(
            "Thresholds", [FormField(key, label, self._before[key], why) for key, (label, why) in _FIELDS.items()]
        )

    def outcome(self) -> Content:
        changes = (
            f"{_FIELDS[key][0]}: {self._before[key]} → {_written(value)}" for key, value in self._changes().items()
        )
        return Content.styled("\n".join(changes) or "Nothing is changed yet.", "bold" if self.changed else "$faint")

    def submit(self) -> None:
        self.dismiss()
        if changes := self._changes():
            self._apply(*(f"{key}={value}" for key, value in changes.items()))

    def action_save(self) -> None:
        try:
            if not (tuned := {key: value for key, value in self._steered.items() if key in _FIELDS} | self._changes()):
                raise BadInput("Nothing has been changed, so there is nothing to save.")
            path = save_thresholds(self._output_dir, tuned)
        except BadInput as problem:
            self.refuse(str(problem))
            return
        self.notify(printable(f"Saved to {path}"), markup=False)
        self.submit()

    def _changes(self) -> dict[str, Any]:
        """Return the changed values, checked as settings are."""
        changes = {}
        for key, text in self.changed.items():
            try:
                changes[key] = validate_alone(from_mapping({key: text}, "here")).flat()[key]
            except BadInput as problem:
                raise BadInput(str(problem).replace(f"here: {key}", _FIELDS[key][0])) from None
        return changes


def _written(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.10g}"
