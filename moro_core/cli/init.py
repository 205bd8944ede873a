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
from moro_core.config.convert import convert
from moro_core.config.convert.conversion import Conversion
from moro_core.config.enough import settings_for
from moro_core.config.limits import MAX_CONFIG_BYTES
from moro_core.config.resolve import resolve, validate
from moro_core.config.settings import HUB_PREFIXES, Columns, DatasetSettings, Settings
from moro_core.config.sources import Given, from_mapping
from moro_core.config.template import comment, config_text
from moro_core.data.folders import in_folder
from moro_core.data.reading import UnknownColumns
from moro_core.data.survey import Survey, checked_survey
from moro_core.errors import BadInput
from moro_core.heap import here_to_stay
from moro_core.model.folder import check_model, require_in_reach
from moro_core.planning.memory_plan import NEED_BITSANDBYTES
from moro_core.run.progress import Progress
from moro_core.text import counted, listed, printable, size

_PLACEHOLDER = "data.jsonl"


@with_train_options
def init(
    options: TrainOptions,
    paths: DataPaths = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path("moro.yaml"),
    other_config: Annotated[
        Path | None,
        typer.Option("--from", metavar="FILE", help="Convert an Axolotl or LLaMA-Factory config.", show_default=False),
    ] = None,
) -> None:
    """Write a short moro.yaml, fitted to the data and the card."""
    output = output.expanduser().absolute()
    if os.path.lexists(output):
        raise BadInput(f"{output} exists, and moro replaces nothing. Remove it, or name another file with --output.")
    if output.suffix.lower() == ".toml":
        raise BadInput(f"--output {output.name}: moro init writes YAML. End the name with .yaml.")
    options = options.with_data(paths)
    draft = _converted(options, other_config.expanduser()) if other_config else _new(options)
    has_data = "dataset.source" in draft.given
    if not has_data:
        draft.comments["dataset.source"] = "name your data here: a file, a folder, a glob or a list"
        draft.summary.append("Not fitted, since no data is named. `moro plan` shows what fits once it is.")
    heading = "".join(f"{comment(line)}\n" for line in draft.summary)
    text = heading + config_text(draft.settings, draft.given, draft.comments, output.parent)
    if len(text.encode()) > MAX_CONFIG_BYTES:
        raise BadInput(f"{output} would be too large for a config file (the limit is 1 MB).")
    try:
        with output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise BadInput(f"Cannot write {output}: {error.strerror}.") from None
    flag = "" if output == Path("moro.yaml").absolute() else f" --config {output}"
    first = "Check" if has_data else "Name your data in its dataset.source, check"
    print(printable(f"{text}\nWrote {output}. {first} the rows with `moro data{flag}`, then run `moro train{flag}`."))


def _new(options: TrainOptions) -> "_Draft":
    if not options.gives("dataset.source"):
        options = replace(options, data=_data_here())
    fallbacks = {"model.name": MODELS[ModelSize.small], "dataset.source": _PLACEHOLDER}
    settings, notes = options.settings(*from_mapping(fallbacks, "moro init"))
    check_model(settings)
    draft = _Draft(settings, options.given_keys(), [*notes])
    if options.gives("dataset.source"):
        with closing(Printer()) as printer:
            draft.fit_to_the_data(data := draft.read(printer.progress()))
            try:
                draft.fit_to_the_card(data, printer.progress())
            except BadInput as problem:
                if options.gives("model.name"):
                    raise
                draft.summary.append(f"Not fitted to the card: {problem}")
    return draft


def _converted(options: TrainOptions, file: Path) -> "_Draft":
    """Return the settings of another tool's config, fitted as far as its data and its model can be reached."""
    if options.config:
        raise BadInput("--from and --config cannot both hold. Keep one of them.")
    conversion = convert(file)
    with closing(Printer()) as printer:
        draft = _draft_of(conversion, options)
        if conversion.waiting:
            conversion.use_row_counts(draft.rows_by_source(printer.progress()))
            draft = _draft_of(conversion, options)
        if "dataset.source" not in draft.given:
            return draft
        not_fitted = "Not fitted"
        try:
            _require_data_here(draft.settings.dataset)
            draft.fit_to_the_data(data := draft.read(printer.progress()))
            not_fitted = "Not fitted to the card"
            check_model(draft.settings)
            require_in_reach(draft.settings.model.name, "config.json", draft.settings.model.revision)
            if start := draft.settings.adapter.start_from:
                require_in_reach(start, "adapter_config.json")
                draft.settings.adapter = resolve(_values_of(conversion, options).values()).adapter
            draft.fit_to_the_card(data, printer.progress())
        except BadInput as problem:
            draft.summary.append(f"{not_fitted}: {problem}")
    return draft


