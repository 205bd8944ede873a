"""Training rows by their loss: those of one step, or the run's hardest. A row can be excluded from here."""

import asyncio
import math
import time
from collections.abc import Sequence
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from moro_core.data.passages import Passage, SampleTexts
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.hardness import TrainedSample, hardest_samples, samples_of_step, why_there_are_none
from moro_core.run.rollbacks import before_they_were_trained, price_of_a_rollback
from moro_core.run.sample_losses import read_records
from moro_core.text import listed, printable
from moro_tui import actions
from moro_tui.dialogs.frame import Body, text_width
from moro_tui.dialogs.message import Sections
from moro_tui.dialogs.question import Question
from moro_tui.link import Link
from moro_tui.panes.pane import FAINT, one_line
from moro_tui.panes.sample_text import marked
from moro_tui.process import as_typed, command_line
from moro_tui.replay import Replay
from moro_tui.screens.details import Details
from moro_tui.screens.table import Row
from moro_tui.steering import complain, rows_to_leave_out

_HARDEST_SHOWN, _MOST_OF_A_STEP, _CHARACTERS_IN_A_ROW = 50, 500, 200
_LEAST_SECONDS_BETWEEN_RANKINGS, _SHARE_FOR_RANKING = 5, 0.01


class Samples(Details):
    TAB = "samples"
    COLUMNS = ("Loss", "Usual", "Step", "Row", "Tokens", "Trained text")
    LEFT_OUT_FIRST = ("Tokens", "Usual", "Step")
    WRAPS = False  # the chosen row is shown whole below
    KEY_BAR = ("exclude", "exclude_and_undo", "clone", "chart_reset", "cursor_left", "explain", "back", "filter")
    BINDINGS: ClassVar[list[BindingType]] = [
        *actions.SAMPLES,
        actions.reused("cursor_left", "move(-1)", "The rows of the step before", "step"),
        actions.reused("cursor_right", "move(1)", "The rows of the step after"),
        actions.reused("chart_reset", "show(None)", "The run's hardest rows", "hardest"),
        actions.reused("explain", "open_the_step", "All the rows of this row's step", "its step"),
    ]

    def __init__(self, link: Link, step: int | None = None, rejection: events.Divergence | None = None) -> None:
        """Without a `step`, it lists the hardest rows."""
        super().__init__(link)
        self._step, self._rejection = step, rejection
        self._found: dict[int, events.SampleLoss] | None = None  # by sample; None while they are being read
        self._passages: dict[int, list[Passage] | None] = {}
        self._texts = SampleTexts(link.run, link.state) if link.run else None
        self._read_at: tuple[int, int] | None = None  # the run's rewinds and step
        self._next_reading_at, self._text_shown = 0.0, object()
        self._text, self._text_frame = Static(), Body(id="sample")

    def compose(self) -> ComposeResult:
        yield from self.header()
        yield from self.framed_table()
        with self._text_frame:
            yield self._text
        yield from self.footer()

    def heading(self) -> str:
        if self._rejection and self._rejection.samples:
            return f"Step {self._step:,}, the attempt that was rejected"
        return (
            f"Step {self._step:,}, the highest loss first"
            if self._step
            else "Hardest rows, against what was usual then"
        )

    def if_empty(self) -> str:
        if self._found is None or not self.link.run:
            return "Reading..."
        return why_there_are_none(self.state, self._step) or "This step trained no row."

    def more_help(self) -> Sections:
        how = (
            "A row's loss is set against those of the rows that were trained at about the same time, and averaged over "
            "the epochs. So a wrong answer stands out late in a run too, when all losses are low."
        )
        return [("The hardest rows", how), ("In the text", "⟦Brackets⟧ mark the tokens that are trained.")]

    def label_of(self, binding: Binding) -> str:
        has_a_step = self._step is not None
        applies = {
            "chart_reset": has_a_step,
            "cursor_left": has_a_step,
            "explain": not has_a_step,
            "clone": self.state.ended,
        }
        if binding.id == "exclude" and self.state.ended:
            return "leave out"
        if binding.id == "exclude_and_undo":
            return "exclude and roll back"
        return super().label_of(binding) if applies.get(str(binding.id), True) else ""

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "exclude":
            rolls_back, link = bool(parameters[0]), self.link
            return not (
                isinstance(link, Replay) or link.read_only or link.state.script or (rolls_back and link.state.ended)
            )
        return super().check_action(action, parameters)

    def rows(self) -> list[Row]:
        self._read_if_due()
        return [Row(sample, self._cells(each)) for sample, each in (self._found or {}).items()]

    def _cells(self, each: events.SampleLoss) -> Sequence[str | Content]:
        name, passages = self.state.name_of(each.place), self._passages.get(each.sample) or ()
        words = (
            word for passage in passages if passage.trained for word in passage.text[:_CHARACTERS_IN_A_ROW].split()
        )
        text = Content(one_line(" ".join(words)[:_CHARACTERS_IN_A_ROW]))
        if each.sample in self.state.exclusions:
            text = Content.styled(f"✗ excluded: {text}", "$warning")
        elif self.link.run and name in rows_to_leave_out(self.link.run):
            text = Content.styled(f"✗ to leave out: {text}", "$warning")
        usual, step = "", self._step or 0
        if isinstance(each, TrainedSample):
            usual, step = f"{each.usual_loss:.2f}", each.step
        loss = "NaN" if each.loss is None else f"{each.loss:.2f}"
        return loss, usual, f"{step:,}", name, f"{each.target_tokens:,}", text

    def _read_if_due(self) -> None:
        now = self.state.rewinds, min(self.state.step, self._step or self.state.step)
        is_due = self._read_at is None or now[0] != self._read_at[0] or time.monotonic() >= self._next_reading_at
        if self.link.run and now != self._read_at and is_due:
            self._read_at, self._next_reading_at = now, math.inf
            self.run_worker(self._read(self.link.run), exclusive=True)

    async def _read(self, run: RunDirectory) -> None:
        """Read the rows in a thread, since ranking those of a long run takes a while."""
        began, found = time.monotonic(), self._rejection.samples if self._rejection else list[events.SampleLoss]()
        if not self._step:
            found = [*await asyncio.to_thread(hardest_samples, run, self.state.step, _HARDEST_SHOWN)]
        elif not found and self._step <= self.state.step:
            found = [*samples_of_step(run, self._step)[:_MOST_OF_A_STEP]]
        cost = time.monotonic() - began
        if texts := self._texts:
            new = [each for each in found if each.sample not in self._passages]
            self._passages |= await asyncio.to_thread(lambda: {each.sample: texts.passages(each) for each in new})
        self._found = {each.sample: each for each in found}
        self._next_reading_at = time.monotonic() + max(_LEAST_SECONDS_BETWEEN_RANKINGS, cost / _SHARE_FOR_RANKING)
        self.fill()

    def fill(self) -> None:
        super().fill()
        self.on_data_table_row_highlighted()

    @property
    def _sample(self) -> events.SampleLoss | None:
        return (self._found or {}).get(self.chosen)

    def on_data_table_row_highlighted(self) -> None:
        """Show the chosen row's text, from just before its last answer."""
        each = self._sample
        if (each and each.sample) == self._text_shown:
            return
        self._text_shown, frame, top = each and each.sample, self._text_frame, 0
        frame.border_title = Content(one_line(self.state.name_of(each.place))) if each else ""
        if each and (passages := self._passages.get(each.sample)):
            self._text.update(marked(passages))
            last = max((position for position, passage in enumerate(passages) if passage.trained), default=0)
            before = marked(passages[:last]).wrap(max(10, frame.size.width - 1))
            top = len(before) - max(2, frame.size.height // 2)
        elif each and self._texts:
            note = "\nThe cache no longer holds its tokens, so this is the row as it is in the file."
            self._text.update(Content.assemble(printable(self._texts.in_the_file(each)), (note, FAINT)))
        else:
            self._text.update("")
        frame.scroll_to(y=max(0, top), animate=False)

    def open_the_row(self) -> None:
        self.action_open_the_step()

    def action_open_the_step(self) -> None:
        if isinstance(each := self._sample, TrainedSample) and not self._step:
            self.action_show(each.step)

    def action_move(self, direction: int) -> None:
        if self._rejection and direction > 0:
            self.action_show(self._step)
        elif self.state.step:
            self.action_show(max(1, min(self.state.step, self._step + direction if self._step else self.state.step)))

    def action_show(self, step: int | None) -> None:
        self._step, self._rejection, self._found, self._read_at, self._next_reading_at = step, None, None, None, 0.0
        self.fill()
        self.key_bar.redraw()

    def action_exclude(self, rolls_back: bool) -> None:
        if not (each := self._sample) or not (run := self.link.run):
            return
        name = self.state.name_of(each.place)
        if each.sample in self.state.exclusions and not rolls_back:
            complain(self.app, f"{name} is excluded already.")
        elif self.state.ended:
            rows_to_leave_out(run).symmetric_difference_update({name})
            if rows_to_leave_out(run) == {name}:
                self.notify("The run has ended. If you clone or resume it now, that goes without the marked rows.")
            self.fill()
            self.table.action_cursor_down()
        else:
            records = read_records(run, 1, self.state.step)
            try:
                back_to = before_they_were_trained(run, self.state, records, [each.sample]) if rolls_back else None
            except BadInput as problem:
                complain(self.app, str(problem))
                return
            self._ask(name, run, records["step"][records["sample"] == each.sample].tolist(), back_to)

    def _is_in_the_last_epoch(self, step: int) -> bool:
        ready = self.state.ready
        if not ready or not ready.steps_per_epoch or self.state.settings.get("dataset.weights"):
            return False
        return (step - 1) // ready.steps_per_epoch == (ready.total_steps - 1) // ready.steps_per_epoch

    def _ask(self, name: str, run: RunDirectory, steps: list[int], back_to: int | None) -> None:
        trained = (
            f"It was trained at {'steps' if len(steps) > 1 else 'step'} {listed([f'{step:,}' for step in steps], 4)}."
        )
        price = "Later steps go without it."
        if back_to is not None:
            price = price_of_a_rollback(self.state, back_to)
        elif steps and self._is_in_the_last_epoch(steps[-1]):
            price = "It does not come again, so only a rollback or a clone gives a model without it."
        elif steps:
            price += " What the model has learned from it stays."
        flag = [] if back_to is None else ["--roll-back"]
        command = command_line(["ctl", as_typed(run.path), "exclude", name, *flag], text_width(self.app, 68)).plain
        detail = f"{trained if steps else 'No step that was kept has trained it.'} {price}\n\n{command}"
        deed = "exclude" if back_to is None else "exclude and roll back"
        send = partial(self.steering.send, "exclude", name, back_to=back_to)
        self.app.push_screen(Question(f"Exclude {name}?", detail, {"y": (deed, send)}))
