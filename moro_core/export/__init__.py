"""A run's model, as a folder to hand on. Internal."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from moro_core.errors import BadInput
from moro_core.files import PARTIAL_SUFFIX
from moro_core.heap import here_to_stay
from moro_core.run.model_card import write_card
from moro_core.run.progress import Progress
from moro_core.run.verdict import final_verdict
from moro_core.text import first_line
from moro_core.trained.steps import ChosenStep, check_base, has_given_up


def export_run(
    chosen: ChosenStep, folder: Path, progress: Progress, *, merge: bool, has_new_base: bool
) -> Iterator[str]:
    """Write a step's model into a folder, and return lines that say so. `has_new_base` is set if the base has moved."""
    is_lora = chosen.settings.adapter.type == "lora"
    with _filling(folder) as draft:
        _write(chosen, draft, progress, merge=merge and is_lora, may_copy=not (is_lora and (merge or has_new_base)))
    return _what_was_written(chosen, folder, merged=merge and is_lora)


def export_to_ollama(
    chosen: ChosenStep, folder: Path, name: str, quantize: str | None, progress: Progress
) -> Iterator[str]:
    """Write a step's whole model with a Modelfile, have Ollama import it, and yield lines that say how that went."""
    is_lora, warnings = chosen.settings.adapter.type == "lora", list[str]()
    with _filling(folder) as draft:
        _write(chosen, draft, progress, merge=is_lora, may_copy=not is_lora)
        with here_to_stay():
            from moro_core.export import ollama
            from moro_core.trained.loading import prompter_of, source_of

        source = source_of(chosen)
        prompter = prompter_of(chosen, source, warnings.append)
        prepared = ollama.prepare(draft, chosen.settings.model, source.vocabulary, prompter, chosen.state.clamp_length)
    yield from _what_was_written(chosen, folder, merged=is_lora)
    yield from (f"[WARN] {warning}." for warning in warnings + prepared.warnings)
    yield from ollama.hand_over(folder, prepared, name, quantize, progress)


def _write(chosen: ChosenStep, folder: Path, progress: Progress, *, merge: bool, may_copy: bool) -> None:
    state, step = chosen.state, chosen.step
    if isinstance(chosen.weights, Path) and may_copy:
        shutil.copytree(chosen.weights, folder, dirs_exist_ok=True)
    else:
        check_base(chosen)
        with here_to_stay():
            from moro_core.export.weights import rebuild

        rebuild(chosen, folder, progress, merge=merge)
    write_card(folder, chosen.run, state, step, is_over=state.completed or has_given_up(state), merged=merge)


def _what_was_written(chosen: ChosenStep, folder: Path, *, merged: bool) -> Iterator[str]:
    what = "merged model" if merged else "adapter" if chosen.settings.adapter.type == "lora" else "model"
    is_final = chosen.weights == chosen.run.final
    when = "" if is_final else f" of step {chosen.step:,} of {chosen.state.total_steps:,}"
    if chosen.step == 0:
        when += ", which is untrained,"
    yield f"The {what}{when} is in {folder}, with its tokenizer and a model card."
    if is_final and (verdict := final_verdict(chosen.state)) and verdict.name in {"worse", "overfit"}:
        other = "`--step best` writes the better one." if verdict.name == "overfit" else verdict.advice
        yield f"[WARN] This is the last step of a run whose verdict is {verdict.name}. {other}"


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
    _refuse_if_used(folder)
    is_new, draft = not folder.exists(), folder / f".export{PARTIAL_SUFFIX}"
    try:
        draft.mkdir(parents=True)
        yield draft
        files = list(draft.iterdir())
        if taken := next((path.name for path in files if (folder / path.name).exists()), None):
            raise BadInput(f"Nothing was exported: {folder / taken} has appeared meanwhile, and moro replaces nothing.")
        for path in files:
            path.rename(folder / path.name)
    except OSError as error:
        problem = f"{error.filename or folder}: {error.strerror}" if error.strerror else first_line(error)
        raise BadInput(f"Nothing was exported. {problem}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
