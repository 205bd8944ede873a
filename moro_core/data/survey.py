"""A first pass over the data. It needs no tokenizer, so a bad row is reported before anything slow starts."""

from dataclasses import dataclass
from pathlib import Path

from moro_core.config.settings import DatasetSettings
from moro_core.data.examples import read_examples
from moro_core.data.records import BrokenRow, data_files
from moro_core.errors import BadInput
from moro_core.files import sha256

_PROBLEMS_SHOWN = 5


@dataclass(frozen=True)
class Survey:
    fingerprints: dict[Path, str]  # SHA-256 of each file, in the order of reading
    rows: int


def survey(dataset: DatasetSettings) -> Survey:
    files = data_files(dataset.source)
    rows, problems = 0, []
    for example in read_examples(files, dataset):
        rows += 1
        if isinstance(example, BrokenRow):
            problems.append(str(example))
        if len(problems) > _PROBLEMS_SHOWN:
            problems[-1] = "More rows after these have problems too."
            break
    if problems:
        raise BadInput("\n".join(problems))
    if not rows:
        raise BadInput(f"{', '.join(dataset.source)}: there are no rows to train on.")
    return Survey({path: sha256(path) for path in files}, rows)
