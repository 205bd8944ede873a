"""What all the charts of a run share: the metrics, the steps in view, the smoothing and the cursor."""

from array import array
from collections.abc import Callable
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from moro_core.run import events
from moro_core.run.curve import Curve
from moro_tui.link import Link
from moro_tui.panes import braille
from moro_tui.panes.braille import Floats
from moro_tui.panes.pane import OfARun
from moro_tui.panes.scale import round_up

LOSS, _LEARNING_RATE = "Loss", "Learning rate"
_FEWEST_STEPS_SHOWN = 10
_SMOOTHING = {"light": 0.015, "strong": 0.08, "off": 0.0}  # the share of the steps in view that is averaged


def column(values: "array[Any]") -> Floats:
    """Return a view of one column of the curve.

    It must not outlive the drawing, since it keeps the array from growing.
    """
    return np.frombuffer(values, dtype=values.typecode)


def _of_rewards(values: "array[float]", curve: Curve) -> Floats:
    return column(values) if values else np.full(len(curve.steps), np.nan)


_OF_A_PREFERENCE_RUN = ("Reward accuracy", "Reward margin", "Chosen likelihood")
METRICS: dict[str, Callable[[Curve, slice], Floats]] = {
    LOSS: lambda curve, part: column(curve.losses)[part],
    "Reward accuracy": lambda curve, part: _of_rewards(curve.reward_accuracies, curve)[part],
    "Reward margin": lambda curve, part: _of_rewards(curve.reward_margins, curve)[part],
    "Chosen likelihood": lambda curve, part: _of_rewards(curve.chosen_likelihoods, curve)[part],
    _LEARNING_RATE: lambda curve, part: column(curve.lrs)[part],
    "Gradient norm": lambda curve, part: column(curve.grad_norms)[part],
    "Tokens/s": lambda curve, part: column(curve.tokens)[part] / np.maximum(column(curve.seconds)[part], 1e-9),
    "Memory, MB": lambda curve, part: column(curve.memory_mb)[part],
}


class Cursor(NamedTuple):
    """A picked step. A rejected attempt at it is a stop of its own, just before the one that was kept."""

    step: int
    is_kept: bool = True


