"""Several series on one pair of axes, as lines of text."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from operator import itemgetter
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from textual.content import Content

from moro_tui.panes import braille
from moro_tui.panes.braille import Floats
from moro_tui.panes.pane import FAINT
from moro_tui.panes.scale import Scale, round_steps

AXIS_WIDTH = 7
_COLUMNS_PER_TICK = 11

Mark = tuple[float, str, str]
"""A step, a text and its style."""


@dataclass
class Series:
    xs: Floats
    ys: Floats
    style: str
    mark: str = ""  # drawn as single points with this character, and not as a line
    beyond_the_range: Literal["widens", "hidden", "pinned"] = "widens"  # pinned: to the edge, like a NaN

    @classmethod
    def of_points(cls, points: Iterable[tuple[float, float | None]], style: str, mark: str = "") -> "Series":
        xs, ys = np.array(sorted(points, key=itemgetter(0)), np.float64).reshape(-1, 2).T
        return cls(xs, ys, style, mark)


@dataclass(frozen=True)
class Axes:
    first: float
    last: float
    width: int  # without the labels on the left
    height: int
    log: bool = False
    axis_width: int = AXIS_WIDTH

    def column(self, x: float) -> int:
        return int(self._columns(np.array([x]))[0])

    def x_at(self, column: int) -> float:
        return self.first + (self.last - self.first) * (column + 0.5) / self.width

    def rows(self, series: list[Series], verticals: Iterable[Mark] = ()) -> list[Content]:
        """Draw vertical lines, and over them the series, the later ones over the earlier."""
        visible = [self._visible(each) for each in series]
        scale = self._scale(visible)
        cells = [[(" ", "")] * self.width for _ in range(self.height)]
        for x, glyph, style in verticals:
            if self.first <= x <= self.last:
                column = self.column(x)
                for row in cells:
                    row[column] = (glyph, style)
        for each in visible:
            (self._paint_points if each.mark else self._paint_line)(cells, each, scale)

        labels, rows = scale.labels(), []
        for y, row in enumerate(cells):
            label = f"{labels.get(y, ''):>{self.axis_width - 1}} " if self.axis_width else ""
            spans = [("".join(map(itemgetter(0), run)), style) for style, run in groupby(row, key=itemgetter(1))]
            rows.append(Content.assemble((label, FAINT), *spans))
        return rows

    def ticks(self) -> list[Mark]:
        return [(x, f"{x:,}", FAINT) for x in round_steps(self.first, self.last, self.width // _COLUMNS_PER_TICK)]

    def marks(self, marks: list[Mark]) -> Content:
        """Return a row of labels at their x. Earlier ones win where two would touch."""
        placed: list[tuple[int, str, str]] = []
        taken = bytearray(self.width + 1)
        columns = self._columns(np.array([x for x, _, _ in marks], np.float64)).tolist()
        for column, (x, label, style) in zip(columns, marks, strict=True):
            at = max(0, min(column, self.width - len(label)))
            if self.first <= x <= self.last and not any(taken[max(0, at - 1) : at + len(label) + 1]):
                taken[at : at + len(label)] = b"\1" * len(label)
                placed.append((at, label, style))
        parts: list[str | tuple[str, str]] = []
        end = -self.axis_width
        for at, label, style in sorted(placed):
            parts += [" " * (at - end), (label, style)]
            end = at + len(label)
        return Content.assemble(*parts)

    def _columns(self, xs: Floats) -> NDArray[np.int64]:
        return np.rint((xs - self.first) / (self.last - self.first) * (2 * self.width - 1)).astype(np.int64) // 2

    def _visible(self, series: Series) -> Series:
        xs, ys = braille.between(series.xs, series.ys, self.first, self.last)
        if not series.mark:  # a point must stay where it is
            xs, ys = braille.reduced(xs, ys, 2 * self.width)
        return replace(series, xs=xs.astype(np.float64), ys=ys.astype(np.float64))

    def _scale(self, series: list[Series]) -> Scale:
        values = np.concatenate([[], *(each.ys for each in series if each.beyond_the_range == "widens")])
        values = values[(np.abs(values) < 1e30) & ((values > 1e-30) | (not self.log))]
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        return Scale.of(low, high, self.height, log=self.log, has_ticks=self.axis_width > 0)

    def _paint_points(self, cells: list[list[tuple[str, str]]], series: Series, scale: Scale) -> None:
        shares = scale.shares(series.ys)
        if series.beyond_the_range == "pinned":
            shares = np.nan_to_num(shares, nan=1).clip(0, 1)
        inside = (shares >= 0) & (shares <= 1)
        rows, columns = scale.rows_of(shares[inside]).tolist(), self._columns(series.xs[inside]).tolist()
        for row, column in set(zip(rows, columns, strict=True)):
            cells[int(row)][column] = (series.mark, series.style)

    def _paint_line(self, cells: list[list[tuple[str, str]]], series: Series, scale: Scale) -> None:
        xs, shares = (series.xs - self.first) / (self.last - self.first), scale.shares(series.ys)
        dots = braille.plot(xs, shares, self.width, self.height)
        ys, columns = dots.nonzero()
        for y, x, bits in zip(ys.tolist(), columns.tolist(), dots[ys, columns].tolist(), strict=True):
            below = ord(cells[y][x][0]) - 0x2800
            cells[y][x] = (braille.glyph(bits | (below if 0 < below < 256 else 0)), series.style)
