"""Several runs on one chart, above the settings in which they differ."""

from collections.abc import Iterator
from contextlib import suppress
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Static

from moro_core.errors import BadInput
from moro_core.run.ranking import NamedRun, Ranking, best_first, distinct_texts, rank
from moro_core.run.reader import RunReader
from moro_core.run.verdict import best_validation
from moro_core.text import counted
from moro_tui import actions
from moro_tui.headline import headline, loss
from moro_tui.link import Link
from moro_tui.panes.chart_view import column
from moro_tui.panes.pane import FAINT, Framed, one_line
from moro_tui.panes.plot import AXIS_WIDTH, Axes, Series
from moro_tui.panes.status_bar import activity_of
from moro_tui.screens.monitor import Monitor
from moro_tui.screens.table import Row, TableScreen

_WIDE_RANGE, _FRAME, _NARROWEST_COLUMN = 8, 5, 18
# Paul Tol's light and muted schemes: nine colours each that colour-blind readers can tell apart.
_ON_DARK = ("#77AADD", "#EE8866", "#44BB99", "#EEDD88", "#FFAABB", "#99DDFF", "#BBCC33", "#DDDDDD", "#AAAA00")
_ON_LIGHT = ("#332288", "#CC6677", "#117733", "#999933", "#AA4499", "#44AA99", "#882255", "#88CCEE", "#DDCC77")


