"""The learning rate as a function of the step, and how often the run validates."""

import math

from moro_core.config.settings import Settings, TrainingSettings

_FEWEST_VALIDATIONS, _MOST_VALIDATIONS, _LONGEST_INTERVAL = 4, 10, 100


def learning_rate(settings: Settings, step: int, total_steps: int) -> float:
    """Never zero, so that the first and the last step train too."""
    warm_up = math.ceil(round(settings.training.warmup_ratio * total_steps, 6))
    if step <= warm_up:
        return settings.learning_rate * step / warm_up
    done = (step - warm_up - 1) / (total_steps - warm_up)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.learning_rate * share[settings.training.lr_scheduler]


def validation_interval(training: TrainingSettings, total_steps: int, held_out_rows: int) -> int:
    """Return the steps between two validations. A short run gets a curve, of fewer points where they are costly."""
    if training.eval_steps != "auto":
        return training.eval_steps
    affordable = total_steps * training.effective_batch // (2 * max(1, held_out_rows))
    validations = min(_MOST_VALIDATIONS, max(_FEWEST_VALIDATIONS, affordable))
    return min(_LONGEST_INTERVAL, math.ceil(total_steps / validations))
