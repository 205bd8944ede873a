"""The losses of several runs on one chart."""

from contextlib import suppress
from typing import ClassVar

import numpy as np
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Footer

from moro_core.errors import BadInput
from moro_core.run.reader import RunReader
from moro_tui.actions import BACK, QUIT
from moro_tui.panes.chart import column
from moro_tui.panes.pane import FAINT, Framed, one_line
from moro_tui.panes.plot import AXIS_WIDTH, Axes, Series, number

_COLOURS = ("$primary", "$warning", "$success", "$accent", "$error", "$foreground")
_MOST_RUNS = 9


class _Curves(Framed):
    def __init__(self, readers: list[RunReader]) -> None:
        super().__init__()
        self.readers, self.log_scale = readers[:_MOST_RUNS], False

    def heading(self) -> list[str]:
        return ["Smoothed loss", "log" if self.log_scale else ""]

    def body(self, width: int, height: int) -> list[Content]:
        """Draw the curves. Each ends in its number, so that no meaning rests on colour alone."""
        curves, ends, legend = [], [], []
        for place, reader in enumerate(self.readers):
            curve, colour, digit = reader.state.curve, _COLOURS[place % len(_COLOURS)], str(place + 1)
            curves.append(Series(column(curve.steps), column(curve.emas), colour))
            ends.append(Series(np.array(curve.steps[-1:]), np.array(curve.emas[-1:]), f"bold {colour}", digit))
            last = f"  {number(curve.emas[-1])} at step {curve.steps[-1]:,}" if curve.steps else ""
            name = one_line(reader.run.path.resolve().name)
            legend.append(Content.assemble(" " * AXIS_WIDTH, (f"{digit} {name}", f"bold {colour}"), (last, FAINT)))
        last_step = max(2, *(reader.state.step for reader in self.readers))
        axes = Axes(1, last_step, max(1, width - AXIS_WIDTH), max(1, height - len(legend) - 1), self.log_scale)
        ticks = [(x, f"{round(x):,}", FAINT) for x in np.linspace(last_step, 1, 5)]
        return [*axes.rows(curves + ends), axes.marks([*ticks]), *legend]


class Overlay(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("l", "log", "log scale", id="log_scale"), BACK, QUIT]

    def __init__(self, readers: list[RunReader]) -> None:
        super().__init__()
        self._curves = _Curves(readers)

    def compose(self) -> ComposeResult:
        yield self._curves
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.set_interval(1, self._follow)

    def _follow(self) -> None:
        for reader in self._curves.readers:
            with suppress(BadInput):
                reader.catch_up()
        self._curves.redraw()

    def action_log(self) -> None:
        self._curves.log_scale = not self._curves.log_scale
        self._curves.redraw()
