"""A run's model, as a folder to hand on. Internal."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moro_core.checkpoints.folder import Checkpoint, Damaged, Saved
from moro_core.config.resolve import resolve
from moro_core.config.sources import Given, from_file
from moro_core.errors import BadInput
from moro_core.files import PARTIAL_SUFFIX
from moro_core.heap import here_to_stay
from moro_core.launch.resume import newest_trusted
from moro_core.model.folder import check_model
from moro_core.run.directory import RunDirectory
from moro_core.run.model_card import write_card
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.verdict import best_step, final_verdict
from moro_core.text import first_line, listed


def export_run(
    run: RunDirectory, folder: Path, wanted: str, merge: bool, overrides: list[Given], progress: Progress
) -> str:
    """Write the model of the `wanted` step, which is `best`, `last` or a number, and return what was written."""
    _refuse_if_used(folder)
    if (state := recorded_state(run)).script:
        raise BadInput(f"{state.script} trains {run.path}, and saves its model itself. There is nothing to export.")
    settings = resolve([*from_file(run.config), *overrides])
    merge &= settings.adapter.type == "lora"
    step = _step_of(wanted, state)
    written = _written_models(run, state).get(step)
    is_a_copy = written and not merge and not (overrides and settings.adapter.type == "lora")
    checkpoints = Checkpoint.all_in(Path(settings.training.checkpoint_dir or run.checkpoints))
    if written:
        saved = None if is_a_copy else newest_trusted(checkpoints, state).saved
    else:
        saved = _checkpoint_of(step, checkpoints, state)
    has_given_up = bool(state.finished and state.finished.status == "gave_up" and state.finished.verdict)
    if not state.ready or not (written or (saved and (saved.step or step == 0 or has_given_up))):
        raise BadInput(f"{run.path} has no trained checkpoint yet. `moro ctl {run.path} checkpoint` asks for one.")
    weights, step = (saved.checkpoint, saved.step) if saved and not written else (written or run.final, step or 0)
    try:
        with _filling(folder) as draft:
            if written and is_a_copy:
                shutil.copytree(written, draft, dirs_exist_ok=True)
            else:
                check_model(settings)
                with here_to_stay():
                    from moro_core.export.weights import rebuild

                identity = saved.state.identity if saved else None
                rebuild(settings, state.ready.precision, weights, identity, draft, progress, merge=merge)
            write_card(draft, state, step, is_over=state.completed or has_given_up, merged=merge)
    except OSError as error:
        problem = f"{error.filename or folder}: {error.strerror}" if error.strerror else first_line(error)
        raise BadInput(f"Nothing was exported. {problem}.") from None
    what = "merged model" if merge else "adapter" if settings.adapter.type == "lora" else "model"
    when = "" if written == run.final else f" of step {step:,} of {state.total_steps:,}"
    if step == 0:
        when += ", which is untrained,"
    said = f"The {what}{when} is in {folder}, with its tokenizer and a model card."
    if written == run.final and (verdict := final_verdict(state)) and verdict.name in {"worse", "overfit"}:
        other = "`--step best` writes the better one." if verdict.name == "overfit" else verdict.advice
        said += f"\n[WARN] This is the last step of a run whose verdict is {verdict.name}. {other}"
    return said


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


def _written_models(run: RunDirectory, state: RunState) -> dict[int | None, Path]:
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


def _refuse_if_used(folder: Path) -> None:
    try:
        is_used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}.") from None
    if is_used:
        raise BadInput(f"{folder} exists, and is not an empty folder. Name a new folder; moro replaces nothing.")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Yield a draft for a folder's content.

    It is inside the folder, which may be a mount point, and so marks it as in use.
    """
    is_new, draft = not folder.exists(), folder / f".export{PARTIAL_SUFFIX}"
    draft.mkdir(parents=True)
    try:
        yield draft
        files = list(draft.iterdir())
        if taken := next((path.name for path in files if (folder / path.name).exists()), None):
            raise BadInput(f"Nothing was exported: {folder / taken} has appeared meanwhile, and moro replaces nothing.")
        for path in files:
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()
