"""The memory gauge: other processes, this run, its cache, its peak, and the line at which the margin begins."""

from textual.content import Content

from moro_core.run import events
from moro_core.text import size
from moro_tui.panes.pane import FAINT, FRAME, Pane, bar

_MOST_OTHER_GPUS = 7


class MemoryGauge(Pane):
    @property
    def _used_mb(self) -> float:
        state = self.state
        if state.last_step and state.state != "starting":
            return state.last_step.memory_mb
        return state.budget.used_mb if state.budget else 0.0

    @property
    def _gpus(self) -> list[events.Gpu]:
        """The run's own comes first."""
        return self.state.health.gpus if self.state.health else []

    def redraw(self) -> None:
        rows = (
            3
            if self.screen.size.height < 22
            else 4 + min(len(self._gpus[1:]), _MOST_OTHER_GPUS, self.screen.size.height // 8)
        )
        if not self.is_maximized and self.size.height != rows:
            self.styles.height = rows
        super().redraw()

    def heading(self) -> list[str]:
        if not (budget := self.state.budget):
            return ["Memory"]
        usage = f"{budget.label} {size(self._used_mb)} of {size(budget.usable_mb)} usable"
        return [usage, *(_vitals(self._gpus[0]) if self._gpus else []), budget.device]

    def body(self, width: int, height: int) -> list[Content]:
        if not (budget := self.state.budget):
            return [Content.styled("░" * width, FRAME)]
        # Other processes are drawn only as far as they eat into what was declared.
        whole_mb = max(min(budget.declared_mb or budget.total_mb, budget.total_mb), 1.0)
        others_mb = max(0.0, whole_mb - budget.usable_mb - budget.margin_mb)
        cache_mb = self.state.last_step.cache_mb if self.state.last_step else 0.0

        def column(mb: float) -> int:
            return max(0, min(width - 1, round(mb / whole_mb * width)))

        others, line = column(others_mb), column(whole_mb - budget.margin_mb)
        held, used, peak = (
            column(others_mb + mb) for mb in (self._used_mb - cache_mb, self._used_mb, self.state.peak_mb)
        )
        colour = "$warning" if self._used_mb > 0.9 * budget.usable_mb else "$success"
        cells = [("░", FRAME)] * width
        cells[:used] = [("▚", colour)] * used
        cells[: max(held, others + 1)] = [("█", colour)] * max(held, others + 1)
        cells[:others] = [("▒", FAINT)] * others
        if peak > used:
            cells[peak] = ("╎", "$foreground")
        cells[line:] = [("┃", "bold $error"), *[("▓", "$error 40%")] * (width - line - 1)]

        legend = [
            ("┃", "$error", f"margin {budget.margin_mb:,.0f} MB"),
            ("╎", "$foreground", f"peak {size(max(self.state.peak_mb, self._used_mb))}"),
            ("■", colour, "this run"),
        ]
        if cache_mb:
            legend.append(("▚", colour, f"cache {size(cache_mb)}"))
        if others:
            legend.append(("▒", FAINT, f"others {size(budget.others_mb)}"))
        while len(legend) > 1 and sum(len(text) + 4 for _, _, text in legend) - 2 > width:
            legend.pop()
        keys = Content("  ").join(
            Content.assemble((mark, style), (f" {text}", FAINT)) for mark, style, text in reversed(legend)
        )
        return [Content.assemble(*cells).simplify(), keys, *(_other_gpu(gpu, width) for gpu in self._gpus[1:])]


def _vitals(gpu: events.Gpu) -> list[str]:
    readings = ((gpu.temperature_c, "°C"), (gpu.use_percent, "%"), (gpu.power_w, " W"))
    return [f"{value}{unit}" for value, unit in readings if value is not None]


def _other_gpu(gpu: events.Gpu, width: int) -> Content:
    known = gpu.used_mb is not None and gpu.total_mb
    text = " · ".join([size(gpu.used_mb or 0) if known else "unknown", *_vitals(gpu)])
    gauge = bar((gpu.used_mb or 0) / (gpu.total_mb or 1), max(4, width - 38), FAINT)
    return Content.assemble((f"GPU {gpu.index} ", FAINT), gauge, (f" {text}", FAINT))