class _Curves(Framed, can_focus=False):
    def __init__(self) -> None:
        super().__init__()
        self.runs: list[NamedRun] = []
        self.log_scale = self.wants_the_training_loss = False

    @property
    def _shows_validations(self) -> bool:
        return not self.wants_the_training_loss and any(each.state.validations for each in self.runs)

    def colour_of(self, position: int) -> str:
        return (_ON_DARK if self.app.current_theme.dark else _ON_LIGHT)[position]

    def heading(self) -> list[str]:
        return ["Validation loss" if self._shows_validations else "Smoothed loss", "log" if self.log_scale else ""]

    def legend(self) -> Iterator[Content]:
        for position, each in enumerate(self.runs):
            yield Content.styled(one_line(f"{position + 1} {each.name}"), f"bold {self.colour_of(position)}")

    def body(self, width: int, height: int) -> list[Content]:
        """Draw the curves. Each is numbered at its points or its end, so that no meaning rests on colour alone."""
        lines, numbers = [], []
        for position, (_, _, state) in reversed(list(enumerate(self.runs))):
            colour = self.colour_of(position)
            line = Series(column(state.curve.steps), column(state.curve.emas), colour)
            if self._shows_validations:
                line = Series.of_points(((each.step, each.loss) for each in state.validations), colour)
            every = max(1, len(line.xs) // 3)
            at = slice((len(line.xs) - 1 - position % every) % every, None, every)  # so that they hide each other less
            lines.append(line)
            numbers.append(Series(line.xs[at], line.ys[at], f"bold {colour}", str(position + 1)))
        last_step = max([2, *(each.state.step for each in self.runs)])
        axes = Axes(0, last_step, max(1, width - AXIS_WIDTH), max(1, height - 1), self.log_scale)
        return [*axes.rows(lines + numbers), axes.marks(axes.ticks())]


class Compare(TableScreen):
    """A column for each run, the best first. The keys for a model act on the chosen one."""

    KEY_BAR = ("cursor_left", "attach", "chat", "evaluate", "export", "clone", "metric", "log_scale", "back")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "attach", "open", tooltip="Open the chosen run", id="attach"),
        actions.reused("cursor_left", "choose(-1)", "Choose the run to the left", "run"),
        actions.reused("cursor_right", "choose(1)", "Choose the run to the right"),
        actions.reused("metric", "metric", "Chart the training loss, or the validation loss", "training loss"),
        actions.reused("log_scale", "log", "Log scale"),
        *actions.MODEL,
    ]

    def __init__(self, readers: list[RunReader]) -> None:
        super().__init__()
        self._readers, self._curves, self._notes = readers, _Curves(), Static(id="notes")
        self._chosen_name: str | None = None  # None: the best
        self._columns_that_fit = 2

    def compose(self) -> ComposeResult:
        yield from (self._curves, self._notes)
        yield from self.framed_table()
        yield from self.footer()

    def on_mount(self) -> None:
        self.table.show_cursor = False
        losses = [each.loss for reader in self._readers for each in reader.state.validations if each.loss]
        self._curves.log_scale = bool(losses) and max(losses) > _WIDE_RANGE * min(losses)  # or the ends would overlap

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self.refresh_bindings)

    def heading(self) -> str:
        count = len(self._curves.runs)
        return "What differs" + (f" · ← and → go through all {count}" if count > self._columns_that_fit else "")

    def columns(self) -> list[str]:
        names = [f"{position + 1} {one_line(each.name)}" for position, each in enumerate(self._curves.runs)]
        return ["", *[f"› {name}" if at == self._position else name for at, name in enumerate(names)][self._in_view]]

    def rows(self) -> list[Row]:
        for reader in self._readers:
            with suppress(BadInput):
                reader.catch_up()
        everything = best_first([(reader.run, reader.state) for reader in self._readers])
        runs = self._curves.runs = everything[: len(_ON_DARK)]
        self._curves.redraw()
        ranking = rank(runs)
        if len(runs) < len(everything):
            ranking.warnings.append(f"These are the best {len(runs)} of {len(everything)}.")
        self._show_the_notes(ranking)
        facts = _facts(runs, ranking)
        room = self.app.size.width - _FRAME - max(map(len, facts))
        self._columns_that_fit = max(2, room // _NARROWEST_COLUMN)
        self.query_one("#table").styles.height = min(len(facts) + 4, self.app.size.height * 2 // 5)
        return [Row(key, (Content.styled(key, FAINT), *values[self._in_view])) for key, values in facts.items()]

    def _show_the_notes(self, ranking: Ranking) -> None:
        notes = [Content.styled(one_line(f"▲ {each}"), "$warning") for each in ranking.warnings]
        if ranking.conclusion:
            notes.insert(0, Content.styled(one_line(ranking.conclusion), "bold $success"))
        if (text := Content(" ").join(notes)) != self._notes.content:
            self._notes.update(text)

    @property
    def _in_view(self) -> slice:
        """The runs that the table has room for, among which is the chosen one."""
        first = max(0, self._position + 1 - self._columns_that_fit)
        return slice(first, first + self._columns_that_fit)

    @property
    def _position(self) -> int:
        return next((at for at, each in enumerate(self._curves.runs) if each.name == self._chosen_name), 0)

    def label_of(self, binding: Binding) -> str:
        return (
            "validation loss"
            if binding.id == "metric" and self._curves.wants_the_training_loss
            else binding.description
        )

    def action_choose(self, direction: int) -> None:
        self._chosen_name = self._curves.runs[(self._position + direction) % len(self._curves.runs)].name
        self.fill()

    def action_attach(self) -> None:
        with suppress(BadInput):
            self.app.push_screen(Monitor(Link(self._curves.runs[self._position].run, read_only=self.is_read_only)))

    def action_use(self, purpose: str) -> None:
        from moro_tui.model_actions import use

        _, run, state = self._curves.runs[self._position]
        use(self.app, purpose, run, state)

    def action_metric(self) -> None:
        self._curves.wants_the_training_loss = not self._curves.wants_the_training_loss
        self._curves.redraw()
        self.key_bar.redraw()

    def action_log(self) -> None:
        self._curves.log_scale = not self._curves.log_scale
        self._curves.redraw()


def _facts(runs: list[NamedRun], ranking: Ranking) -> dict[str, list[str]]:
    bests = [best_validation(each.state.validations) for each in runs]
    facts = {
        "verdict": [headline(each.state).word or activity_of(each.state) for each in runs],
        "best validation": [f"{loss(best.loss)} at {best.step:,}" if best else "none" for best in bests],
    }
    facts |= {key: distinct_texts(list(values.values())) for key, values in ranking.differences.items()}
    if excluded := ranking.differences.get("dataset.exclude"):
        facts["dataset.exclude"] = [counted(len(rows), "row") for rows in excluded.values()]
    return facts
