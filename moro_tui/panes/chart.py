"""One metric over the steps, with marks for heals above it and for checkpoints below."""

from array import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from textual import events
from textual.content import Content

from moro_core.healing.spikes import spike_threshold
from moro_core.run.curve import Curve
from moro_core.text import size
from moro_tui.link import Link
from moro_tui.panes import braille
from moro_tui.panes.braille import Floats
from moro_tui.panes.pane import FAINT, FRAME, Pane, bar, one_line
from moro_tui.panes.plot import AXIS_WIDTH, Axes, Series, number, round_up

_FEWEST_STEPS_SHOWN = 10
_MOST_MARKS = 200


def column(values: "array[Any]") -> Floats:
    """Return a view of one column of the curve.

    It must not outlive the drawing, since it keeps the array from growing.
    """
    return np.frombuffer(values, dtype=values.typecode)


_METRICS: dict[str, Callable[[Curve], Floats]] = {
    "Loss": lambda curve: column(curve.losses),
    "Learning rate": lambda curve: column(curve.lrs),
    "Gradient norm": lambda curve: column(curve.grad_norms),
    "Tokens/s": lambda curve: column(curve.tokens) / np.maximum(column(curve.seconds), 1e-9),
    "Memory, MB": lambda curve: column(curve.memory_mb),
}


