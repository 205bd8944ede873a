"""The scales of a chart: which range it shows, and at which round numbers it has ticks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import numpy as np

from moro_tui.panes.braille import Floats

_ROUND, _SMALL, _LONGEST_LABEL = (1, 2, 5), 0.005, 6


@dataclass(frozen=True)
class Scale:
    """The vertical axis. On a log scale, `bottom` and `top` are logarithms."""

    bottom: float
    top: float
    rows: int
    ticks: dict[float, str]
    log: bool = False

    @classmethod
    def of(cls, low: float, high: float, rows: int, *, log: bool, has_ticks: bool = True) -> "Scale":
        """Return a scale that covers some values, and holds still while they change a little."""
        if high - low < abs(high) / 25 or high == low:
            margin = abs(high) / 50 or 1.0
            low, high = low - margin if low else low, high + margin
        if not has_ticks:
            unit = 10.0 ** math.floor(math.log10((high - low) / 4))
            return cls(math.floor(low / unit) * unit, math.ceil(high / unit) * unit, rows, {})
        return _logarithmic(low, high, rows) if log and low > 0 else _linear(low, high, rows)

    def shares(self, values: Floats) -> Floats:
        """Return how far up each value lies, from 0 to 1 inside the range."""
        if self.log:
            values = np.log10(np.where(values > 0, values, np.nan))
        return (values - self.bottom) / (self.top - self.bottom)

    def rows_of(self, shares: Floats) -> Floats:
        """Return the rows in which a braille curve passes these heights."""
        return np.asarray(np.rint((1 - shares) * (4 * self.rows - 1)) // 4)

    def labels(self) -> dict[int, str]:
        shares = self.shares(np.array(list(self.ticks), np.float64))
        rows = zip(shares, self.rows_of(shares), self.ticks.values(), strict=True)
        return {int(row): label for share, row, label in rows if 0 <= share <= 1 and label}


def _linear(low: float, high: float, rows: int) -> Scale:
    """Choose the tightest range in which the ticks fall in the middle of rows."""
    fitting = []
    for gap in range(1, 3) if rows < 6 else range(2, max(4, rows // 4 + 1)):  # in rows
        for step in _round_numbers_from(gap * (high - low) / rows, (1, 2, 2.5, 5)):
            per_row = step / gap
            lowest = math.floor(low / per_row + 0.5)
            if (lowest + rows - 0.5) * per_row >= high:
                fitting.append((per_row, -gap, step, lowest))
                break
    per_row, minus_gap, step, lowest = min(fitting)
    multiples = (row // -minus_gap for row in range(lowest, lowest + rows) if row % minus_gap == 0)
    ticks = {multiple * step: _label(multiple * step, step, high) for multiple in multiples}
    return Scale((lowest - 0.5) * per_row, (lowest + rows - 0.5) * per_row, rows, ticks)


def _logarithmic(low: float, high: float, rows: int) -> Scale:
    unit = 10.0 ** math.floor(math.log10(math.log10(high / low) / 4))
    bottom, top = math.floor(math.log10(low) / unit - 0.5) * unit, math.ceil(math.log10(high) / unit + 0.5) * unit
    decades = [10.0**power for power in range(math.floor(bottom), math.ceil(top) + 1)]
    values = [each * decade for decade in decades for each in (_ROUND if top - bottom < rows / 4 else (1,))]
    ticks = {value: _label(value, value, value) for value in values if 10**bottom <= value <= 10**top}
    return Scale(bottom, top, rows, ticks if len(ticks) > 2 else _linear(low, high, rows).ticks, log=True)


def round_steps(first: float, last: float, most: int) -> range:
    """Return at most about `most` round numbers of steps between two."""
    step = round(next(_round_numbers_from(max(1, (last - first) / max(1, most)))))
    return range(math.ceil(first / step) * step, math.floor(last) + 1, step)


def round_up(value: float) -> float:
    """Round up to the next of a few round numbers, so that an axis holds still from one step to the next."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * each for each in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12) if unit * each >= value)


def number(value: float) -> str:
    """Write a number in at most six characters."""
    if not math.isfinite(value):
        return "none"
    if value and not 0.01 <= abs(value) < 1e6:
        return _scientific(value)
    return f"{value:.2f}" if abs(value) < 100 else f"{value:.0f}"


def _round_numbers_from(least: float, firsts: tuple[float, ...] = _ROUND) -> Iterator[float]:
    for power in count(math.floor(math.log10(least))):
        yield from (step for each in firsts if (step := float(f"{each}e{power}")) >= least)


def _label(value: float, step: float, largest: float) -> str:
    """Write a tick's value exactly, or not at all if that takes too many characters."""
    decimals = len(f"{step:.10f}".rstrip("0").partition(".")[2])
    plain, scientific = f"{value:,.{decimals}f}", _scientific(value).replace(".0e", "e")
    for form in (scientific, plain) if abs(largest) < _SMALL else (plain, plain.replace(",", ""), scientific):
        if math.isclose(float(form.replace(",", "")), value) and len(form) <= _LONGEST_LABEL:
            return form if value else "0"
    return ""


def _scientific(value: float) -> str:
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")
