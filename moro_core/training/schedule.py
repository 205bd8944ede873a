"""The learning rate as a function of the step."""

import math

from moro_core.config.settings import Settings


def learning_rate(settings: Settings, step: int, total_steps: int) -> float:
    """Never zero, so that the first and the last step train too."""
    warm_up = math.ceil(round(settings.training.warmup_ratio * total_steps, 6))
    if step <= warm_up:
        return settings.learning_rate * step / warm_up
    done = (step - warm_up - 1) / (total_steps - warm_up)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.learning_rate * share[settings.training.lr_scheduler]
