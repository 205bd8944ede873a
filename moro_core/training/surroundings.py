"""What every part of a running trainer may need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from moro_core.config.settings import Settings
from moro_core.run.journal import Journal
from moro_core.training.budget_watch import BudgetWatch
from moro_core.training.drills import Drills
from moro_core.training.health_watch import HealthWatch


def _nothing() -> None:
    pass


@dataclass
class Surroundings:
    settings: Settings
    journal: Journal
    budget: BudgetWatch
    health: HealthWatch
    drills: Drills
    precision: str
    check_in: Callable[[], None]
    finish_saves: Callable[[], None] = _nothing  # a save in flight holds a copy of the weights
    memory_advice: str = "raise --vram, lower --vram-safety-margin"
    _interruption: Callable[[], None] = _nothing

    def pulse(self) -> None:
        """A sign of life, and the point at which a stop interrupts."""
        self.check_in()
        self._interruption()

    @contextmanager
    def interrupted_by(self, check: Callable[[], None]) -> Iterator[None]:
        """`check` is called at each pulse, and may raise."""
        self._interruption = check
        try:
            yield
        finally:
            self._interruption = _nothing
