"""Several series on one pair of axes, as lines of text."""

import math
from dataclasses import dataclass
from itertools import groupby

import numpy as np
from textual.content import Content

from moro_tui.panes import braille
from moro_tui.panes.braille import Floats
from moro_tui.panes.pane import FAINT, FRAME

AXIS_WIDTH = 7


@dataclass
class Series:
    xs: Floats
    ys: Floats
    style: str
    mark: str = ""  # drawn as single points with this character, and not as a line
    sets_range: bool = True


@dataclass(frozen=True)
class Axes:
    first: float
    last: float
    width: int
    height: int
    log: bool = False

    def column(self, x: float) -> int:
        return int(round((x - self.first) / (self.last - self.first) * (2 * self.width - 1)) // 2)

    def x_at(self, column: int) -> float:
        return self.first + (self.last - self.first) * (column + 0.5) / self.width

    def rows(self, series: list[Series], cursor: float | None = None) -> list[Content]:
        """Draw the series, the later ones over the earlier."""
        visible = [self._visible(each) for each in series]
        values = np.concatenate([[], *(each.ys[np.isfinite(each.ys)] for each in visible if each.sets_range)])
        low, high = _rounded_out(values.min(), values.max()) if len(values) else (0.0, 1.0)
        cells = [[(" ", "")] * self.width for _ in range(self.height)]
        if cursor is not None and self.first <= cursor <= self.last:
            for row in cells:
                row[self.column(cursor)] = ("│", FRAME)
        for each in visible:
            self._paint(cells, each, (each.ys - low) / (high - low))

        labelled, rows = set(np.rint(np.linspace(0, self.height - 1, 2 + self.height // 5))), []
        for y, row in enumerate(cells):
            value = high - (high - low) * y / max(1, self.height - 1)
            label = number(10**value if self.log else value) if y in labelled else ""
            spans = [("".join(text for text, _ in run), style) for style, run in groupby(row, key=lambda cell: cell[1])]
            rows.append(Content.assemble((f"{label:>{AXIS_WIDTH - 1}} ", FAINT), *spans))
        return rows

    def marks(self, marks: list[tuple[float, str, str]]) -> Content:
        """Return a row of labels at their x. Earlier ones win where two would touch."""
        placed: list[tuple[int, str, str]] = []
        taken = np.zeros(self.width + 1, dtype=np.bool_)
        for x, label, style in marks:
            at = max(0, min(self.column(x), self.width - len(label)))
            if self.first - 1 <= x <= self.last and not taken[max(0, at - 1) : at + len(label) + 1].any():
                taken[at : at + len(label)] = True
                placed.append((at, label, style))
        parts: list[str | tuple[str, str]] = []
        end = -AXIS_WIDTH
        for at, label, style in sorted(placed):
            parts += [" " * (at - end), (label, style)]
            end = at + len(label)
        return Content.assemble(*parts)

    def _visible(self, series: Series) -> Series:
        inside = slice(np.searchsorted(series.xs, self.first), np.searchsorted(series.xs, self.last, side="right"))
        xs, ys = braille.reduced(series.xs[inside], series.ys[inside], 2 * self.width)
        ys = ys.astype(np.float64)
        if self.log:
            ys = np.log10(np.where(ys > 0, ys, np.nan))
        return Series(xs.astype(np.float64), ys, series.style, series.mark, series.sets_range)

    def _paint(self, cells: list[list[tuple[str, str]]], series: Series, ys: Floats) -> None:
        ys = np.where((ys >= 0) & (ys <= 1), ys, np.nan)
        if series.mark:
            for x, y in zip(series.xs[np.isfinite(ys)], ys[np.isfinite(ys)], strict=True):
                cells[round((1 - y) * (self.height - 1))][self.column(x)] = (series.mark, series.style)
            return
        dots = braille.plot((series.xs - self.first) / (self.last - self.first), ys, self.width, self.height)
        for y, x in zip(*dots.nonzero(), strict=True):
            below = ord(cells[y][x][0]) - 0x2800
            cells[y][x] = (braille.glyph(int(dots[y, x]) | (below if 0 < below < 256 else 0)), series.style)


def number(value: float) -> str:
    """Write a number in at most six characters."""
    if value and not 0.01 <= abs(value) < 1e6:
        return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")
    return f"{value:.2f}" if abs(value) < 100 else f"{value:.0f}"


def round_up(value: float) -> float:
    """Round up to the next of a few round numbers, so that an axis holds still from one step to the next."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * each for each in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12) if unit * each >= value)


def _rounded_out(low: float, high: float) -> tuple[float, float]:
    span = max(high - low, abs(high) / 25) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 4))
    low, high = math.floor(low / unit) * unit, math.ceil(high / unit) * unit
    return low - unit * 1e-6 if low else low, max(high, low + unit) + unit * 1e-6
