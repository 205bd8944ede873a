"""Keeps the budget current as other processes come and go, and tells the journal when it matters."""

from moro_core.device.memory import Memory
from moro_core.run import events
from moro_core.run.journal import Journal

_NOTABLE_MB = 64


class BudgetWatch:
    def __init__(self, memory: Memory, journal: Journal) -> None:
        self.memory, self._journal = memory, journal
        self._told: events.Budget | None = None

    def tell_again(self) -> None:
        """To a journal that has heard another worker's so far."""
        self._told = None
        self.refresh()

    def refresh(self) -> None:
        self.memory.enforce()
        budget, told = self.memory.budget, self._told
        now = events.Budget(
            device=self.memory.name,
            label=self.memory.label,
            total_mb=round(budget.reading.total_mb, 1),
            others_mb=round(budget.reading.others_mb, 1),
            declared_mb=budget.declared_mb,
            margin_mb=budget.margin_mb,
            usable_mb=round(budget.usable_mb, 1),
            used_mb=round(self.memory.used_mb(), 1),
            gpu=self.memory.uuid,
        )
        if (
            told is None
            or (told.declared_mb, told.margin_mb) != (now.declared_mb, now.margin_mb)
            or abs(told.others_mb - now.others_mb) >= _NOTABLE_MB
        ):
            self._told = now
            self._journal.emit(now)