class Chart(Pane):
    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self.metric, self.log_scale, self._fits_threshold = "Loss", False, False
        self.window: tuple[float, float] | None = None
        self.cursor: int | None = None

    def next_metric(self) -> None:
        names = list(_METRICS)
        self.metric = names[(names.index(self.metric) + 1) % len(names)]

    def toggle_log(self) -> None:
        self.log_scale = not self.log_scale

    def toggle_threshold(self) -> None:
        self._fits_threshold = not self._fits_threshold

    def reset(self) -> None:
        self.window = self.cursor = None

    def zoom_in(self) -> None:
        self._zoom(0.5, self.cursor or self.state.step)

    def zoom_out(self) -> None:
        self._zoom(2, self.cursor or self.state.step)

    def pan_left(self) -> None:
        self._pan(-0.25)

    def pan_right(self) -> None:
        self._pan(0.25)

    def cursor_left(self) -> None:
        self._move_cursor(-1)

    def cursor_right(self) -> None:
        self._move_cursor(1)

    def on_click(self, event: events.Click) -> None:
        self.cursor = max(1, min(self.state.step, round(self._axes().x_at(event.x - AXIS_WIDTH - 2))))
        self.redraw()

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self._zoom(0.7, self._axes().x_at(event.x - AXIS_WIDTH - 2))
        self.redraw()

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self._zoom(1 / 0.7, self._axes().x_at(event.x - AXIS_WIDTH - 2))
        self.redraw()

    def heading(self) -> list[str]:
        state, curve = self.state, self.state.curve
        place = curve.place_of(self.cursor) if self.cursor else len(curve.steps) - 1
        if place is None or place < 0:
            return [self.metric]
        value = f"{self.metric} {number(float(_METRICS[self.metric](curve)[place]))}".replace("nan", "none")
        parts = [f"Step {self.cursor:,}" if self.cursor else "", value, "log" if self.log_scale else ""]
        if self.metric != "Loss":
            return parts
        validated = [
            each.loss for each in state.validations if each.step <= curve.steps[place] and each.loss is not None
        ]
        speed = None if self.cursor else state.tokens_per_second
        return [
            *parts,
            f"ema {number(curve.emas[place])}",
            f"val {number(validated[-1])}" if validated else "",
            f"{speed:,.0f} tok/s" if speed else "",
            f"lr {number(curve.lrs[place])}",
            f"spike at {number(self._thresholds([curve.steps[place]], [curve.emas[place]])[0])}",
        ]

    def body(self, width: int, height: int) -> list[Content]:
        state, axes = self.state, self._axes()
        if not (state.curve.steps or state.abandoned) or state.state == "starting":
            return self._waiting(width, height)
        faults = sorted(
            (heal for heal in state.heals[-50 * _MOST_MARKS :] if not heal.foreseen), key=lambda heal: -heal.level
        )
        heals = [(heal.step, f"▼{heal.level}", "$warning") for heal in faults if axes.first <= heal.step <= axes.last]
        saves = [
            (step, f"{'◆' if good else '◇'}{step:,}", "$accent") for step, good in reversed(state.checkpoints.items())
        ]
        ends = [(x, f"{round(x):,}", FAINT) for x in (axes.last, axes.first)]
        above = [axes.marks([*heals[:_MOST_MARKS]])] if height > 3 else []
        return [
            *above,
            *axes.rows(self._series(axes), self.cursor),
            axes.marks([*saves[:1], *ends, *saves[1:_MOST_MARKS]]),
        ]

    def _series(self, axes: Axes) -> list[Series]:
        state, values = self.state, _METRICS[self.metric]
        steps = column(state.curve.steps)
        series = [Series(column(branch.steps), values(branch), "$error 70%") for branch in state.abandoned]
        if self.metric != "Loss":
            return [*series, Series(steps, values(state.curve), "$primary")]
        inside = slice(np.searchsorted(steps, int(axes.first)), np.searchsorted(steps, int(axes.last), side="right"))
        xs, emas = braille.reduced(steps[inside], column(state.curve.emas)[inside], axes.width)
        points = [
            [(each.step, each.loss) for each in kind if each.loss is not None]
            for kind in (state.validations, state.spikes)
        ]
        validated, rejected = (np.array(sorted(each), dtype=np.float64).reshape(-1, 2).T for each in points)
        return [
            Series(xs, np.array(self._thresholds(xs.tolist(), emas.tolist())), FRAME, "╌", self._fits_threshold),
            Series(steps, values(state.curve), "$secondary 55%"),
            *series,
            Series(xs, emas, "$primary"),
            Series(validated[0], validated[1], "$success", "•"),
            Series(rejected[0], rejected[1], "$error", "✗"),
        ]

    def _thresholds(self, steps: Iterable[float], emas: Iterable[float]) -> list[float]:
        factor, floor = map(self.state.number, ("healing.spike_factor", "healing.spike_floor"))
        return [spike_threshold(ema, step, factor, floor) for step, ema in zip(steps, emas, strict=True)]

    @property
    def _end(self) -> float:
        state = self.state
        furthest = max([state.step, _FEWEST_STEPS_SHOWN, *(branch.steps[-1] + 1 for branch in state.abandoned)])
        return max(2, min(round_up(furthest), state.total_steps or furthest))

    def _axes(self) -> Axes:
        width, height = self.size.width - 4 - AXIS_WIDTH, self.size.height - 2
        first, last = self.window or (1, self._end)
        return Axes(first, last, max(1, width), max(1, height - 1 - (height > 3)), self.log_scale)

    def _zoom(self, factor: float, around: float) -> None:
        first, last = self.window or (1, self._end)
        span, around = max(_FEWEST_STEPS_SHOWN, (last - first) * factor), min(last, max(first, around))
        self._show(around - (around - first) / (last - first) * span, span)

    def _pan(self, share: float) -> None:
        if self.window:
            span = self.window[1] - self.window[0]
            self._show(self.window[0] + share * span, span)

    def _show(self, first: float, span: float) -> None:
        first = round(max(1, min(first, self._end - span)))
        self.window = None if span >= self._end - 1 else (first, first + round(span))

    def _move_cursor(self, direction: int) -> None:
        axes = self._axes()
        stride = max(1, round((axes.last - axes.first) / axes.width))
        start = min(self.state.step, round(axes.last))
        self.cursor = max(1, min(self.state.step, self.cursor + direction * stride if self.cursor else start))
        if not axes.first <= self.cursor <= axes.last:
            self._pan(0.25 * direction)

    def _waiting(self, width: int, height: int) -> list[Content]:
        state, loading = self.state, self.state.loading
        if state.ended or loading is None:
            waiting = {"starting": "Getting ready…", "paused": "Paused"}.get(state.state, "Training the first step…")
            rows = [Content("No step was trained" if state.ended else waiting)]
        else:
            rows = [Content(one_line(loading.message) + "…")]
        if loading and loading.total and not state.ended:
            share = loading.done / loading.total
            of_bytes = f" of {size(loading.total / 2**20)}" if loading.in_bytes else ""
            rows.append(bar(share, width // 2, "$primary") + f" {share:.0%}{of_bytes}")
        blank = [Content()] * max(0, (height - len(rows)) // 2)
        return [*blank, *(row.pad_left(max(0, (width - row.cell_length) // 2)) for row in rows)]
