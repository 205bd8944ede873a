"""The memory gauge: other processes, this run, its cache, its peak, and the line at which the margin begins."""

from itertools import accumulate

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
        height = self.screen.size.height
        is_cramped = height < (30 if self.state.workers else 22)
        rows = 3 if is_cramped else 4 + min(len(self._gpus[1:]), _MOST_OTHER_GPUS, height // 8)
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
        whole_mb, others_mb, colour = _whole_mb(budget), _others_mb(budget), self._colour
        cache_mb = self.state.last_step.cache_mb if self.state.last_step else 0.0

        def column(mb: float) -> int:
            return max(0, min(width - 1, round(mb / whole_mb * width)))

        others, line = column(others_mb), column(whole_mb - budget.margin_mb)
        held, used, peak = (
            column(others_mb + mb) for mb in (self._used_mb - cache_mb, self._used_mb, self.state.peak_mb)
        )
        cells = [("░", FRAME)] * width
        cells[:used] = [("▚", colour)] * used
        cells[: max(held, others + 1)] = [("█", colour)] * max(held, others + 1)
        cells[:others] = [("▒", FAINT)] * others
        if peak > used:
            cells[peak] = ("╎", "$foreground")
        cells[line:] = [("┃", "bold $error"), *[("▓", "$error 40%")] * (width - line - 1)]

        keys = self._keys(width)[0]
        return [Content.assemble(*cells).simplify(), keys, *(_other_gpu(gpu, width) for gpu in self._gpus[1:])]

    def legend(self) -> list[Content]:
        if self.size.height > 3:
            return self._keys(self.size.width - 4)[1]
        return [self._keys(self.size.width - 6)[0]]  # the body has no line for them

    @property
    def _colour(self) -> str:
        budget = self.state.budget
        return "$warning" if budget and self._used_mb > 0.9 * budget.usable_mb else "$success"

    def _keys(self, width: int) -> tuple[Content, list[Content]]:
        """Return a line that explains the bar's marks, and those for which it has no room."""
        if not (budget := self.state.budget):
            return Content(), []
        cache_mb = self.state.last_step.cache_mb if self.state.last_step else 0.0
        entries = [
            ("┃", "$error", f"margin {budget.margin_mb:,.0f} MB", True),
            ("╎", "$foreground", f"peak {size(max(self.state.peak_mb, self._used_mb))}", True),
            ("■", self._colour, "this run", True),
            ("▚", self._colour, f"cache {size(cache_mb)}", cache_mb),
            ("▒", FAINT, f"others {size(budget.others_mb)}", _others_mb(budget) >= 1),
        ]
        keys = [
            Content.assemble((mark, style), (f" {text}", FAINT)) for mark, style, text, is_used in entries if is_used
        ]
        count = max(1, sum(end - 2 <= width for end in accumulate(len(key) + 2 for key in keys)))
        return Content("  ").join(reversed(keys[:count])), keys[count:]


def _whole_mb(budget: events.Budget) -> float:
    return max(min(budget.declared_mb or budget.total_mb, budget.total_mb), 1.0)


def _others_mb(budget: events.Budget) -> float:
    """Return what other processes hold, as far as that eats into what was declared."""
    return max(0.0, _whole_mb(budget) - budget.usable_mb - budget.margin_mb)


def _vitals(gpu: events.Gpu) -> list[str]:
    readings = ((gpu.temperature_c, "°C"), (gpu.use_percent, "%"), (gpu.power_w, " W"))
    return [f"{value}{unit}" for value, unit in readings if value is not None]


def _other_gpu(gpu: events.Gpu, width: int) -> Content:
    known = gpu.used_mb is not None and gpu.total_mb
    text = " · ".join([size(gpu.used_mb or 0) if known else "unknown", *_vitals(gpu)])
    gauge = bar((gpu.used_mb or 0) / (gpu.total_mb or 1), max(4, width - 38), FAINT)
    return Content.assemble((f"GPU {gpu.index} ", FAINT), gauge, (f" {text}", FAINT))
