"""The loss on the held-out rows."""

import math
from typing import Any

import msgspec

from moro_core.run import events
from moro_core.run.faults import DoesNotFit
from moro_core.training.trainee import Trainee

_FOLDS = 8


def validate(trainee: Trainee[Any], step: int) -> list[events.Event]:
    """Measure the held-out rows with the weights as they are, and return the events that put that on record."""
    rows, journal = trainee.validation, trainee.surroundings.journal
    try:
        evaluation = trainee.step.evaluate(step, rows)
    except DoesNotFit:
        journal.warn(f"Validation at step {step} does not fit in memory, and is left out")
        return []
    record: list[events.Event] = [
        msgspec.structs.replace(entry, reason=f"{entry.reason} (held out for validation)")
        for entry in evaluation.touched
        if step and not journal.state.data_loss.has_clamped(entry)  # in the ledger, step 0 means left out for good
    ]
    if (loss := evaluation.loss) is None:
        return record
    if not math.isfinite(loss):
        return [*record, events.Validation(step=step, loss=None, rows=len(rows))]
    folds = (evaluation.loss_of(rows[first::_FOLDS]) for first in range(_FOLDS))
    rounded = [round(fold, 5) for fold in folds if fold is not None]
    return [*record, events.Validation(step=step, loss=loss, rows=len(rows), folds=rounded)]
