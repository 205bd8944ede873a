"""Which checkpoints a run can be rolled back to, and what that costs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from moro_core.errors import BadInput
from moro_core.run.directory import START, RunDirectory
from moro_core.run.state import RunState
from moro_core.text import counted, duration

if TYPE_CHECKING:
    from moro_core.run.sample_losses import Records


def cost_of_going_back(state: RunState, step: int) -> str:
    return f"{counted(max(0, state.step - step), 'step')}, about {duration(state.curve.seconds_after(step))}"


def price_of_a_rollback(state: RunState, step: int) -> str:
    """Say in sentences what a rollback on request undoes."""
    price = f"Back to step {step}: {cost_of_going_back(state, step)}. The learning rate stays."
    later = sum(saved > step for saved in state.checkpoints)
    return f"{price} This removes {counted(later, 'later checkpoint')}." if later else price


def before_they_were_trained(
    run: RunDirectory, state: RunState, records: "Records", samples: Sequence[int]
) -> int | None:
    """Return the last certified checkpoint that has learned nothing from some samples, or None if none has yet.

    `records` are all of the run's. It raises `BadInput` if no such checkpoint is left.
    """
    import numpy as np  # which `moro ctl` seldom needs

    with_a_loss = np.array(state.curve.steps)[np.isfinite(state.curve.losses)]
    unknown = with_a_loss[~np.isin(with_a_loss, records["step"])]  # these may have trained any
    suspects = np.concatenate([records["step"][np.isin(records["sample"], samples)], unknown])
    if not len(suspects):
        return None
    first = int(suspects.min())
    has_its_start = (Path(state.settings.get("training.checkpoint_dir") or run.checkpoints) / START).is_dir()
    if not (earlier := [each for each in state.certified if each < first]) and not has_its_start:
        trained = "may have trained" if first in unknown else "first trained"
        problem = f"Step {first:,} {trained} it, and no checkpoint is left from before that."
        raise BadInput(f"{problem} Exclude it from here on, or start a new run with dataset.exclude.")
    return max(earlier, default=0)
