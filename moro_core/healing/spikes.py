"""Whether a step's loss and gradient may be applied, judged by the steps before it."""

import math

import msgspec

from moro_core.config.settings import HealingSettings
from moro_core.healing.damage import Reference
from moro_core.run.faults import Diverged

_DECAY = 0.9
_WARM_UP_STEPS = 5
_STEEP = 3.0  # times the usual gradient norm


class LossHistory(msgspec.Struct, frozen=True):
    """Moving averages over the steps that were applied. Checkpoints hold them."""

    average: float = 0.0  # biased towards zero
    count: int = 0
    grad_norm: float = 0.0  # a geometric moving average, which one hard row does not carry away
    reference: Reference | None = None

    @property
    def ema(self) -> float | None:
        return self.average / (1 - _DECAY**self.count) if self.count else None

    def after(self, loss: float, grad_norm: float = 0.0) -> "LossHistory":
        """Return the history with one more step in it."""
        average = _DECAY * self.average + (1 - _DECAY) * loss
        usual_norm = self.grad_norm or grad_norm
        if grad_norm:
            usual_norm = usual_norm**_DECAY * grad_norm ** (1 - _DECAY)
        return LossHistory(average, self.count + 1, usual_norm, self.reference)

    def spike_limit(self, settings: HealingSettings) -> float:
        """Return the loss above which the next step is a spike."""
        if self.ema is None:
            return math.inf
        return spike_threshold(self.ema, self.count, settings.spike_factor, settings.spike_floor)

    def judge(self, loss: float, grad_norm: float, settings: HealingSettings) -> Diverged | None:
        """Return what is wrong with the next step, if anything is."""
        if not math.isfinite(loss):
            return Diverged("nan", f"the loss is {loss}")
        if not math.isfinite(grad_norm):
            return Diverged("nan", f"the gradient norm is {grad_norm}")
        if loss > self.spike_limit(settings):
            return Diverged("spike", f"the loss spiked to {loss:.2f} from an average of {self.ema:.2f}", loss=loss)
        return None

    def is_steep(self, grad_norm: float) -> bool:
        """Return whether a gradient is far larger than usual, which often comes before the loss rises."""
        return grad_norm > _STEEP * self.grad_norm > 0


def spike_threshold(ema: float, steps: float, factor: float, floor: float) -> float:
    """Return the loss above which a step is a spike. While the average rests on few steps, only a gross one counts."""
    rise = max(abs(ema) * (factor - 1), floor)  # a script's loss may be negative
    return ema + (abs(ema) + 2 * rise if steps < _WARM_UP_STEPS else rise)
