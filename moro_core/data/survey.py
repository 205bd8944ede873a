"""A first pass over the data. It needs no tokenizer, so bad data is reported before anything slow starts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from moro_core.config.settings import DatasetSettings
from moro_core.data import cache
from moro_core.data.containers import DataFile
from moro_core.data.examples import Example, read_examples
from moro_core.data.rows import Remarks, Skip
from moro_core.data.sources import data_files
from moro_core.errors import BadInput
from moro_core.files import sha256
from moro_core.run.progress import Progress
from moro_core.text import counted, printable

_A_HANDFUL = 5
_ROWS_BETWEEN_REPORTS = 5000
_READING = {"format", "encoding", "columns", "ignore_columns"}


class Survey(msgspec.Struct):
    fingerprints: dict[str, str]  # SHA-256 of each file, in the order of reading
    usable: int = 0
    skips: list[Skip] = []
    containers: dict[str, int] = {}  # files of each
    shapes: dict[str, int] = {}  # rows of each
    remarks: list[str] = []
    held_out: list[str] = []  # the files of dataset.validation_source, which are read last

    @property
    def rows(self) -> int:
        return self.usable + len(self.skips)

    def key(self, dataset: DatasetSettings) -> object:
        """Return all that decides which examples are read."""
        return self.fingerprints, reading_settings(dataset)

    def examples(self, dataset: DatasetSettings) -> Iterator[Example]:
        for file in self.fingerprints:
            rows = read_examples(DataFile(Path(file), dataset, Remarks()).records(), dataset, Remarks())
            yield from (row for row in rows if not isinstance(row, Skip))
            if _checksum(Path(file)) != self.fingerprints[file]:
                raise BadInput(f"{file} has changed while it was being read. Start again when it is complete.")


def reading_settings(dataset: DatasetSettings) -> dict[str, object]:
    return dataset.model_dump(include=_READING, exclude_defaults=True)


def checked_survey(dataset: DatasetSettings, progress: Progress) -> Survey:
    files, held_out, notes = data_files(dataset)
    found = Survey({str(path): _checksum(path) for path in (*files, *held_out)}, held_out=list(map(str, held_out)))
    if cached := cached_survey(dataset, found.fingerprints):
        found = cached
    else:
        progress.begin("Checking the rows")
        _read(found, dataset, progress)
        with suppress(OSError), cache.filling(_entry(dataset, found.fingerprints)) as draft:
            (draft / "survey.json").write_bytes(msgspec.json.encode(found))
    found.remarks[:0] = notes
    require_enough(found.rows, found.skips, dataset)
    return found


def cached_survey(dataset: DatasetSettings, fingerprints: dict[str, str]) -> Survey | None:
    """Return the survey of the files as they were when they had these checksums, whatever they hold now."""
    try:
        return msgspec.json.decode((_entry(dataset, fingerprints) / "survey.json").read_bytes(), type=Survey)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _entry(dataset: DatasetSettings, fingerprints: dict[str, str]) -> Path:
    return cache.entry("survey", Survey(fingerprints).key(dataset), dataset.validation_source)


def _checksum(path: Path) -> str:
    if printable(str(path)) != str(path):
        raise BadInput(f"{path}: the name has characters that are not text. Rename it.")
    try:
        return sha256(path)
    except OSError as error:
        raise BadInput(f"{path}: cannot read the data: {error.strerror}.") from None


def _read(found: Survey, dataset: DatasetSettings, progress: Progress) -> None:
    remarks, containers, shapes = Remarks(), Counter[str](), Counter[str]()
    for path in map(Path, found.fingerprints):
        file, rows_before = DataFile(path, dataset, remarks), found.rows
        for row in read_examples(file.records(), dataset, remarks):
            if isinstance(row, Skip):
                found.skips.append(Skip(row.origin, printable(row.reason), row.broken))
            else:
                found.usable += 1
                shapes[printable(row.shape)] += 1
            if found.rows % _ROWS_BETWEEN_REPORTS == 0:
                progress.advance(found.rows, 0)
        containers[file.container] += 1
        if found.rows == rows_before:
            found.remarks.append(f"{path.name} holds no rows")
    found.containers, found.shapes = dict(containers), dict(shapes)
    found.remarks += map(printable, remarks)


def require_enough(rows: int, skips: Sequence[Skip], dataset: DatasetSettings) -> None:
    """Refuse data with no usable row, or with so many broken ones that it cannot be what moro takes it for."""
    broken = [skip for skip in skips if skip.broken]
    if len(skips) == rows:
        verdict = f"{', '.join(dataset.source)}: there are no rows to train on."
    elif len(broken) > max(_A_HANDFUL, dataset.max_broken_ratio * rows):
        verdict = (
            f"{len(broken):,} of {counted(rows, 'row')} are broken, and dataset.max_broken_ratio allows "
            f"{dataset.max_broken_ratio * 100:g}%. Correct them, or raise it to train the rest."
        )
    else:
        return
    raise BadInput("\n".join([*first_few(broken or skips), verdict]))


def first_few(skips: Iterable[Skip]) -> list[str]:
    """Return a line for each of the first few reasons to skip, at its first row."""
    by_reason: dict[str, list[Skip]] = {}
    for skip in skips:
        by_reason.setdefault(skip.reason, []).append(skip)
    alike = list(by_reason.values())
    lines = [f"{first} ({len(rest):,} more like it)" if rest else str(first) for first, *rest in alike[:_A_HANDFUL]]
    if others := sum(map(len, alike[_A_HANDFUL:])):
        lines.append(f"And {counted(others, 'more row')}, for other reasons.")
    return lines
