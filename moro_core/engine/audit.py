"""Catching silent corruption: the same computation, with the same random state, must give the same result."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from moro_core.config.settings import Settings
from moro_core.engine.drills import Drills
from moro_core.engine.hardware import HealthMonitor
from moro_core.engine.state import TrainState
from moro_core.gradients import distance, sketch
from moro_core.run import events
from moro_core.run.faults import GaveUp
from moro_core.run.journal import Journal

Recompute = Callable[[], float]
"""Starts from no gradient and the step's random state, leaves a gradient, and returns its loss."""

_EXACT = 1e-5
# Attention's backward pass adds in no fixed order on a GPU, and a small probe may not show how far that can go.
_LEAST_ON_A_GPU = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}
_TIMES_THE_NOISE = 20
_STANDS_OUT = 10


class Mismatch(NamedTuple):
    """Two computations of the same gradient agreed, and a third did not."""

    distance: float
    injected: bool


class _Outcome(NamedTuple):
    loss: Tensor
    gradient: Tensor | None  # its sketch; None after an ordinary fp16 overflow

    def distance_to(self, other: "_Outcome") -> float:
        distances = [distance(self.loss, other.loss, least_size=1.0)]
        if self.gradient is not None and other.gradient is not None:
            distances.append(distance(self.gradient, other.gradient, least_size=1e-12))
        return max((each for each in distances if not math.isnan(each)), default=0.0)


@dataclass(kw_only=True)
class Auditor:
    """Computes a gradient twice now and then, within the share of the time that `health.audit_share` allows."""

    state: TrainState
    health: HealthMonitor
    drills: Drills
    precision: str
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        is_exact = self.health.memory.device.type == "cpu" or self.settings.training.deterministic
        self._tolerance = _EXACT if is_exact else _LEAST_ON_A_GPU[self.precision]
        self.is_calibrated = not self.settings.health.audit_share
        self._credit_seconds, self._mismatches = 0.0, 0

    def calibrate(self, compute: Recompute) -> None:
        """Measure how far two healthy results lie apart on this device."""
        began = time.monotonic()
        self._allow(self._outcome(compute()).distance_to(self._outcome(compute())))
        self.is_calibrated = True
        self._credit_seconds -= time.monotonic() - began

    def earn(self, seconds: float) -> None:
        """Set aside the audits' share of some seconds of training."""
        self._credit_seconds += seconds * self.settings.health.audit_share

    def spot_check(self, step: int, loss: Tensor, seconds: float, compute: Recompute) -> Mismatch | None:
        """Confirm a micro-batch that has just taken `seconds`, if that much time has been earned."""
        if injected := self.drills.fire("corrupt", step):
            self._spoil_a_gradient()
        elif self._credit_seconds <= seconds:
            return None
        began = time.monotonic()
        mismatch = self.confirm(float(loss), compute)
        self._credit_seconds -= time.monotonic() - began
        return mismatch and Mismatch(mismatch.distance, injected)

    def confirm(self, loss: float, compute: Recompute) -> Mismatch | None:
        """Compute `loss` and the current gradient again, and return the mismatch if they were wrong."""
        first, second = self._outcome(loss), self._outcome(compute())
        if (apart := first.distance_to(second)) <= self._tolerance:
            return None
        # Noise scatters all three results alike. A fault makes one of them stand out.
        third = self._outcome(compute())
        if apart > _STANDS_OUT * min(first.distance_to(third), second.distance_to(third)):
            return Mismatch(apart, injected=False)
        self._allow(apart / _TIMES_THE_NOISE * 2)
        return None

    def discard_attempt(self, step: int, mismatch: Mismatch, *, is_ours: bool = True) -> None:
        """Record a mismatch, so that the step can be retried. The second real one takes the device out."""
        amount = f"by {mismatch.distance:.2g} of its size" if math.isfinite(mismatch.distance) else "in being finite"
        message = f"A result differed from its recomputation {amount}"
        self.journal.emit(events.Corruption(step=step, message=message, injected=mismatch.injected))
        if not mismatch.injected:
            self._mismatches += 1
        if self._mismatches > 1 and not is_ours:
            raise GaveUp("The workers have computed a wrong result twice. Run `moro doctor` on each machine.")
        if self._mismatches > 1:
            raise self.health.condemn(f"{self.health.memory.name} has computed a wrong result twice.")
        self.journal.emit(events.Retry(step=step))

    def _allow(self, noise: float) -> None:
        if math.isfinite(noise):
            self._tolerance = max(self._tolerance, _TIMES_THE_NOISE * noise)

    def _outcome(self, loss: float) -> _Outcome:
        gradient = sketch(self.state.weights.values())
        overflowed = self.state.can_scale_down and not gradient.isfinite().all()
        return _Outcome(torch.tensor(loss, dtype=torch.float64), None if overflowed else gradient)

    def _spoil_a_gradient(self) -> None:
        """Change one value as a flipped bit of its exponent would, for the drill."""
        gradient = max(self.state.gradients(), key=lambda each: float(each.abs().max())).view(-1)
        gradient[gradient.abs().argmax()] *= 2**16