def _draft_of(conversion: Conversion, options: TrainOptions) -> "_Draft":
    values = _values_of(conversion, options)
    given = {item.key for item in (*conversion.given.values(), *options.flags) if values[item.key].value is not None}
    if "model.name" not in given:
        raise BadInput(f"{conversion.file}: it names no model that moro can take. Name one with --model.")
    flagged, checked = {item.key for item in options.flags}, validate(values)
    if "adapter.start_from" in flagged:
        settings = resolve(values.values())
    else:  # `resolve` would read the file's adapter, which need not be on this machine
        settings = resolve(item for item in values.values() if item.key != "adapter.start_from")
        settings.adapter = checked.adapter
    draft = _Draft(settings, given, conversion.report())
    draft.comments = {key: text for key, text in conversion.comments.items() if key in given - flagged}
    return draft


def _values_of(conversion: Conversion, options: TrainOptions) -> dict[str, Given]:
    placeholder = from_mapping({"dataset.source": _PLACEHOLDER}, "moro init")
    return {item.key: item for item in (*placeholder, *conversion.given.values(), *options.flags)}


def _require_data_here(dataset: DatasetSettings) -> None:
    """Refuse data on the Hub, which may take long to fetch."""
    for source in (*dataset.source, *(dataset.validation_source or ())):
        if source.startswith(HUB_PREFIXES):
            raise BadInput(f"{source} is on the Hub. `moro plan` fetches it, and shows what fits.")


def _data_here() -> list[str] | None:
    """Return the data file in the working directory, if there is no doubt which it is."""
    for folder in (Path("data"), Path()):
        with suppress(BadInput, OSError):
            found = [path for path in in_folder(folder) if path.parent == folder]
            if len(found) == 1 and found[0].suffix.lower() not in {".md", ".txt"}:
                return [str(found[0])]
    return None


class _Draft:
    """The file to write. The settings in `given` are the user's, and fitting leaves them as they are."""

    def __init__(self, settings: Settings, given: set[str], summary: list[str]) -> None:
        self.settings, self.given, self.summary, self.comments = settings, given, summary, dict[str, str]()

    def rows_by_source(self, progress: Progress) -> list[int] | None:
        """Return how many usable rows each source has, or None if one cannot be read."""
        dataset, whole = self.settings.dataset, dict.fromkeys(("validation_source", "max_samples", "weights"))
        try:
            _require_data_here(dataset)
            alone = [dataset.model_copy(update=whole | {"source": [source]}) for source in dataset.source]
            return (
                [checked_survey(each, self.settings.training.objective, progress).usable for each in alone]
                if "dataset.source" in self.given
                else None
            )
        except BadInput:
            return None

    def read(self, progress: Progress) -> Survey:
        dataset = self.settings.dataset
        try:
            data = checked_survey(dataset, self.settings.training.objective, progress)
        except UnknownColumns as unknown:
            if not unknown.guess or dataset.columns != Columns():
                raise
            dataset.columns = Columns(**unknown.guess)
            self.comments["dataset.columns"] = "a guess: check it with `moro data`"
            data = checked_survey(dataset, self.settings.training.objective, progress)
        skipped = f", of which {len(data.skips):,} will be skipped" if data.skips else ""
        self.comments["dataset.source"] = f"{counted(data.rows, 'row')} of {listed(list(data.shapes))}{skipped}"
        return data

    def fit_to_the_data(self, data: Survey) -> None:
        for key, (value, reason) in settings_for(data.usable, self.settings, self.given).items():
            apply_changes(self.settings, {key: value})
            self.comments[key] = reason

    def fit_to_the_card(self, data: Survey, progress: Progress) -> None:
        with here_to_stay():
            from moro_core.planning.planner import Planner

        planner = Planner(self.settings, data, progress)
        plan = planner.memory_plan(self.settings)
        followed = list(takewhile(lambda advice: not advice.settings.keys() & self.given, plan.recommendations))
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
