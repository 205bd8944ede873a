"""The device that a plan is for."""

from dataclasses import dataclass

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import Budget, Reading
from moro_core.planning.memory_plan import MemoryPlan
from moro_core.text import size


@dataclass(frozen=True)
class Card:
    name: str
    type: str  # cpu, cuda or mps
    budget: Budget
    precision: str  # what `auto` gives on it
    is_apart_from_ram: bool = False
    notes: tuple[str, ...] = ()
    workers: int = 1  # each with such a device

    def memory_plan(self) -> MemoryPlan:
        budget = self.budget
        return MemoryPlan(
            device=self.name,
            label="RAM" if self.type == "cpu" else "VRAM",
            total_mb=round(budget.reading.total_mb, 1),
            others_mb=round(budget.reading.others_mb, 1),
            margin_mb=budget.margin_mb,
            usable_mb=round(budget.usable_mb, 1),
            workers=self.workers,
            notes=[*self.notes],
        )


def declared_card(device: str, memory: MemorySettings) -> Card | None:
    """Return an empty GPU of the declared size, which need not be in this machine. This needs no torch."""
    if not memory.declared_mb:
        return None
    budget = Budget.of(Reading(memory.declared_mb, others_mb=0), memory)
    if device in {"cpu", "mps"}:
        return Card(f"A declared {size(memory.declared_mb)} on the {device.upper()}", device, budget, "fp32")
    return Card(
        f"An empty GPU of a declared {size(memory.declared_mb)}", "cuda", budget, "bf16", is_apart_from_ram=True
    )
