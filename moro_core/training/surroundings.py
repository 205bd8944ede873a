"""What every part of a running trainer may need."""

from collections.abc import Callable
from dataclasses import dataclass

from moro_core.config.settings import Settings
from moro_core.run.journal import Journal
from moro_core.training.budget_watch import BudgetWatch
from moro_core.training.drills import Drills
from moro_core.training.health_watch import HealthWatch


@dataclass(frozen=True)
class Surroundings:
    settings: Settings
    journal: Journal
    budget: BudgetWatch
    health: HealthWatch
    drills: Drills
    pulse: Callable[[], None]  # a sign of life, and the point at which a stop interrupts
    finish_saves: Callable[[], None]  # a save in flight holds a copy of the weights
