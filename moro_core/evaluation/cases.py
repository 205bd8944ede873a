"""The rows that a model is evaluated on: the held-out ones or a file's, each with its reference and its checks."""

from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from pathlib import Path

from moro_core.config.settings import Columns, DatasetSettings, Objective
from moro_core.data.columns import CHECKS, ColumnFinder
from moro_core.data.containers import DataFile
from moro_core.data.examples import Conversation, Example
from moro_core.data.reading import UnknownColumns, read_examples
from moro_core.data.rows import Record, Remarks, Skip, Unusable
from moro_core.data.sources import data_files
from moro_core.data.survey import Survey, checked_survey, first_few, require_enough, with_system_prompt
from moro_core.data.turns import Turn
from moro_core.errors import BadInput
from moro_core.evaluation.judging import AnswerChecks
from moro_core.launch.resume import as_the_first_release_read_it
from moro_core.run.ledger import Origin
from moro_core.run.progress import Progress
from moro_core.text import listed
from moro_core.trained.steps import ChosenStep

GENERAL_ROWS = Path(__file__).with_name("general.jsonl")
_NO_REFERENCE = "moro_no_reference"  # stands in for the answer of a row that has none


@dataclass(frozen=True)
class Case:
    """A row to evaluate on."""

    example: Example
    checks: AnswerChecks

    @property
    def last_answer(self) -> Turn | None:
        """The turn that a model has to write, or None for plain text."""
        turns = self.example.turns if isinstance(self.example, Conversation) else ()
        return next((turn for turn in reversed(turns) if turn.learned), None)

    @property
    def question(self) -> str | None:
        """The message before that turn."""
        turns = self.example.turns if isinstance(self.example, Conversation) else ()
        return next((before.content for before, turn in reversed([*pairwise(turns)]) if turn.learned), None)

    @property
    def has_reference(self) -> bool:
        if not self.example.is_desirable:
            return False
        return not self.last_answer or self.last_answer.content != _NO_REFERENCE

    def up_to_an_earlier_call(self) -> "Case | None":
        """Return the row up to its first tool call, unless it ends with one. An agent's log seldom does."""
        if not isinstance(self.example, Conversation) or (self.last_answer and self.last_answer.calls):
            return None
        turns = self.example.turns
        end = next((place + 1 for place, turn in enumerate(turns) if turn.learned and turn.calls), 0)
        return Case(replace(self.example, turns=turns[:end]), AnswerChecks()) if end else None


@dataclass
class Cases:
    """Rows to evaluate on, and what a user should know about how they were read."""

    rows: list[Case]
    notes: list[str] = field(default_factory=list)
    objective: Objective = "sft"  # that they were read for


def training_data(chosen: ChosenStep, progress: Progress) -> Survey:
    """Read a run's data as the run did, and refuse it if it has changed since."""
    is_old = chosen.identity and chosen.identity.is_of_the_first_release
    reading = as_the_first_release_read_it(chosen.run) if is_old else None
    survey = checked_survey(chosen.settings.dataset, chosen.settings.training.objective, progress, reading)
    then, now = chosen.state.ready.fingerprints if chosen.state.ready else {}, survey.fingerprints
    if list(then.values()) != list(now.values()):
        changed = {Path(file).name for file, _ in then.items() ^ now.items()}
        raise BadInput(f"The run's data has changed since it was trained: {listed(sorted(changed))}.")
    return survey


def held_out(origins: list[Origin], dataset: DatasetSettings, objective: Objective) -> Cases:
    """Read some rows of the training data again, for their checks and their tool calls."""
    files, wanted = dict.fromkeys(origin.file for origin in origins), set(origins)
    rows = chain.from_iterable(_read(Path(file), dataset, objective, Remarks(), wanted) for file in files)
    return Cases(list(islice((row for row in rows if isinstance(row, Case)), len(wanted))), objective=objective)


def in_files(dataset: DatasetSettings, limit: int | None, objective: Objective = "sft") -> Cases:
    """Read a file, a folder or a glob as data to train on is read, but a row needs no answer and no preference."""
    if objective != "sft":
        with suppress(BadInput):
            return _in_files(dataset, limit, objective)
    try:
        return _in_files(dataset, limit)
    except UnknownColumns:
        if dataset.columns == Columns():
            raise
    return _in_files(dataset.model_copy(update={"columns": Columns()}), limit)  # not those of the training data


def _in_files(dataset: DatasetSettings, limit: int | None, objective: Objective = "sft") -> Cases:
    files, remarks = data_files(dataset), Remarks()
    cases, skips = list[Case](), list[Skip]()
    for row in chain.from_iterable(_read(path, dataset, objective, remarks) for path in files.weights):
        if isinstance(row, Skip):
            skips.append(row)
            continue
        cases.append(row)
        if len(cases) == limit:
            break
    if not cases:
        raise BadInput("\n".join([*first_few(skips), f"{dataset.source[0]}: there are no rows to evaluate on."]))
    require_enough(len(cases) + len(skips), skips, dataset)
    return Cases(cases, [*files.notes, *remarks, *(f"Skipped {line}" for line in first_few(skips))], objective)


def _read(
    path: Path,
    dataset: DatasetSettings,
    objective: Objective,
    remarks: Remarks,
    wanted: Container[Origin] | None = None,
) -> Iterator[Case | Skip]:
    finder, checks = ColumnFinder(dataset), dict[Origin, AnswerChecks]()

    def noting_checks(rows: Iterable[Record | Skip]) -> Iterator[Record | Skip]:
        for row in rows:
            if isinstance(row, Record) and (wanted is None or row.origin in wanted):
                checks[row.origin] = _checks_of(row, finder)
                if wanted is None and objective == "sft":
                    _fill_in_a_missing_answer(row, finder, has_checks=bool(checks[row.origin]))
            yield row

    records = noting_checks(DataFile(path, dataset, remarks).records())
    for example in read_examples(records, dataset, remarks, objective):
        if isinstance(example, Skip):
            yield example
        elif example.origin in checks:
            yield Case(with_system_prompt(example, dataset.system_prompt), checks.pop(example.origin))


def _checks_of(row: Record, finder: ColumnFinder) -> AnswerChecks:
    columns = finder.layout_of(row.fields).columns
    try:
        return AnswerChecks.in_cells({name: row.fields[columns[name]] for name in CHECKS if name in columns})
    except Unusable as reason:
        raise BadInput(f"{row.origin}: {reason}") from None


def _fill_in_a_missing_answer(row: Record, finder: ColumnFinder, *, has_checks: bool) -> None:
    """Let a prompt stand alone. Without checks, a chat that ends with a question is cut to its last answer."""
    layout = finder.layout_of(row.fields)
    is_a_prompt = has_checks if "messages" in layout.columns else "prompt" in layout.columns
    column = layout.columns.get("completion") or finder.named.get("completion", "completion")
    answer = row.fields.get(column)
    if is_a_prompt and layout.shapes != ("text",) and (answer is None or not str(answer).strip()):
        row.fields[column] = _NO_REFERENCE
