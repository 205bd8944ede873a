"""Which checkpoints a run can be rolled back to, and what that costs."""

from collections.abc import Sequence
from pathlib import Path

from moro_core.errors import BadInput
from moro_core.run.directory import START, RunDirectory
from moro_core.run.state import RunState
from moro_core.text import counted, duration


def cost_of_going_back(state: RunState, step: int) -> str:
    return f"{counted(max(0, state.step - step), 'step')}, about {duration(state.curve.seconds_after(step))}"


def price_of_a_rollback(state: RunState, step: int) -> str:
    """Say in sentences what a rollback on request undoes."""
    price = f"Back to step {step}: {cost_of_going_back(state, step)}. The learning rate stays."
    later = sum(saved > step for saved in state.checkpoints)
    return f"{price} This removes {counted(later, 'later checkpoint')}." if later else price


def before_they_were_trained(run: RunDirectory, state: RunState, samples: Sequence[int]) -> int | None:
    """Return the last certified checkpoint that has learned nothing from some samples, or None if none has yet.

    It raises `BadInput` if no such checkpoint is left.
    """
    from moro_core.run.sample_losses import first_step_on_record, steps_that_trained

    steps = steps_that_trained(run, state.step, samples)
    if state.step and first_step_on_record(run) != 1:
        raise BadInput("The samples of the run's first steps were not kept, so there is no telling how far back to go.")
    if not steps:
        return None
    has_its_start = (Path(state.settings.get("training.checkpoint_dir") or run.checkpoints) / START).is_dir()
    if not (earlier := [each for each in state.certified if each < steps[0]]) and not has_its_start:
        problem = f"Step {steps[0]:,} trained it first, and no checkpoint is left from before that."
        raise BadInput(f"{problem} Exclude it from here on, or start a new run with dataset.exclude.")
    return max(earlier, default=0)
