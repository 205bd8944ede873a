"""Using a run from any screen: chatting with its model, evaluating it, exporting it, and cloning the run."""

from itertools import count
from pathlib import Path
from typing import Any

from textual.app import App
from textual.content import Content

from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState
from moro_core.run.verdict import best_step
from moro_core.text import listed
from moro_tui.dialogs.command import CommandDialog
from moro_tui.dialogs.form import Form, FormField
from moro_tui.dialogs.frame import text_width
from moro_tui.dialogs.launch import LaunchForm
from moro_tui.draft import Draft
from moro_tui.process import as_typed, command_line
from moro_tui.screens.chat import Chat
from moro_tui.steering import complain, rows_to_leave_out

_YES, _NO = {"y", "yes", "true"}, {"n", "no", "false", ""}


def use(app: App[Any], purpose: str, run: RunDirectory, state: RunState, step: int | None = None) -> None:
    """Open the chat or the form for a purpose. It takes the weights of `step` if those are kept, or else the best."""
    if state.script:
        complain(app, f"{state.script} trains this run and saves its model, so moro cannot do that.")
    elif purpose == "clone":
        try:
            app.push_screen(LaunchForm(f"Clone {run.name}", Draft.like(run, state, rows_to_leave_out(run))))
        except BadInput as problem:
            complain(app, str(problem))
    elif not (kept := _kept_steps(state)):
        complain(app, "The run has no trained checkpoint yet.")
    else:
        chosen = next(each for each in (step, best_step(state), kept[-1]) if each and each in kept)
        screens = {"chat": Chat, "evaluate": _Evaluate, "export": _Export}
        app.push_screen(screens[purpose](run, state, chosen))


def _kept_steps(state: RunState) -> list[int]:
    return sorted({*state.checkpoints, state.step if state.completed else 0} - {0})


class _CommandForm(Form):
    """The flags of a command on a run's weights."""

    def __init__(self, title: str, run: RunDirectory, state: RunState, step: int, fields: list[FormField]) -> None:
        self._title, self._run, self._kept = title, run, list(map(str, _kept_steps(state)))
        best = f" The best is {best_step(state)}." if best_step(state) else ""
        meaning = f"best, last, or one of {listed(self._kept[::-1])}.{best}"
        super().__init__(title, [*fields, FormField("step", "Step", str(step), meaning)])

    def arguments(self) -> list[str]:
        raise NotImplementedError

    def flags(self, *names: str) -> list[str]:
        if self.values["step"] not in {"best", "last", "0", *self._kept}:
            raise BadInput(f"Step: give best, last, or one of {listed(self._kept[::-1])}.")
        return [word for name in ("step", *names) if (text := self.values[name]) for word in (f"--{name}", text)]

    def outcome(self) -> Content:
        return command_line(self.arguments(), text_width(self.app))

    def submit(self) -> None:
        self.app.switch_screen(CommandDialog(self._title, self.arguments()))


class _Evaluate(_CommandForm):
    def __init__(self, run: RunDirectory, state: RunState, step: int) -> None:
        held_out = state.ready.validation_samples if state.ready else 0
        fields = [
            FormField("limit", "Rows", "", "Use only this many rows, which is quicker. Empty: all."),
            FormField("data", "Data", "", f"A file to evaluate on. Empty: the run's {held_out:,} held-out rows."),
        ]
        super().__init__(f"Evaluate {run.name}", run, state, step, fields)

    def arguments(self) -> list[str]:
        if (limit := self.values["limit"]) and not (limit.isdecimal() and int(limit)):
            raise BadInput("Rows: give a whole number, or leave it empty.")
        return ["eval", as_typed(self._run.path), *self.flags("data", "limit")]


class _Export(_CommandForm):
    def __init__(self, run: RunDirectory, state: RunState, step: int) -> None:
        names = (f"{run.name}-model{f'-{number}' if number > 1 else ''}" for number in count(1))
        fields = [
            FormField(
                "folder", "Folder", next(name for name in names if not Path(name).exists()), "A new or empty folder."
            ),
            FormField("merge", "Merge", "no", "yes: a whole model that needs no peft. no: only the adapter."),
            FormField("ollama", "Ollama", "", "A name, to also merge the model and import it into Ollama."),
        ]
        is_lora = state.settings.get("adapter.type") == "lora"
        super().__init__(
            f"Export {run.name}", run, state, step, [each for each in fields if is_lora or each.name != "merge"]
        )

    def arguments(self) -> list[str]:
        if not (folder := self.values["folder"]):
            raise BadInput("Folder: name a new or empty one.")
        if (merge := self.values.get("merge", "").lower()) not in _YES | _NO:
            raise BadInput("Merge: give yes or no.")
        paths = as_typed(self._run.path), as_typed(Path(folder).expanduser())
        return ["export", *paths, *self.flags("ollama"), *(["--merge"] if merge in _YES else [])]
