"""`moro init`"""

import os
from contextlib import closing, suppress
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from moro_core.cli.plan_report import advice_lines, verdict
from moro_core.cli.printer import Printer
from moro_core.cli.train_options import MODELS, DataPaths, ModelSize, TrainOptions, with_train_options
from moro_core.config.changes import apply_changes
from moro_core.config.enough import settings_for
from moro_core.config.settings import Columns, Settings
from moro_core.config.sources import from_mapping
from moro_core.config.template import comment, config_text
from moro_core.data.examples import UnknownColumns
from moro_core.data.sources import in_folder
from moro_core.data.survey import Survey, checked_survey
from moro_core.errors import BadInput
from moro_core.heap import here_to_stay
from moro_core.model.folder import check_model
from moro_core.planning.memory_plan import NEED_BITSANDBYTES
from moro_core.run.progress import Progress
from moro_core.text import counted, listed, printable, size

_PLACEHOLDER = "data.jsonl"


@with_train_options
def init(
    options: TrainOptions,
    paths: DataPaths = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("moro.yaml"),
) -> None:
    """Write a short moro.yaml, fitted to the data and the card."""
    output = output.expanduser().absolute()
    if os.path.lexists(output):
        raise BadInput(f"{output} exists, and moro replaces nothing. Remove it, or name another file with --output.")
    if output.suffix.lower() == ".toml":
        raise BadInput(f"--output {output.name}: moro init writes YAML. End the name with .yaml.")
    options = options.with_data(paths)
    if not options.gives("dataset.source"):
        options = replace(options, data=_data_here())
    fallbacks = {"model.name": MODELS[ModelSize.small], "dataset.source": _PLACEHOLDER}
    settings, notes = options.settings(*from_mapping(fallbacks, "moro init"))
    check_model(settings)

    draft = _Draft(settings, [*notes])
    if options.gives("dataset.source"):
        with closing(Printer()) as printer:
            draft.fit(draft.read(printer.progress()), printer.progress(), options.given_keys())
    else:
        draft.comments["dataset.source"] = "name your data here: a file, a folder, a glob or a list"
        draft.summary.append("Not fitted, since no data is named. `moro plan` shows what fits once it is.")
    heading = "".join(f"{comment(line)}\n" for line in draft.summary)
    text = heading + config_text(settings, options.given_keys(), draft.comments, output.parent)
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from None
    flag = "" if output == Path("moro.yaml").absolute() else f" --config {output}"
    first = "Check" if options.gives("dataset.source") else "Name your data in its dataset.source, check"
    print(printable(f"{text}\nWrote {output}. {first} the rows with `moro data{flag}`, then run `moro train{flag}`."))


def _data_here() -> list[str] | None:
    """Return the data file in the working directory, if there is no doubt which it is."""
    for folder in (Path("data"), Path()):
        with suppress(BadInput, OSError):
            found = [path for path in in_folder(folder) if path.parent == folder]
            if len(found) == 1 and found[0].suffix.lower() not in {".md", ".txt"}:
                return [str(found[0])]
    return None


class _Draft:
    def __init__(self, settings: Settings, summary: list[str]) -> None:
        self.settings, self.summary, self.comments = settings, summary, dict[str, str]()

    def read(self, progress: Progress) -> Survey:
        dataset = self.settings.dataset
        try:
            data = checked_survey(dataset, progress)
        except UnknownColumns as unknown:
            if not unknown.guess or dataset.columns != Columns():
                raise
            dataset.columns = Columns(**unknown.guess)
            self.comments["dataset.columns"] = "a guess: check it with `moro data`"
            data = checked_survey(dataset, progress)
        skipped = f", of which {len(data.skips):,} will be skipped" if data.skips else ""
        self.comments["dataset.source"] = f"{counted(data.rows, 'row')} of {listed(list(data.shapes))}{skipped}"
        return data

    def fit(self, data: Survey, progress: Progress, given: set[str]) -> None:
        """Change the settings so that the run fits the device. What the user has given stays as it is."""
        for key, (value, reason) in settings_for(data.usable, self.settings, given).items():
            apply_changes(self.settings, {key: value})
            self.comments[key] = reason
        with here_to_stay():
            from moro_core.planning.planner import Planner

        try:
            planner = Planner(self.settings, data, progress)
        except BadInput as problem:
            if "model.name" in given:
                raise
            self.summary.append(f"Not fitted to the card: {problem}")
            return
        plan = planner.memory_plan(self.settings)
        followed = list(takewhile(lambda advice: not advice.settings.keys() & given, plan.recommendations))
        if changes := {key: value for advice in followed for key, value in advice.settings.items()}:
            apply_changes(self.settings, changes)
            self.comments |= dict.fromkeys(changes, "fitted to the card")
            plan = planner.memory_plan(self.settings)
        if changes.keys() & NEED_BITSANDBYTES:
            self.summary.append("These settings need bitsandbytes: `pip install bitsandbytes`.")
        longest = f"The longest row has {plan.longest_row:,} tokens."
        self.summary += [f"{plan.device}: {size(plan.usable_mb)} usable. {longest}"]
        self.summary += [verdict(plan, self.settings), *plan.notes]
        self.summary += [line for advice in plan.recommendations for line in advice_lines(advice)]
