"""The memory gauge: other processes, this run, its peak, and the line at which the safety margin begins."""

from textual.content import Content

from moro_core.text import size
from moro_tui.panes.pane import FAINT, Pane, joined, lines


class MemoryGauge(Pane):
    @property
    def _used_mb(self) -> float:
        state = self.state
        if state.last_step and state.state != "starting":
            return state.last_step.memory_mb
        return state.budget.used_mb if state.budget else 0.0

    def heading(self) -> str:
        if not (budget := self.state.budget):
            return "Memory"
        return joined(f"{budget.label} {size(self._used_mb)} of {size(budget.usable_mb)} usable", budget.device)

    def render(self) -> Content:
        if not (budget := self.state.budget) or self.size.width < 4:
            return Content.styled("░" * self.size.width, "$foreground 20%")
        # Other processes are drawn only as far as they eat into what was declared.
        whole_mb = max(min(budget.declared_mb or budget.total_mb, budget.total_mb), 1.0)
        others_mb = max(0.0, whole_mb - budget.usable_mb - budget.margin_mb)

        def column(mb: float) -> int:
            return max(0, min(self.size.width - 1, round(mb / whole_mb * self.size.width)))

        others, line = column(others_mb), column(whole_mb - budget.margin_mb)
        used, peak = (column(others_mb + mb) for mb in (self._used_mb, self.state.peak_mb))
        colour = "$warning" if self._used_mb > 0.9 * budget.usable_mb else "$success"
        cells = [("░", "$foreground 20%")] * self.size.width
        cells[:used] = [("█", colour)] * used
        cells[:others] = [("▒", FAINT)] * others
        if peak > used:
            cells[peak] = ("╎", "$foreground")
        cells[line:] = [("┃", "bold $error"), *[("▓", "$error 35%")] * (self.size.width - line - 1)]

        legend = [
            Content.assemble(("■", colour), (" this run", FAINT)),
            Content.assemble("╎", (f" peak {size(max(self.state.peak_mb, self._used_mb))}", FAINT)),
            Content.assemble(("┃", "$error"), (f" margin {budget.margin_mb:,.0f} MB", FAINT)),
        ]
        neighbours = Content.styled(f"▒ others {size(budget.others_mb)}", FAINT)
        if others and sum(len(part) + 2 for part in legend) + len(neighbours) <= self.size.width:
            legend.insert(0, neighbours)
        return lines([Content.assemble(*cells), Content("  ").join(legend)])
