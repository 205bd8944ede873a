"""What can go wrong in a step, and the ways in which a run ends early."""

from dataclasses import dataclass
from typing import Literal

from moro_core.errors import ExitCode
from moro_core.run.events import Phase


@dataclass(frozen=True)
class OutOfMemory:
    """A failed attempt. It holds no exception, because that would keep the attempt's tensors alive."""

    phase: Phase
    message: str
    rows: int = 0
    length: int = 0  # of the longest row
    sample: int | None = None  # set when the micro-batch held a single row
    injected: bool = False
    origin: tuple[str, int, int | None] | None = None  # the file and line of the longest row
    position: int = 0  # of the micro-batch in its plan


@dataclass(frozen=True)
class Diverged:
    """A step, or the weights after it, that failed a check."""

    kind: Literal["nan", "spike"]
    message: str
    injected: bool = False
    loss: float | None = None  # if it is finite
    applied: bool = False  # the step had been applied, and the fault is in the weights after it


class StopRequested(Exception):
    """A command or a signal asked for a clean stop. The message says which."""


class Halt(Exception):
    """The run cannot go on. The message names the cause and what to try."""

    def __init__(self, message: str, *, weights_intact: bool = False) -> None:
        super().__init__(message)
        self.weights_intact = weights_intact


class GaveUp(Halt):
    """Healing has tried all that it may."""


class DoesNotFit(GaveUp):
    """No level of the ladder makes a batch fit in memory."""


class NeedsRestart(Halt):
    """This process cannot go on, but a new one may."""


class HardwareFault(NeedsRestart):
    """The run's GPU is taken out."""


class Leaving(Exception):
    """This worker leaves a run that goes on without it. The message says why."""

    def __init__(self, message: str, exit_code: int = ExitCode.RETIRED) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class WeightsDiffer(Exception):
    """The workers' weights are not the same, and no majority says which are right."""
