"""A loaded worker: all that it takes to compute steps, and to lead the run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Generic

from moro_core.checkpoints.folder import Identity
from moro_core.data.corpus import SampleOrder
from moro_core.healing.detector import Detector
from moro_core.run.events import SampleTouched
from moro_core.training.learner import Learner
from moro_core.training.step import HealedStep
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import R, Workload


@dataclass
class Trainee(Generic[R]):
    workload: Workload[R]
    learner: Learner
    detector: Detector
    surroundings: Surroundings
    identity: Identity
    order: SampleOrder
    samples: int
    validation: list[int]
    left_out: Callable[[], Iterable[SampleTouched]]  # of the data, from the start
    fingerprints: dict[str, str]
    write_final: Callable[[Path], None]

    @cached_property
    def step(self) -> HealedStep[R]:
        """What the device holds when this is first asked for counts as its memory at rest."""
        return HealedStep(self.workload, self.learner, self.detector, self.surroundings)
