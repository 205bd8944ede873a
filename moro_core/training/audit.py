"""Catching silent corruption: the same computation, with the same random state, must give the same result."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moro_core import gradients
from moro_core.training.learner import Learner
from moro_core.training.surroundings import Surroundings

_EXACT = 1e-5
# Attention's backward pass adds in no fixed order on a GPU, and a small probe may not show how far that can go.
_LEAST_ON_A_GPU = {"fp32": 1e-3, "bf16": 5e-2, "fp16": 5e-2}
_TIMES_THE_NOISE = 20
_STANDS_OUT = 10


class Mismatch(Exception):
    """Two computations agreed, and a third did not."""

    def __init__(self, distance: float, injected: bool) -> None:
        amount = f"by {distance:.2g} of its size" if math.isfinite(distance) else "in being finite"
        super().__init__(f"A result differed from its recomputation {amount}")
        self.injected = injected


@dataclass(frozen=True)
class _Result:
    loss: float
    gradient: Tensor | None  # its sketch; None after an ordinary fp16 overflow

    def distance(self, other: "_Result") -> float:
        distances = [gradients.distance(torch.tensor(self.loss), torch.tensor(other.loss), least_size=1.0)]
        if self.gradient is not None and other.gradient is not None:
            distances.append(gradients.distance(self.gradient, other.gradient, least_size=1e-12))
        return max((each for each in distances if not math.isnan(each)), default=0.0)


class Auditor:
    """A `compute` starts from no gradient and the step's random state, leaves its gradient, and returns its loss."""

    def __init__(self, learner: Learner, surroundings: Surroundings) -> None:
        self._learner, self._around = learner, surroundings
        self._settings = surroundings.settings.health
        is_exact = surroundings.budget.memory.device.type == "cpu" or surroundings.settings.training.deterministic
        self.tolerance = _EXACT if is_exact else _LEAST_ON_A_GPU[surroundings.precision]
        self.calibrated = not self._settings.audit_share
        self._credit_seconds = 0.0

    def calibrate(self, compute: Callable[[], float]) -> None:
        began = time.monotonic()
        noise = self._result(compute()).distance(self._result(compute()))
        self._allow(noise)
        self.calibrated = True
        self._credit_seconds -= time.monotonic() - began

    def earn(self, seconds: float) -> None:
        self._credit_seconds += seconds * self._settings.audit_share

    def spot_check(self, step: int, loss: Tensor, seconds: float, compute: Callable[[], float]) -> None:
        """Of a piece that has just taken `seconds`, if the audits' share of the time allows it."""
        injected = self._around.drills.fire("corrupt", step)
        if injected:
            self._spoil_a_gradient()
        if injected or self._credit_seconds > seconds:
            began = time.monotonic()
            self.confirm(float(loss), compute, injected=injected)
            self._credit_seconds -= time.monotonic() - began

    def confirm(self, loss: float, compute: Callable[[], float], *, injected: bool = False) -> None:
        first, second = self._result(loss), self._result(compute())
        if (distance := first.distance(second)) <= self.tolerance:
            return
        # Noise scatters all three results alike. A fault makes one of them stand out.
        third = self._result(compute())
        if distance > _STANDS_OUT * min(first.distance(third), second.distance(third)):
            raise Mismatch(distance, injected)
        self._allow(distance / _TIMES_THE_NOISE * 2)

    def _allow(self, noise: float) -> None:
        if math.isfinite(noise):
            self.tolerance = max(self.tolerance, _TIMES_THE_NOISE * noise)

    def _result(self, loss: float) -> _Result:
        summary = gradients.sketch(self._learner.weights.values())
        overflowed = self._learner.can_scale_down and not summary.isfinite().all()
        return _Result(loss, None if overflowed else summary)

    def _spoil_a_gradient(self) -> None:
        """The drill: one value, changed as a flipped bit of its exponent would change it."""
        gradient = max(self._learner.gradients(), key=lambda each: float(each.abs().max())).view(-1)
        gradient[gradient.abs().argmax()] *= 2**16
