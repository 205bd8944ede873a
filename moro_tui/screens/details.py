"""The tabs that look things up: checkpoints, the ledger, hardware health, the resolved config and the summary."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content

from moro_core.run.evaluations import loss_at
from moro_core.run.readings import describe_gpu, describe_host
from moro_core.run.rollbacks import cost_of_going_back
from moro_core.run.verdict import best_step
from moro_core.text import setting_text, time_of_day
from moro_tui import actions
from moro_tui.dialogs.message import Message
from moro_tui.digest import digest
from moro_tui.explanations import explain_sample, summary
from moro_tui.screens.run_screen import RunScreen
from moro_tui.screens.table import Row, TableScreen

_MOST_ROWS = 1000


class Details(RunScreen, TableScreen):
    """A table about one run."""

    KEY_BAR: ClassVar[tuple[str, ...]] = ("filter", "back")
    BINDINGS: ClassVar[list[BindingType]] = TableScreen.BINDINGS

    def compose(self) -> ComposeResult:
        yield from self.header()
        yield from self.framed_table()
        yield from self.footer()


class Checkpoints(Details):
    TAB = "checkpoints"
    COLUMNS = ("Step", "State", "Loss", "Validation", "Going back undoes")
    LEFT_OUT_FIRST = ("Loss",)
    KEY_BAR = ("explain", "chat", "evaluate", "export", "back", "filter")
    BINDINGS: ClassVar[list[BindingType]] = [actions.reused("explain", "roll_back", "Roll back to it", "roll back")]

    @property
    def chosen_step(self) -> int | None:
        return None if self.chosen is None else int(self.chosen)

    def heading(self) -> str:
        return "Checkpoints"

    def if_empty(self) -> str:
        return "None has been saved yet."

    def rows(self) -> list[Row]:
        state, rows = self.state, []
        validated, best = {each.step: each.loss for each in state.validations}, best_step(state)
        for step in sorted(state.checkpoints, reverse=True)[:_MOST_ROWS]:
            certified, loss = state.checkpoints[step], loss_at(state, step)
            status = Content.styled("◆ certified", "$success") if certified else Content.styled("◇ not yet", "$warning")
            validation = "" if validated.get(step) is None else f"{validated[step]:.3f}{' ★' if step == best else ''}"
            cost = cost_of_going_back(state, step) if certified else ""
            rows.append(Row(step, (f"{step:,}", status, "" if loss is None else f"{loss:.3f}", validation, cost)))
        return rows

    def open_the_row(self) -> None:
        self.action_roll_back()

    def action_roll_back(self) -> None:
        if self.chosen is not None:
            self.steering.roll_back(self.chosen)


class Ledger(Details):
    TAB = "ledger"
    COLUMNS = ("Step", "Sample", "Action", "Tokens", "Dropped", "Because")
    LEFT_OUT_FIRST = ("Tokens", "Dropped")
    KEY_BAR = ("explain", "filter", "back")
    BINDINGS: ClassVar[list[BindingType]] = [actions.reused("explain", "explain", "Explain the entry")]

    def heading(self) -> str:
        count = len(self.state.data_loss.entries)
        return "Ledger, newest first" + (
            f": {_MOST_ROWS:,} of {count:,} in lineage.jsonl" if count > _MOST_ROWS else ""
        )

    def if_empty(self) -> str:
        return "No sample has been clamped or skipped: 0 data loss."

    def rows(self) -> list[Row]:
        rows = []
        for entry in self.state.data_loss.entries[: -_MOST_ROWS - 1 : -1]:
            where, why = self.state.name_of(entry.place), entry.reason.removeprefix("it ").removeprefix("its ")
            tokens = f"{entry.tokens:,}", f"{entry.tokens_dropped:,}"
            action: str = entry.action
            if entry.is_excluded and not entry.tokens_dropped:
                action, why = "exclude", "was asked for, from this step on"
            rows.append(Row(entry, (f"{entry.step:,}", where, action, *tokens, why)))
        return rows

    def open_the_row(self) -> None:
        self.action_explain()

    def action_explain(self) -> None:
        if self.chosen:
            self.app.push_screen(Message("Ledger", explain_sample(self.chosen, self.state)))


class Health(Details):
    TAB = "health"
    COLUMNS = ("What", "Reading")

    def heading(self) -> str:
        return "Hardware health"

    def if_empty(self) -> str:
        return "There is no reading yet."

    def rows(self) -> list[Row]:
        if not (health := self.state.health):
            return []
        findings = self.state.findings
        gpus = [row for gpu in health.gpus for row in describe_gpu(gpu)]
        readings = [
            *(gpus or [("GPU", "none in use, or NVML cannot see it")]),
            *describe_host(health),
            ("Read at", time_of_day(health.time)),
            ("Findings", str(len(findings) or "none")),
            *(
                (time_of_day(each.time), f"{each.severity}: {each.message}")
                for each in findings[: -_MOST_ROWS - 1 : -1]
            ),
        ]
        return [Row(position, cells) for position, cells in enumerate(readings)]


class Config(Details):
    TAB = "config"
    COLUMNS = ("Setting", "Value")
    KEY_BAR = ("filter", "clone", "thresholds", "back")

    def heading(self) -> str:
        return "Resolved config"

    def rows(self) -> list[Row]:
        settings, steered = self.state.settings.items(), self.state.steered
        return [
            Row(key, (key, setting_text(value) + (" (changed live)" if key in steered else "")))
            for key, value in settings
        ]


class Summary(Details):
    TAB = "summary"
    COLUMNS = ("", " ")
    KEY_BAR = ("resume", "chat", "evaluate", "export", "clone", "back")
    BINDINGS: ClassVar[list[BindingType]] = [actions.reused("explain", "back", "Close the summary")]

    def on_mount(self) -> None:
        self.table.show_header = self.table.show_cursor = False

    def heading(self) -> str:
        return "Summary"

    def rows(self) -> list[Row]:
        news = digest(self.state, self.link.last_look) if self.link.last_look else ""
        sections = [("News", news)] if news else []
        sections += summary(self.state, self.link.run) if self.link.run else []
        rows: list[Row] = []
        for heading, text in sections:
            for position, line in enumerate([*text.split("\n"), ""]):
                rows.append(Row(len(rows), ("" if position else Content.styled(heading, "bold $primary"), line)))
        return rows
