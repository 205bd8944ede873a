"""The screens behind the monitor: checkpoints, the ledger, hardware health and the resolved config."""

import json
from pathlib import PurePath
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.content import Content

from moro_core.run.events import SampleTouched
from moro_core.run.readings import describe_gpu, describe_host
from moro_core.text import time_of_day
from moro_tui.actions import BACK
from moro_tui.dialogs.message import Message
from moro_tui.explanations import explain_sample
from moro_tui.link import Link
from moro_tui.screens.table import Row, TableScreen
from moro_tui.steering import Steering, cost_of_going_back

_MOST_ROWS = 1000


class Details(TableScreen):
    BINDINGS: ClassVar[list[BindingType]] = [BACK]

    def __init__(self, link: Link, steering: Steering) -> None:
        super().__init__()
        self._link, self._steering = link, steering


class Checkpoints(Details):
    HEADING, IF_EMPTY = "Checkpoints", "None has been saved yet."
    COLUMNS = ("Step", "State", "Loss", "Going back undoes")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "roll_back", "roll back", priority=True),
        Binding("r", "roll_back", show=False, id="roll_back"),
    ]

    def rows(self) -> list[Row]:
        state, rows = self._link.state, list[Row]()
        self._steps = sorted(state.checkpoints, reverse=True)[:_MOST_ROWS]
        for step in self._steps:
            place, certified = state.curve.place_of(step), state.checkpoints[step]
            status = Content.styled("◆ certified", "$success") if certified else Content.styled("◇ not yet", "$warning")
            loss = "" if place is None else f"{state.curve.losses[place]:.3f}"
            rows.append((f"{step:,}", status, loss, cost_of_going_back(state, step) if certified else ""))
        return rows

    def action_roll_back(self) -> None:
        if self._steps:
            self._steering.roll_back(self._steps[self.table.cursor_row])

    def on_data_table_row_selected(self) -> None:
        self.action_roll_back()


class Ledger(Details):
    HEADING, IF_EMPTY = "Ledger, newest first", "No sample has been clamped or skipped: 0 data loss."
    COLUMNS = ("Step", "Sample", "Action", "Tokens", "Dropped", "Because")
    BINDINGS: ClassVar[list[BindingType]] = [Binding("enter", "explain", "explain", priority=True)]

    def rows(self) -> list[Row]:
        entries = self._link.state.data_loss.entries
        self._entries: list[SampleTouched] = entries[: -_MOST_ROWS - 1 : -1]
        if len(entries) > _MOST_ROWS:
            self.table.border_subtitle = f"{_MOST_ROWS:,} of {len(entries):,}; lineage.jsonl has all"
        return [
            (
                f"{e.step:,}",
                f"{PurePath(e.file).name}:{e.line}" + ("" if e.row in (None, e.line) else f" row {e.row}"),
                e.action,
                f"{e.tokens:,}",
                f"{e.tokens_dropped:,}",
                e.reason.removeprefix("it ").removeprefix("its "),
            )
            for e in self._entries
        ]

    def action_explain(self) -> None:
        if self._entries:
            entry = self._entries[self.table.cursor_row]
            self.app.push_screen(Message("Ledger", explain_sample(entry, self._link.state)))

    def on_data_table_row_selected(self) -> None:
        self.action_explain()


class Health(Details):
    HEADING, IF_EMPTY = "Hardware health", "There is no reading yet."
    COLUMNS = ("What", "Reading")

    def rows(self) -> list[Row]:
        state = self._link.state
        if not (health := state.health):
            return []
        readings = [row for gpu in health.gpus for row in describe_gpu(gpu)] or [
            ("GPU", "none in use, or NVML cannot see it")
        ]
        findings: list[Row] = [
            (time_of_day(each.time), f"{each.severity}: {each.message}")
            for each in reversed(state.findings[-_MOST_ROWS:])
        ]
        return [
            *readings,
            *describe_host(health),
            ("Read at", time_of_day(health.time)),
            ("Findings", str(len(state.findings) or "none")),
            *findings,
        ]


class Config(Details):
    HEADING = "Resolved config"
    COLUMNS = ("Setting", "Value")

    def rows(self) -> list[Row]:
        state = self._link.state
        return [
            (key, f"{_shown(value)} (changed live)" if key in state.steered else _shown(value))
            for key, value in state.settings.items()
        ]


def _shown(value: object) -> str:
    if isinstance(value, dict):
        value = {key: part for key, part in value.items() if part is not None}
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


SCREENS: dict[str, type[Details]] = {"checkpoints": Checkpoints, "ledger": Ledger, "health": Health, "config": Config}
