"""Each measure over all rows, and a paired bootstrap that tells a difference between two models from noise."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics.chrf import CHRF

from moro_core.run.evaluations import MEASURES, Difference, Significance
from moro_core.run.verdict import FEWEST_ROWS

Counts = Sequence[float]
"""What one row adds to a measure: a numerator and a denominator, or for chrF its matches of each order."""

_RESAMPLES, _INTERVAL = 2000, (2.5, 97.5)
_ROUNDING = 1e-5
_CHRF = CHRF()


def chrf_counts(answer: str, reference: str) -> Counts:
    """Return the counts that sacrebleu adds up for a corpus. Its own significance tests resample them too."""
    counts: Counts = _CHRF._extract_corpus_statistics([answer], [[reference]])[0]
    return counts


def figure(name: str, summed: Any) -> float:
    """Return a measure, given the counts of some rows, summed."""
    if name == "reward_margin":  # the mean reward of the chosen answers less that of the rejected
        return float(summed[0] / max(1, summed[1]) - summed[2] / max(1, summed[3]))
    return float(_CHRF._compute_f_score(summed) if name == "chrf" else summed[0] / summed[1])


class Comparison(NamedTuple):
    """One measure of both models. None is a figure that is not finite."""

    base: float | None
    tuned: float | None
    difference: Difference


def compare(name: str, base: Sequence[Counts], tuned: Sequence[Counts]) -> Comparison:
    """Compare two models by their counts for the same rows."""
    rows, counts = len(base), np.array([base, tuned], dtype=np.float64)

    def change(times_drawn: NDArray[Any]) -> float:
        of_the_base, of_the_tuned = times_drawn @ counts
        return figure(name, of_the_tuned) - figure(name, of_the_base)

    before, after = (figure(name, each.sum(0)) for each in counts)
    low, high = _interval(change, rows) if rows >= FEWEST_ROWS and math.isfinite(after - before) else (None, None)
    if low is None or high is None:
        finding = _without_an_interval(before, after)
    elif low > _ROUNDING or high < -_ROUNDING:
        finding = "better" if (low > 0) == MEASURES[name].higher_is_better else "worse"
    else:
        finding = "within noise"
    difference = Difference(rows=rows, change=_finite(after - before), low=low, high=high, finding=finding)
    return Comparison(_finite(before), _finite(after), difference)


def _interval(change: Callable[[NDArray[Any]], float], rows: int) -> tuple[float, float]:
    """Draw the rows anew many times, the same for both models, and return the middle 95% of the changes."""
    chance = np.random.default_rng(0)
    changes = [change(np.bincount(chance.integers(rows, size=rows), minlength=rows)) for _ in range(_RESAMPLES)]
    low, high = np.percentile(changes, _INTERVAL)
    return float(low), float(high)


def _without_an_interval(before: float, after: float) -> Significance:
    if math.isfinite(before) == math.isfinite(after):
        return "too few rows"
    return "better" if math.isfinite(after) else "worse"


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
