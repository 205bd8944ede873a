"""The charts of a run: a large one with marks for heals, epochs and checkpoints, and small ones beside it."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from textual import events
from textual.content import Content
from textual.message import Message

from moro_core.healing.spikes import spike_threshold
from moro_core.run.verdict import best_step
from moro_core.text import size
from moro_tui.panes import braille
from moro_tui.panes.chart_view import LOSS, ChartView, column
from moro_tui.panes.pane import FAINT, FRAME, Pane, bar, border, one_line
from moro_tui.panes.plot import AXIS_WIDTH, Axes, Mark, Series
from moro_tui.panes.scale import number

_MOST_MARKS = 200
_COLUMNS_FOR_AN_EPOCH = 4
_WIDTH_FOR_AN_AXIS, _STEPS_THAT_FILL_A_COLUMN = 30, 16
_RAW, _SMOOTH, _UNDONE, _BEST = "$secondary 45%", "$primary", "$error 70%", "bold $success"


class ChartPane(Pane):
    """A pane that draws a `ChartView`, and lets the mouse change it."""

    class Changed(Message):
        """The mouse has moved the cursor, or zoomed."""

    def __init__(self, view: ChartView) -> None:
        super().__init__(view.link)
        self.view = view

    def axes(self) -> Axes:
        raise NotImplementedError

    def on_click(self, event: events.Click) -> None:
        self.view.pick(self._step_under(event))
        self.post_message(self.Changed())

    def on_mouse_scroll_up(self, event: events.MouseScrollUp) -> None:
        self.view.zoom(0.7, self._step_under(event))
        self.post_message(self.Changed())

    def on_mouse_scroll_down(self, event: events.MouseScrollDown) -> None:
        self.view.zoom(1 / 0.7, self._step_under(event))
        self.post_message(self.Changed())

    def _step_under(self, event: events.MouseEvent) -> float:
        axes = self.axes()
        return axes.x_at(event.x - axes.axis_width - 2)

    def _cursor(self) -> list[Mark]:
        return [(self.view.cursor.step, "│", "$foreground")] if self.view.cursor else []


class Chart(ChartPane):
    def axes(self) -> Axes:
        width, height = max(1, self.size.width - 4 - AXIS_WIDTH), self.size.height - 2
        self.view.columns = width
        return Axes(*self.view.steps, width, max(1, height - 1 - (height > 4)), self.view.log_scale)

    def heading(self) -> list[str]:
        state, view = self.state, self.view
        if rejection := view.rejection:
            loss = "not finite" if rejection.loss is None else number(rejection.loss)
            return [f"Step {rejection.step:,} ✗ {'damaged' if rejection.applied else 'rejected'}", f"Loss {loss}"]
        if (place := view.place) is None or (value := view.value(view.metric)) is None:
            return [view.metric]
        curve, step = state.curve, state.curve.steps[place]
        parts = [
            f"Step {step:,}" if view.cursor else "",
            f"{view.metric} {number(value)}",
            "log" if view.log_scale else "",
        ]
        if view.metric != LOSS:
            return parts
        validated = next((each.loss for each in reversed(state.validations) if each.step <= step), None)
        speed = None if view.cursor else state.tokens_per_second
        return [
            *parts,
            f"ema {number(curve.emas[place])}",
            "" if validated is None else f"val {number(validated)}",
            f"spike at {number(self._thresholds([step], [curve.emas[place]])[0])}",
            f"{speed:,.0f} tok/s" if speed else "",
            f"lr {number(curve.lrs[place])}",
        ]

    def legend(self) -> Iterator[Content]:
        state, view = self.state, self.view
        if not state.curve.steps:
            return
        is_smoothed, is_loss = view.is_smoothed(view.metric), view.metric == LOSS
        entries = [
            ("⠒", _SMOOTH, "smoothed" if view.smoothing == "light" else "well smoothed", is_smoothed),
            ("⠒", _SMOOTH, "each step", not is_smoothed),
            ("•", "$success", "validation", is_loss and state.validations),
            ("★", _BEST, "best", self._best()),
            ("✗", "$error", "rejected", is_loss and state.divergences),
            ("⠢", _RAW, "each step", is_smoothed),
            ("◆", "$accent", "checkpoint", state.certified),
            ("▼", "$warning", "heal", state.heals),
            ("⠢", _UNDONE, "undone", state.abandoned),
            ("╌", FRAME, "spike limit", is_loss),
        ]
        yield from (Content.assemble((mark, style), (f" {text}", FAINT)) for mark, style, text, used in entries if used)

    def body(self, width: int, height: int) -> list[Content]:
        state, axes = self.state, self.axes()
        if not (state.curve.steps or state.abandoned) or state.state == "starting":
            return self._waiting(width, height)
        faults = (each for each in state.heals[-50 * _MOST_MARKS :] if not each.foreseen)
        inside = sorted((each for each in faults if axes.first <= each.step <= axes.last), key=lambda each: -each.level)
        heals = [(heal.step, f"▼{heal.level}", "$warning") for heal in inside[:_MOST_MARKS]]
        epochs = self._epochs(axes)
        best = [(step, f"★{step:,}", _BEST)] if (step := self._best()) else []
        saves = [
            (step, f"{'◆' if good else '◇'}{step:,}", "$accent") for step, good in reversed(state.checkpoints.items())
        ]
        return [
            *([axes.marks([*heals, *epochs])] if height > 4 else []),
            *axes.rows(self._series(axes), [*((x, "┊", FRAME) for x, _, _ in epochs), *self._cursor()]),
            axes.marks([*best, *saves[:1], *axes.ticks(), *saves[1:_MOST_MARKS]]),
        ]

    def _best(self) -> int | None:
        return None if self.state.script else best_step(self.state)

    def _epochs(self, axes: Axes) -> list[Mark]:
        """Return where each epoch after the first begins, unless they are too dense to tell apart."""
        length = self.state.ready.steps_per_epoch if self.state.ready else 0
        if length < 1 or length * axes.width < _COLUMNS_FOR_AN_EPOCH * (axes.last - axes.first):
            return []
        ends = range(max(1, int(axes.first // length)), int(min(axes.last, self.state.total_steps - 1) // length) + 1)
        return [(done * length, f"epoch {done + 1}", FAINT) for done in ends]

    def _series(self, axes: Axes) -> list[Series]:
        state, view = self.state, self.view
        undone = [Series(*view.raw(view.metric, branch), _UNDONE) for branch in state.abandoned]
        raw, smoothed = view.raw(view.metric, state.curve), view.smoothed(view.metric)
        curves = (
            [Series(*raw, _RAW), *undone, Series(*smoothed, _SMOOTH)] if smoothed else [*undone, Series(*raw, _SMOOTH)]
        )
        if view.metric != LOSS:
            return curves
        averages = braille.between(column(state.curve.steps), column(state.curve.emas), *view.steps)
        xs, emas = braille.reduced(*averages, axes.width)
        limit = Series(xs, np.array(self._thresholds(xs.tolist(), emas.tolist())), FRAME, "╌")
        validated, best = [(each.step, each.loss) for each in state.validations], self._best() or -1
        rejected = Series.of_points(((each.step, each.loss) for each in state.divergences), "$error", "✗")
        return [
            limit if view.fits_threshold else replace(limit, beyond_the_range="hidden"),
            *curves,
            Series.of_points(validated, "$success", "•"),
            Series.of_points((point for point in validated if point[0] == best), _BEST, "★"),
            replace(rejected, beyond_the_range="pinned"),
        ]

    def _thresholds(self, steps: Iterable[float], emas: Iterable[float]) -> list[float]:
        factor, floor = map(self.state.number, ("healing.spike_factor", "healing.spike_floor"))
        return [spike_threshold(ema, step, factor, floor) for step, ema in zip(steps, emas, strict=True)]

    def _waiting(self, width: int, height: int) -> list[Content]:
        state, loading = self.state, self.state.loading
        if state.ended or loading is None:
            waiting = {"queued": "Waiting for its turn", "starting": "Getting ready...", "paused": "Paused"}
            text = "No step was trained" if state.ended else waiting.get(state.state, "Training the first step...")
        else:
            text = one_line(loading.message) + "..."
        rows = Content(text).wrap(width)
        if loading and loading.total and not state.ended:
            share = loading.done / loading.total
            of_bytes = f" of {size(loading.total / 2**20)}" if loading.in_bytes else ""
            rows.append(bar(share, width // 2, "$primary") + f" {share:.0%}{of_bytes}")
        blank = [Content()] * max(0, (height - len(rows)) // 2)
        return [*blank, *(row.pad_left(max(0, (width - row.cell_length) // 2)) for row in rows)]


class SmallCharts(ChartPane):
    """The metrics that the large chart does not show, one below the other in one frame."""

    def axes(self) -> Axes:
        axis_width = AXIS_WIDTH if self.size.width >= _WIDTH_FOR_AN_AXIS else 0
        return Axes(*self.view.steps, max(1, self.size.width - 4 - axis_width), 1, axis_width=axis_width)

    def draw(self, width: int, height: int) -> list[Content]:
        metrics = [name for name in self.view.metrics if name != self.view.metric][: max(1, (height - 1) // 2)]
        lines: list[Content] = []
        for position, metric in enumerate(metrics):
            rows = (height - 1 - len(lines)) // (len(metrics) - position) - 1
            value = self.view.value(metric)
            title = Content.styled(metric if value is None else f"{metric} {number(value)}", "bold")
            lines.append(border("├┤" if lines else "╭╮", title, width, self.colour))
            lines += self.between_sides(self._plotted(metric, rows), width, rows)
        return [*lines, border("╰╯", Content(), width, self.colour)]

    def _plotted(self, metric: str, rows: int) -> list[Content]:
        if not self.state.curve.steps or rows < 1:
            return []
        axes, points = replace(self.axes(), height=rows), self.view.raw(metric, self.state.curve)
        if self.view.smoothing == "strong" or len(points[0]) > _STEPS_THAT_FILL_A_COLUMN * axes.width:
            points = self.view.smoothed(metric) or points
        return axes.rows([Series(*points, "$secondary")], self._cursor())
