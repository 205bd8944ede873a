"""A loaded worker: all that it takes to compute steps, and to lead the run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Generic

from moro_core.checkpoints.folder import Identity
from moro_core.healing.detector import Detector
from moro_core.run.events import SampleTouched
from moro_core.training.learner import Learner
from moro_core.training.step import HealedStep
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import Order, R, Workload


@dataclass
class Trainee(Generic[R]):
    workload: Workload[R]
    learner: Learner
    detector: Detector
    surroundings: Surroundings
    identity: Identity
    order: Order
    samples: int
    validation: Sequence[int] = ()
    left_out: Callable[[], Iterable[SampleTouched]] = tuple  # of the data, from the start
    fingerprints: dict[str, str] = field(default_factory=dict)
    write_model: Callable[[Path, int], None] | None = None  # of that step; a script saves its model itself
    first_step: int = 0  # that its weights are at, if no checkpoint is loaded
    data_may_drift: bool = False  # a script need not shuffle, so its first rows may be forgotten with no damage

    @cached_property
    def step(self) -> HealedStep[R]:
        """What the device holds when this is first asked for counts as its memory at rest."""
        return HealedStep(self.workload, self.learner, self.detector, self.surroundings)
