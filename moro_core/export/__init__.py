"""A run's model, as a folder to hand on. Internal."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moro_core.checkpoints.folder import Checkpoint
from moro_core.config.resolve import resolve
from moro_core.config.sources import Given, from_file
from moro_core.errors import BadInput
from moro_core.files import PARTIAL_SUFFIX
from moro_core.heap import here_to_stay
from moro_core.model.folder import check_model
from moro_core.run.directory import RunDirectory
from moro_core.run.model_card import write_card
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.text import first_line
from moro_core.training.resume import newest_trusted


def export_run(run: RunDirectory, folder: Path, merge: bool, overrides: list[Given], progress: Progress) -> str:
    """Of a finished run its final model, and of any other its newest intact checkpoint. Returns what was written."""
    _refuse_if_used(folder)
    if (state := recorded_state(run)).script:
        raise BadInput(f"{state.script} trains {run.path}, and saves its model itself. There is nothing to export.")
    settings = resolve([*from_file(run.config), *overrides])
    merge &= settings.adapter.type == "lora"
    is_final = state.completed and run.final.is_dir()
    is_a_copy = is_final and not merge and not (overrides and settings.adapter.type == "lora")
    checkpoints = Checkpoint.all_in(Path(settings.training.checkpoint_dir or run.checkpoints))
    saved = None if is_a_copy else newest_trusted(checkpoints, state).saved
    if not state.ready or not (is_final or (saved and saved[1].step)):
        raise BadInput(f"{run.path} has no trained checkpoint yet. `moro ctl {run.path} checkpoint` asks for one.")
    weights, step = (saved[0], saved[1].step) if saved and not is_final else (run.final, state.step)
    try:
        with _filling(folder) as draft:
            if is_a_copy:
                shutil.copytree(run.final, draft, dirs_exist_ok=True)
            else:
                check_model(settings)
                with here_to_stay():
                    from moro_core.export.weights import rebuild

                fingerprint = saved[1].identity.model if saved else None
                rebuild(settings, state.ready.precision, weights, fingerprint, draft, progress, merge=merge)
            write_card(draft, state, step, merged=merge)
    except OSError as error:
        problem = f"{error.filename or folder}: {error.strerror}" if error.strerror else first_line(error)
        raise BadInput(f"Nothing was exported. {problem}.") from None
    what = "merged model" if merge else "adapter" if settings.adapter.type == "lora" else "model"
    when = "" if is_final else f" of step {step:,} of {state.total_steps:,}"
    return f"The {what}{when} is in {folder}, with its tokenizer and a model card."


def _refuse_if_used(folder: Path) -> None:
    try:
        is_used = folder.exists() and (not folder.is_dir() or any(folder.iterdir()))
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}.") from None
    if is_used:
        raise BadInput(f"{folder} exists, and is not an empty folder. Name a new folder; moro replaces nothing.")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """The draft is inside the folder, which may be a mount point, and which a second export then finds in use."""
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
