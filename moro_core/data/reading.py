"""From the records of a file to its examples, as an objective reads them."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from moro_core.config.settings import Columns, DatasetSettings, Objective
from moro_core.config.template import as_yaml
from moro_core.data.columns import ColumnFinder, guess_columns
from moro_core.data.examples import IF_NO_VERDICT, BadAnswer, Example, RowReader
from moro_core.data.preference_rows import PreferenceReader
from moro_core.data.preferences import (
    has_a_class_number,
    label_is_a_class,
)
from moro_core.data.rows import Record, Remarks, Skip, Unusable
from moro_core.errors import BadInput
from moro_core.text import listed

_FIRST_ROWS = 100  # they decide what holds for the whole file


class UnknownColumns(BadInput):
    def __init__(self, rows: Sequence[Record], finder: ColumnFinder, dataset: DatasetSettings) -> None:
        names, guess = [name for name in rows[0].fields if name], guess_columns([row.fields for row in rows])
        self.guess = guess if guess and not finder.named and _can_be_read(rows, dataset, guess) else {}
        problem = finder.missing_named(names) or "no columns that moro knows how to train."
        lines = [f"{rows[0].origin}: {problem} The row has: {listed(names, 30) or 'nothing'}."]
        if finder.named:
            flags = " ".join(f"--set dataset.columns.{part}=null" for part in finder.named)
            lines.append(f"Change dataset.columns (./moro.yaml is read by default), or do without it: {flags}")
        elif not self.guess:
            lines.append("A row needs text, or messages, or a prompt and a completion. dataset.columns can name them.")
        else:
            line = as_yaml(self.guess)
            lines += [
                "Say which to train. In a table, a header must name them. This may be it:",
                f"  dataset.columns: {line}",
                f"or as a flag: --set {shlex.quote(f'dataset.columns={line}')}",
            ]
        if finder.layout_of(rows[0].fields).holds_a_pair:
            lines.append("If its rows are pairs of a chosen and a rejected text, set training.objective to dpo.")
        super().__init__("\n".join(lines))


def _can_be_read(records: Sequence[Record], dataset: DatasetSettings, columns: dict[str, str]) -> bool:
    try:
        finder = ColumnFinder(dataset.model_copy(update={"columns": Columns(**columns)}))
    except ValueError:  # a name that no setting can hold
        return False
    for record in records:
        with suppress(Unusable):
            return bool(RowReader(record, finder, Remarks()).example(reads_label=False))
    return False


def read_examples(
    rows: Iterable[Record | Skip], dataset: DatasetSettings, remarks: Remarks, objective: Objective = "sft"
) -> Iterator[Example | Skip]:
    """Turn the records of one file into examples."""
    finder, rest = ColumnFinder(dataset, objective), iter(rows)
    first = list(islice(rest, _FIRST_ROWS))
    records = [row for row in first if isinstance(row, Record)]
    layouts = [finder.layout_of(record.fields) for record in records]
    if records and not any(layout.shapes or (objective == "dpo" and layout.holds_a_pair) for layout in layouts):
        raise UnknownColumns(records, finder, dataset)
    if records and (missing := finder.missing_named(list({name: 0 for each in records for name in each.fields}))):
        remarks.add(records[0].origin, missing.rstrip("."))
    reads_label, has_left_out = "label" in finder.named or not label_is_a_class(records, layouts), False
    for row in chain(first, rest):
        if isinstance(row, Skip):
            yield row
            continue
        if has_left_out and "label" not in finder.named and has_a_class_number(row, finder.layout_of(row.fields)):
            raise BadInput(f"{row.origin}: earlier labels of 0 were taken to mark bad answers. {IF_NO_VERDICT}")
        if objective == "kto" and has_a_class_number(row, finder.layout_of(row.fields)):
            raise BadInput(f"{row.origin}: its label is a rating or a class. For kto, make all labels true or false.")
        try:
            if objective == "sft":
                yield RowReader(row, finder, remarks).example(reads_label=reads_label)
            else:
                judged = PreferenceReader(row, finder, remarks)
                yield judged.pair() if objective == "dpo" else judged.labelled()
        except Unusable as reason:
            has_left_out |= isinstance(reason, BadAnswer)
            yield reason.at(row.origin)
