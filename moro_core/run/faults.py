"""What can go wrong in a step, and the ways in which a run ends early."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from moro_core.errors import ExitCode
from moro_core.run import events
from moro_core.run.ledger import Origin


@dataclass(frozen=True)
class OutOfMemory:
    """A failed attempt. It holds no exception, because that would keep the attempt's tensors alive."""

    phase: events.Phase
    message: str
    rows: int = 0
    length: int = 0  # of the longest row
    sample: int | None = None  # set when the micro-batch held a single row
    injected: bool = False
    origin: Origin | None = None  # of the longest row
    position: int = 0  # of the micro-batch in its plan
    rank: int | None = None  # if it has struck another process than the one that reports it

    def at(self, step: int) -> events.Oom:
        """Return the event that reports this fault."""
        file, line, row = msgspec.structs.astuple(self.origin) if self.origin else (None, None, None)
        return events.Oom(
            step=step,
            phase=self.phase,
            rows=self.rows,
            length=self.length,
            file=file,
            line=line,
            row=row,
            message=self.message,
            injected=self.injected,
            rank=self.rank,
        )


@dataclass(frozen=True)
class Diverged:
    """A step, or the weights after it, that failed a check."""

    kind: Literal["nan", "spike"]
    message: str
    injected: bool = False
    loss: float | None = None  # if it is finite
    applied: bool = False  # the step had been applied, and the fault is in the weights after it
    samples: list[events.SampleLoss] = field(default_factory=list)

    def at(self, step: int) -> events.Divergence:
        """Return the event that reports this fault."""
        return events.Divergence(step=step, **vars(self))


class StopRequested(Exception):
    """A command or a signal asked for a clean stop. The message says which."""


class Halt(Exception):
    """The run cannot go on. The message names the cause and what to try."""

    def __init__(self, message: str, *, weights_intact: bool = False) -> None:
        super().__init__(message)
        self.weights_intact = weights_intact


class OomWithoutHealing(Halt):
    """Memory has run out, and healing is off."""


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

    def __init__(self, message: str, exit_code: int = ExitCode.RETIRED, *, is_drained: bool = False) -> None:
        super().__init__(message)
        self.exit_code, self.is_drained = exit_code, is_drained


class RunIsOver(Leaving):
    """Another worker has ended the run."""


class AllRestart(NeedsRestart):
    """A worker is lost, and `cluster.recovery` or torchrun has all the others start again."""

    def __init__(self) -> None:
        super().__init__("A worker is lost, so all start again.", weights_intact=True)


class GradientAbandoned(Exception):
    """A worker of a sharded model has given up its attempt at a step, so the others have to start theirs again."""


class CalledOff(Exception):
    """A worker of a sharded model has left the work under way, so the others cannot finish it."""


class AboutToWait(Exception):
    """One of several workers ends its share before a long wait for memory, so that the leader can save."""


class WeightsDiffer(Exception):
    """The workers' weights are not the same, and no majority says which are right."""