class ChartView(OfARun):
    def __init__(self, link: Link) -> None:
        self.link, self.columns = link, 1  # of the large chart
        self._smoothings = cycle(_SMOOTHING)
        self.metric, self.smoothing = LOSS, next(self._smoothings)
        self.log_scale = self.fits_threshold = False
        self.window: tuple[float, float] | None = None
        self.cursor: Cursor | None = None

    @property
    def steps(self) -> tuple[float, float]:
        return self.window or (0, self._end)

    @property
    def metrics(self) -> list[str]:
        """The metrics that this run has."""
        return [name for name in METRICS if name not in _OF_A_PREFERENCE_RUN or self.state.objective != "sft"]

    @property
    def rejection(self) -> events.Divergence | None:
        """The rejected attempt that the cursor is on."""
        if not (cursor := self.cursor) or cursor.is_kept:
            return None
        return next((each for each in reversed(self.state.divergences) if each.step == cursor.step), None)

    @property
    def place(self) -> int | None:
        """The position in the curve of the picked step, or else of the last."""
        return self.state.curve.place_of(self.cursor.step if self.cursor else self.state.step)

    def value(self, metric: str) -> float | None:
        place = self.place
        value = None if place is None else float(METRICS[metric](self.state.curve, slice(place, place + 1))[0])
        return None if metric in _OF_A_PREFERENCE_RUN and value is not None and np.isnan(value) else value

    def raw(self, metric: str, curve: Curve) -> tuple[Floats, Floats]:
        """Return the steps in view, and a metric's values at them."""
        part = braille.part_between(steps := column(curve.steps), *self.steps)
        return steps[part], METRICS[metric](curve, part)

    def is_smoothed(self, metric: str) -> bool:
        return self.smoothing != "off" and metric != _LEARNING_RATE

    def smoothed(self, metric: str) -> tuple[Floats, Floats] | None:
        """Return the smoothed curve, if the metric has one. For the loss, the light one is the trainer's average."""
        if not self.is_smoothed(metric):
            return None
        curve, (first, last) = self.state.curve, self.steps
        if (metric, self.smoothing) == (LOSS, "light"):
            return braille.between(column(curve.steps), column(curve.emas), first, last)
        span = max(3, round((last - first) * _SMOOTHING[self.smoothing]))
        return braille.running_mean(*self.raw(metric, curve), span, 2 * self.columns)

    def next_metric(self) -> None:
        metrics = self.metrics
        self.metric = metrics[(metrics.index(self.metric) + 1) % len(metrics)] if self.metric in metrics else LOSS

    def next_smoothing(self) -> None:
        self.smoothing = next(self._smoothings)

    def toggle_log(self) -> None:
        self.log_scale = not self.log_scale

    def toggle_threshold(self) -> None:
        self.fits_threshold = not self.fits_threshold

    def reset(self) -> None:
        self.window = self.cursor = None

    def zoom_in(self) -> None:
        self.zoom(0.5, self.cursor.step if self.cursor else self.state.step)

    def zoom_out(self) -> None:
        self.zoom(2, self.cursor.step if self.cursor else self.state.step)

    def zoom(self, factor: float, around: float) -> None:
        first, last = self.steps
        span, around = max(_FEWEST_STEPS_SHOWN, (last - first) * factor), min(last, max(first, around))
        self._show(around - (around - first) / (last - first) * span, span)

    def pan_left(self) -> None:
        self._pan(-0.25)

    def pan_right(self) -> None:
        self._pan(0.25)

    def cursor_left(self) -> None:
        self._move_cursor(-1)

    def cursor_right(self) -> None:
        self._move_cursor(1)

    def pick(self, x: float) -> None:
        """Put the cursor near a step: on a rejected attempt if its column has one."""
        rejected = [each for each in self._rejections() if abs(each.step - x) <= self._stride / 2]
        self.cursor = min(rejected, key=lambda each: abs(each.step - x), default=self._kept_near(round(x)))

    @property
    def _stride(self) -> int:
        first, last = self.steps
        return max(1, round((last - first) / self.columns))

    @property
    def _end(self) -> float:
        state = self.state
        reached = (*(branch.steps[-1] + 1 for branch in state.abandoned), *(each.step for each in state.divergences))
        furthest = max([state.step, _FEWEST_STEPS_SHOWN, *reached])
        return max(2, min(round_up(furthest), state.total_steps or furthest))

    def _pan(self, share: float) -> None:
        if self.window:
            span = self.window[1] - self.window[0]
            self._show(self.window[0] + share * span, span)

    def _show(self, first: float, span: float) -> None:
        first = round(max(0, min(first, self._end - span)))
        self.window = None if span >= self._end else (first, first + round(span))

    def _rejections(self) -> list[Cursor]:
        return [Cursor(each.step, is_kept=False) for each in self.state.divergences]

    def _kept_near(self, step: int) -> Cursor | None:
        """Return the step with the highest loss in a column, since a column of a long run holds many."""
        curve, stride = self.state.curve, self._stride
        if not curve.steps:
            return None
        start = min(max(step, curve.steps[0]), curve.steps[-1]) // stride * stride
        steps, losses = braille.between(column(curve.steps), column(curve.losses), start, start + stride - 1)
        return Cursor(int(steps[np.nan_to_num(losses, nan=-1).argmax()])) if len(steps) else None

    def _move_cursor(self, direction: int) -> None:
        if not (now := self.cursor):
            last = min(self.state.step, round(self.steps[1]))
            self.cursor = Cursor(last) if last else max(self._rejections(), default=None)
            return
        kept = (self._kept_near(step) for step in (now.step, now.step + direction * self._stride))
        stops = [*self._rejections(), *filter(None, kept)]
        if direction > 0:
            self.cursor = min((each for each in stops if each > now), default=now)
        else:
            self.cursor = max((each for each in stops if each < now), default=now)
        if not self.steps[0] <= self.cursor.step <= self.steps[1]:
            span = self.steps[1] - self.steps[0]
            self._show(self.cursor.step - span / 2, span)
