"""The last step before a run starts: its main settings, whether it fits, when it starts, and its command line."""

import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import ClassVar

import msgspec
from textual.binding import Binding, BindingType
from textual.content import Content

from moro_core.cli.plan_report import verdict
from moro_core.errors import BadInput
from moro_core.launch.waiting import awaited_by
from moro_core.planning.memory_plan import MemoryPlan
from moro_core.run.directory import RunDirectory
from moro_core.text import counted, printable, size
from moro_tui.dialogs.command import CommandDialog
from moro_tui.dialogs.form import Form, FormField
from moro_tui.dialogs.frame import text_width
from moro_tui.draft import Draft, assignments_in, typed, words_in
from moro_tui.link import Link
from moro_tui.process import MoroProcess, as_typed, command_line
from moro_tui.screens.monitor import Monitor

_EXCLUDE = "dataset.exclude"
_MAIN = {
    "training.learning_rate": ("Learning rate", "At its peak. auto is 2e-4 for LoRA, and 2e-5 for all weights."),
    "training.epochs": ("Epochs", "How often each row is trained."),
    "training.max_steps": ("Steps", "How many steps the run has."),
    "model.name": ("Model", "A name on the Hub, or a folder."),
    "adapter.r": ("LoRA rank", "A higher rank can learn more, and needs more memory."),
    "project.name": ("Name", "The name of the run, and of its folder."),
}


class LaunchForm(Form):
    HINTS: ClassVar[dict[str, str]] = {"enter": "start", "ctrl+f": "does it fit?", "escape": "back"}
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+f", "plan", priority=True)]

    def __init__(self, title: str, draft: Draft, go_back: Callable[[Draft], object] | None = None) -> None:
        """A form with a step to `go_back` to is that of a new run, which is fitted to the card at once."""
        self._first, self._go_back = draft, go_back
        self._usual = replace(draft, values={}).settings().flat()
        settings = draft.settings().flat()
        moot = {"training.epochs" if settings["training.max_steps"] else "training.max_steps"}
        moot |= set() if settings["adapter.type"] == "lora" else {"adapter.r"}
        moot |= {"model.name"} if go_back else set()  # the step before is for that
        self._main = [key for key in _MAIN if key not in moot]
        others = [f"{key}={text}" for key, text in draft.values.items() if key not in {*self._main, _EXCLUDE}]
        last = _last_in_line()
        fields = [
            *(FormField(key, _MAIN[key][0], typed(settings[key]), _MAIN[key][1]) for key in self._main),
            FormField("after", "Start after", last, "A run that has to end first. Empty: start now."),
            FormField(
                _EXCLUDE, "Exclude rows", shlex.join(settings[_EXCLUDE]), "Rows to leave out, each as FILE:LINE."
            ),
            FormField(
                "others",
                "Other settings",
                shlex.join(others),
                "Any others, such as adapter.dropout=0.05 project.seed=1",
            ),
        ]
        super().__init__(title, fields)
        self._planner: MoroProcess | None = None
        self._planned: list[str] = []  # the flags that the plan is for
        self._plan, self._follows_advice = Content(), go_back is not None

    def on_mount(self) -> None:
        self.set_interval(0.2, self._poll_the_plan)
        if self._go_back:
            self.action_plan()

    def on_unmount(self) -> None:
        self._end_the_plan()

    def action_cancel(self) -> None:
        self.dismiss()
        draft = self._first
        with suppress(BadInput):
            (typed_so_far := self._draft()).settings()
            draft = typed_so_far
        if self._go_back:
            self._go_back(draft)

    def outcome(self) -> Content:
        draft, lines = self._draft(), [Content.styled(note, "$warning") for note in self._first.notes]
        command = command_line(draft.launch(self._after()), text_width(self.app))
        if self._plan and (self._planner or self._planned == draft.flags()):
            lines.append(self._plan)
        return Content("\n").join([*lines, command])

    def submit(self) -> None:
        """Start it. The form stays until that has worked, so that nothing has to be typed again."""
        self._end_the_plan()
        draft, app = self._draft(), self.app

        def watch() -> None:
            self.dismiss()
            app.push_screen(Monitor(Link(draft.run())))

        app.push_screen(CommandDialog("Starting the run", draft.launch(self._after()), then=watch))

    def action_plan(self) -> None:
        with suppress(BadInput):  # the form shows it already
            self._end_the_plan()
            self._planned = self._draft().flags()
            self._planner = MoroProcess(["plan", *self._planned, "--json"], self.app.size.width)
            self._plan = Content.styled("Working out whether it fits...", "$faint")
        self.check()

    def _draft(self) -> Draft:
        texts = self.values
        if empty := next((key for key in self._main if not texts[key]), None):
            raise BadInput(f"{_MAIN[empty][0]}: give a value.")
        main = {key: texts[key] for key in self._main} | {_EXCLUDE: typed(words_in(texts[_EXCLUDE]))}
        if twice := next((key for key in assignments_in(texts["others"]) if key in main), None):
            raise BadInput(f"{twice} has a field of its own. Take it out of the other settings.")
        values = {key: text for key, text in main.items() if text != typed(self._usual[key])}
        return replace(self._first, values=values | assignments_in(texts["others"]))

    def _after(self) -> RunDirectory | None:
        return RunDirectory.find(name) if (name := self.values["after"]) else None

    def _poll_the_plan(self) -> None:
        if not (planner := self._planner):
            return
        planner.poll()
        if planner.code is None:
            return
        self._end_the_plan()
        if planner.code:
            self._plan = Content.styled(f"✗ {printable(planner.problem)}", "$error")
        else:
            self._take(msgspec.json.decode(planner.output.splitlines()[-1], type=MemoryPlan))
        self.check()

    def _take(self, plan: MemoryPlan) -> None:
        advice = {key: typed(value) for each in plan.recommendations for key, value in each.settings.items()}
        assignments = shlex.join(f"{key}={text}" for key, text in advice.items())
        if advice and self._follows_advice and not self.values["after"]:  # a live run's memory will be free by then
            self._follows_advice = False
            self.fields["others"].rewrite(f"{self.values['others']} {assignments}".strip())
            self.action_plan()
            return
        with suppress(BadInput):
            need = f"{size(plan.peak_mb or 0)} at most, of {size(plan.usable_mb)} usable on {plan.device}"
            lines = [f"{verdict(plan, self._draft().settings())} {counted(plan.steps or 0, 'step')}; {need}."]
            lines += [f"Other processes hold {size(plan.others_mb)} now."] if self.values["after"] else []
            lines += [*(each.reason for each in plan.recommendations), *([f"Add: {assignments}"] if advice else [])]
            mark, colour = ("✓", "$success") if plan.fits else ("✗", "$error")
            self._plan = Content.styled(printable(f"{mark} {' '.join(lines)}"), colour)

    def _end_the_plan(self) -> None:
        if planner := self._planner:
            self._planner = None
            self._plan = Content()
            planner.kill()
            planner.close()


def _last_in_line() -> str:
    """Return the run here that trains or waits, and that no other waits for."""
    live = [run for run in RunDirectory.all_here() if run.has_trainer()]
    awaited = set(map(awaited_by, live))
    return next((as_typed(run.path) for run in live if str(run.path.resolve()) not in awaited), "")
