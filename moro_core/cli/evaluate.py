"""`moro eval`"""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from moro_core.cli.evaluation_report import print_report
from moro_core.cli.model_options import (
    BaseModel,
    Device,
    NewTokens,
    Overrides,
    Step,
    chosen_step,
    reporting_to,
    starting_pytorch,
)
from moro_core.cli.printer import Printer
from moro_core.cli.shell import AsJson, Run, print_json
from moro_core.config.resolve import UNNAMED_MODEL, resolve
from moro_core.config.settings import DatasetSettings
from moro_core.config.sources import from_assignment, from_mapping
from moro_core.data.survey import Survey
from moro_core.errors import BadInput, ExitCode
from moro_core.evaluation.cases import GENERAL_ROWS, Cases, in_files, training_data
from moro_core.run.evaluations import Evaluation, evaluations_of, save_evaluation
from moro_core.run.journal import Journal
from moro_core.run.model_card import add_to_the_card
from moro_core.run.progress import Progress
from moro_core.trained.steps import ChosenStep

_INHERITED = {"columns", "ignore_columns", "system_prompt", "max_broken_ratio"}
_HOW_TO_READ = tuple(f"dataset.{name}" for name in (*_INHERITED, "format", "encoding", "split", "subset"))


def evaluate(
    run: Run,
    files: Annotated[
        list[str] | None, typer.Option("--data", metavar="FILE", help="Rows to use in place of the held-out ones.")
    ] = None,
    step: Step = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Use only the first N rows.")] = None,
    general: Annotated[
        str | None, typer.Option(metavar="FILE", help="Text or instructions to measure forgetting on.")
    ] = None,
    max_new_tokens: NewTokens = None,
    device: Device = None,
    model: BaseModel = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Compare the tuned model with its base. Both answer the same rows, and are measured on them."""
    data, *others = files or [""]
    if others:
        raise BadInput("--data is given more than once. Evaluate on one file at a time, or name a folder or a glob.")
    of_the_file = [text for text in overrides or () if text.strip().startswith(_HOW_TO_READ) and data]
    chosen = chosen_step(run, step, model, device, [text for text in overrides or () if text not in of_the_file])
    if not data and not (chosen.state.ready and chosen.state.ready.validation_samples):
        raise BadInput(f"{chosen.run.path} has no held-out rows. Name some that it was not trained on: --data FILE.")
    dataset = _settings_for("--data", data, chosen.settings.dataset, of_the_file) if data else None
    cases = in_files(dataset, limit, chosen.settings.training.objective) if dataset else None
    general_settings = _settings_for("--general", general or str(GENERAL_ROWS))
    general_cases = in_files(general_settings, limit if general else None)
    with closing(Printer(sys.stderr)) as printer:
        journal, progress = reporting_to(printer, chosen)
        survey = _training_data_if_any(chosen, cases, progress)
        with starting_pytorch(progress):
            from moro_core.evaluation import comparison

        request = comparison.Request(
            training_data=survey,
            data=dataset.source[0] if dataset else None,
            cases=cases,
            general=general and general_settings.source[0],
            general_cases=general_cases,
            limit=limit,
            max_new_tokens=max_new_tokens,
            device=device,
        )
        result = comparison.evaluate(chosen, request, journal, progress)
        if result.rows:
            _keep(result, chosen, journal)
    if as_json:
        print_json(result)
    else:
        print_report(result, chosen)
    if result.interrupted:
        raise typer.Exit(ExitCode.STOPPED)


def _settings_for(
    flag: str, source: str, like: DatasetSettings | None = None, assignments: Sequence[str] = ()
) -> DatasetSettings:
    """Return how to read a file: with the columns and the system prompt of `like`, unless `--set` says otherwise."""
    own = [item for text in assignments for item in from_assignment(text)]
    inherited = like.model_dump(include=_INHERITED, exclude_none=True) if like else {}
    if any(item.key.startswith("dataset.columns") for item in own):
        del inherited["columns"]
    return resolve([UNNAMED_MODEL, *from_mapping({"dataset": inherited | {"source": source}}, flag), *own]).dataset


def _training_data_if_any(chosen: ChosenStep, cases: Cases | None, progress: Progress) -> Survey | None:
    """Return the run's data. With rows of the user's own, it is needed only to tell which were trained on."""
    try:
        return training_data(chosen, progress)
    except BadInput as problem:
        if not cases:
            fix = "The held-out rows are in that data. Name a copy with --set dataset.source=FILE, or pass --data."
            raise BadInput(f"{problem}\n{fix}") from None
        cases.notes.append(f"It is unknown whether any of these rows were trained on. {problem}")
        return None


def _keep(result: Evaluation, chosen: ChosenStep, journal: Journal) -> None:
    """Write the result into the run, and its figures into the card of final/ or best/."""
    try:
        journal.inform(f"The result, with every answer, is in {save_evaluation(chosen.run, result)}")
        if isinstance(chosen.weights, Path):
            add_to_the_card(chosen.weights, evaluations_of(chosen.run, chosen.state, chosen.step))
    except OSError as error:
        journal.warn(f"Cannot write {error.filename or chosen.run.path}: {error.strerror}")
