"""The loss over the steps, with marks for heals above it and for checkpoints below."""

from itertools import groupby

import numpy as np
from textual.content import Content

from moro_core.text import printable, size
from moro_tui.panes import braille
from moro_tui.panes.pane import FAINT, Pane, bar, joined, lines

_AXIS_WIDTH = 6
_FEWEST_STEPS_SHOWN = 10


class LossChart(Pane):
    def heading(self) -> str:
        state, step = self.state, self.state.last_step
        if state.loss is None or step is None:
            return "Loss"
        validation = state.validations[-1].loss if state.validations else None
        ema, speed = state.curve.emas[-1], state.tokens_per_second
        return joined(
            f"Loss {state.loss:.2f}",
            f"ema {ema:.2f}",
            validation is not None and f"val {validation:.2f}",
            f"lr {step.lr:.1e}".replace("e-0", "e-"),
            speed and f"{speed:,.0f} tok/s",
        )

    def render(self) -> Content:
        width, height = self.size.width - _AXIS_WIDTH, self.size.height - 2
        if self.state.loss is None or self.state.state == "starting":
            return self._waiting()
        if width < 4 or height < 1:
            return Content()
        faults = sorted((heal for heal in self.state.heals if not heal.foreseen), key=lambda heal: heal.level)
        heals = {heal.step: f"▼{heal.level}" for heal in faults if heal.step <= self._last_step}
        saves = {step: f"{'◆' if certified else '◇'}{step}" for step, certified in self.state.checkpoints.items()}
        ends = {1: "1", self._last_step: f"{self._last_step:,}"}
        above = self._marks([(step, label, "$warning") for step, label in reversed(heals.items())], width)
        below = self._marks(
            [(step, label, "$accent") for step, label in sorted(saves.items(), reverse=True)]
            + [(step, label, FAINT) for step, label in ends.items()],
            width,
        )
        return lines([above, *self._curves(width, height), below])

    @property
    def _last_step(self) -> int:
        return max(self.state.step, min(_FEWEST_STEPS_SHOWN, self.state.total_steps), 2)

    def _curves(self, width: int, height: int) -> list[Content]:
        curve = self.state.curve
        xs = (np.array(curve.steps, dtype=np.float64) - 1) / (self._last_step - 1)
        losses, emas = np.array(curve.losses), np.array(curve.emas)
        low, high = np.nanmin(losses), np.nanmax(losses)
        if high - low < 0.02:
            low, high = max(0.0, low - 0.01), high + 0.01
        raw, smooth = (braille.plot(xs, (ys - low) / (high - low), width, height) for ys in (losses, emas))
        rows, labelled = [], set(np.rint(np.linspace(0, height - 1, 2 + height // 4)))
        for row in range(height):
            value = high - (high - low) * row / max(1, height - 1)
            label = _number(value) if row in labelled else ""
            cells = [
                (int(s | r), "$primary" if s else "$secondary 50%") for r, s in zip(raw[row], smooth[row], strict=True)
            ]
            runs = groupby(cells, key=lambda cell: cell[1])
            spans = [("".join(braille.glyph(bits) for bits, _ in run), style) for style, run in runs]
            rows.append(Content.assemble((f"{label:>{_AXIS_WIDTH - 1}} ", FAINT), *spans))
        return rows

    def _marks(self, marks: list[tuple[int, str, str]], width: int) -> Content:
        """Earlier marks win where two would touch."""
        placed: list[tuple[int, str, str]] = []
        for step, label, style in marks:
            at = max(0, min(int((step - 1) / (self._last_step - 1) * width), width - len(label)))
            if all(at > start + len(text) or at + len(label) < start for start, text, _ in placed):
                placed.append((at, label, style))
        row = Content(" " * _AXIS_WIDTH)
        for at, label, style in sorted(placed):
            row += Content.assemble(" " * (_AXIS_WIDTH + at - len(row)), (label, style))
        return row

    def _waiting(self) -> Content:
        state, loading = self.state, self.state.loading
        if state.ended:
            rows = [Content("No step was trained")]
        elif loading is None:
            rows = [Content("Training the first step…" if state.state != "starting" else "Getting ready…")]
        else:
            rows = [Content(printable(loading.message) + "…")]
        if loading and loading.total and not state.ended:
            share = loading.done / loading.total
            of_bytes = f" of {size(loading.total / 2**20)}" if loading.message.startswith("Downloading") else ""
            rows.append(bar(share, self.size.width // 2, "$primary") + f" {share:.0%}{of_bytes}")
        blank = [Content()] * max(0, (self.size.height - len(rows)) // 2)
        return lines([*blank, *(row.pad_left(max(1, (self.size.width - row.cell_length) // 2)) for row in rows)])


def _number(value: float) -> str:
    return f"{value:.2f}" if value < 99 else f"{value:.0f}" if value < 1e5 else f"{value:.0e}"
