"""Whether a step's loss and gradient may be applied."""

import math

import msgspec

from moro_core.config.settings import HealingSettings
from moro_core.healing.damage import Reference
from moro_core.run.faults import Diverged

_DECAY = 0.9
_WARM_UP_STEPS = 5
_STEEP = 3.0  # times the usual gradient norm


class LossHistory(msgspec.Struct, frozen=True):
    """Of the steps that were applied. Saved in checkpoints."""

    average: float = 0.0  # biased towards zero
    count: int = 0
    grad_norm: float = 0.0  # a geometric moving average, which one hard row does not carry away
    reference: Reference | None = None

    @property
    def ema(self) -> float | None:
        return self.average / (1 - _DECAY**self.count) if self.count else None

    def after(self, loss: float, grad_norm: float = 0.0) -> "LossHistory":
        average = _DECAY * self.average + (1 - _DECAY) * loss
        usual_norm = self.grad_norm or grad_norm
        if grad_norm:
            usual_norm = usual_norm**_DECAY * grad_norm ** (1 - _DECAY)
        return LossHistory(average, self.count + 1, usual_norm, self.reference)


def spike_threshold(ema: float, steps: float, factor: float, floor: float) -> float:
    """A loss above this is a spike. While the average rests on few steps, only a gross one counts."""
    rise = max(abs(ema) * (factor - 1), floor)  # a script's loss may be negative
    return ema + (abs(ema) + 2 * rise if steps < _WARM_UP_STEPS else rise)


class Detector:
    def __init__(self, settings: HealingSettings) -> None:
        self._settings = settings
        self.history = LossHistory()

    @property
    def threshold(self) -> float:
        if (ema := self.history.ema) is None:
            return math.inf
        return spike_threshold(ema, self.history.count, self._settings.spike_factor, self._settings.spike_floor)

    def judge(self, loss: float, grad_norm: float) -> Diverged | None:
        if not math.isfinite(loss):
            return Diverged("nan", f"the loss is {loss}")
        if not math.isfinite(grad_norm):
            return Diverged("nan", f"the gradient norm is {grad_norm}")
        if loss > self.threshold:
            return Diverged(
                "spike", f"the loss spiked to {loss:.2f} from an average of {self.history.ema:.2f}", loss=loss
            )
        return None

    def is_steep(self, grad_norm: float) -> bool:
        """Return whether a gradient is far larger than usual, which often comes before the loss rises."""
        return grad_norm > _STEEP * self.history.grad_norm > 0

    def accept(self, loss: float, grad_norm: float) -> None:
        self.history = self.history.after(loss, grad_norm)
