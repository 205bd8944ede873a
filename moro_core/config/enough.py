"""Whether a run is long enough to learn anything, and settings under which a small data file is."""

import math
from typing import Any

from moro_core.config.settings import Settings
from moro_core.text import counted

_FEWEST_STEPS, _ENOUGH_STEPS = 20, 80  # at the automatic learning rate
_MOST_EPOCHS = 10
_ROWS_HELD_OUT, _LARGEST_SHARE_HELD_OUT = 30, 0.1


def too_little_training(settings: Settings, total_steps: int) -> str:
    """Return a warning if the steps, at their learning rate, can barely move the weights, and otherwise nothing."""
    usual_rate = settings.automatic_learning_rate
    if total_steps * settings.learning_rate >= _FEWEST_STEPS * usual_rate:
        return ""
    if total_steps >= _FEWEST_STEPS or settings.learning_rate < usual_rate / 2:
        fix = f"Raise training.learning_rate: {usual_rate:g} is usual"
    elif settings.training.max_steps:
        fix = "Raise training.max_steps"
    else:
        fix = "Raise training.epochs, or lower training.gradient_accumulation_steps"
    length = f"{counted(total_steps, 'step')} at a learning rate of {settings.learning_rate:g}"
    return f"With only {length}, the model will learn next to nothing. {fix}"


def settings_for(rows: int, settings: Settings, given: set[str]) -> dict[str, tuple[Any, str]]:
    """Return the changes that give `rows` rows a verdict and enough steps, each with its reason.

    The keys in `given` are the user's, and stay as they are.
    """
    dataset, training, changes = settings.dataset, settings.training, dict[str, tuple[Any, str]]()
    held_out = 0 if dataset.validation_source else math.floor(dataset.validation_ratio * rows)
    wanted = min(_ROWS_HELD_OUT, math.floor(_LARGEST_SHARE_HELD_OUT * rows))
    if held_out < wanted and not dataset.validation_source and "dataset.validation_ratio" not in given:
        ratio = min(_LARGEST_SHARE_HELD_OUT, math.ceil(1000 * (wanted + 0.01) / rows) / 1000)
        held_out = math.floor(ratio * rows)
        changes["dataset.validation_ratio"] = ratio, f"holds out {counted(held_out, 'row')}, to judge the model by"
    if training.max_steps:
        return changes

    def steps_per_epoch(accumulation: int) -> int:
        return math.ceil((rows - held_out) / (training.counted_batch_size * accumulation))

    accumulation = training.gradient_accumulation_steps
    if "training.gradient_accumulation_steps" not in given:
        fewest = 2 if training.objective == "kto" and training.counted_batch_size == 1 else 1
        while accumulation // 2 >= fewest and training.epochs * steps_per_epoch(accumulation) < _ENOUGH_STEPS:
            accumulation //= 2
            changes["training.gradient_accumulation_steps"] = (
                accumulation,
                "few rows need small steps, and more of them",
            )
    epochs = min(_MOST_EPOCHS, math.ceil(_ENOUGH_STEPS / steps_per_epoch(accumulation)))
    if epochs > training.epochs and "training.epochs" not in given:
        changes["training.epochs"] = float(epochs), f"{counted(epochs * steps_per_epoch(accumulation), 'step')} in all"
    return changes
