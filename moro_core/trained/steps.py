"""Which of a run's weights `--step` names, and where they are."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from moro_core.checkpoints.folder import Checkpoint, Damaged, Saved
from moro_core.checkpoints.identity import Identity
from moro_core.config.resolve import resolve
from moro_core.config.settings import Settings
from moro_core.config.sources import Given, from_file
from moro_core.errors import BadInput
from moro_core.launch.resume import newest_trusted
from moro_core.model.folder import check_model
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.verdict import best_step
from moro_core.text import listed


@dataclass(frozen=True)
class ChosenStep:
    """The trained weights of one step, with the run that they belong to."""

    run: RunDirectory
    state: RunState
    settings: Settings
    step: int
    weights: Checkpoint | Path  # the folder is final/ or best/

    @cached_property
    def identity(self) -> Identity | None:
        """What the run began with. It is unknown if no checkpoint is left."""
        own = [self.weights] if isinstance(self.weights, Checkpoint) else _checkpoints(self.run, self.settings)
        return next(filter(None, map(Checkpoint.identity, reversed(own))), None)

    @property
    def precision(self) -> str:
        assert self.state.ready
        return self.state.ready.precision


def choose_step(run: RunDirectory, wanted: str | None, overrides: list[Given]) -> ChosenStep:
    """Find the weights of `best`, `last` or a step's number. None is the best if that is trained, and else the last."""
    if (state := recorded_state(run)).script:
        problem = f"{state.script} trains {run.path}, and saves its model itself."
        raise BadInput(f"{problem} There is nothing to export, evaluate or talk to.")
    settings = resolve([*from_file(run.config), *overrides])
    step = _step_of(wanted or _best_or_last(state), state)
    if step is not None and (written := _written_models(run, state).get(step)):
        return ChosenStep(run, state, settings, step, written)
    saved = _checkpoint_of(step, _checkpoints(run, settings), state)
    if not state.ready or not (saved and (saved.step or step == 0 or has_given_up(state))):
        raise BadInput(f"{run.path} has no trained checkpoint yet. `moro ctl {run.path} checkpoint` asks for one.")
    return ChosenStep(run, state, settings, saved.step, saved.checkpoint)


def check_base(chosen: ChosenStep) -> None:
    try:
        check_model(chosen.settings)
    except BadInput as problem:
        raise BadInput(f"{problem} If the base model has moved, name it with --model.") from None


def has_given_up(state: RunState) -> bool:
    """Return whether a run has ended over damaged weights."""
    return bool(state.finished and state.finished.status == "gave_up" and state.finished.verdict)


def _best_or_last(state: RunState) -> str:
    best = best_step(state)
    return "best" if best and (best in state.checkpoints or state.completed) else "last"


def _checkpoints(run: RunDirectory, settings: Settings) -> list[Checkpoint]:
    return Checkpoint.all_in(Path(settings.training.checkpoint_dir or run.checkpoints))


def _step_of(wanted: str, state: RunState) -> int | None:
    """Return the step that `--step` names, or None for the newest intact checkpoint."""
    if wanted.lower() == "last":
        return state.step if state.completed else None
    if wanted.lower() == "best":
        if (best := best_step(state)) is None:
            raise BadInput("--step best: this run has no validation to choose by. Give last, or a step's number.")
        return best
    if not re.fullmatch("[0-9]{1,12}", wanted):
        raise BadInput(f"--step {wanted}: give best, last, or a step's number.")
    return int(wanted)


def _written_models(run: RunDirectory, state: RunState) -> dict[int, Path]:
    folders = {best_step(state): run.best, state.step: run.final} if state.completed else {}
    return {step: folder for step, folder in folders.items() if step is not None and folder.is_dir()}


def _checkpoint_of(step: int | None, checkpoints: list[Checkpoint], state: RunState) -> Saved | None:
    if step is None:
        return newest_trusted(checkpoints, state).saved
    if not (checkpoint := next((each for each in checkpoints if each.step == step), None)):
        kept = listed([str(each.step) for each in checkpoints], at_most=20) or "none"
        raise BadInput(f"--step {step}: the run has no checkpoint of that step. It has: {kept}.")
    try:
        return Saved(checkpoint, checkpoint.verified())
    except Damaged as damage:
        raise BadInput(f"{checkpoint.path} is damaged: {damage}. Choose another --step.") from None
