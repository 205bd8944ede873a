"""A first pass over the data. It needs no tokenizer, so bad data is reported before anything slow starts."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from pathlib import Path

import msgspec

from moro_core.config.settings import DatasetSettings, Objective
from moro_core.data import cache
from moro_core.data.containers import DataFile
from moro_core.data.examples import Conversation, Example, Gap
from moro_core.data.reading import read_examples
from moro_core.data.rows import Remarks, Skip
from moro_core.data.sources import DataFiles, data_files
from moro_core.data.turns import Turn
from moro_core.errors import BadInput
from moro_core.files import sha256
from moro_core.run.ledger import Origin
from moro_core.run.progress import Progress
from moro_core.text import counted, printable

_A_HANDFUL = 5
_ROWS_BETWEEN_REPORTS = 5000
_READING = {"format", "encoding", "columns", "ignore_columns"}
_CHOOSING = {"source", "split", "validation_source", "max_samples", "weights"}


@dataclass(frozen=True)
class FirstRelease:
    """How the first release read the data of a run that it began. The run keeps those files and rows."""

    # By the checksum of each file, its skipped rows. One row more or less would shuffle all the others anew.
    skipped: dict[str, list[Skip]]


class Survey(msgspec.Struct):
    fingerprints: dict[str, str]  # SHA-256 of each file, in the order of reading
    usable: int = 0
    skips: list[Skip] = []
    containers: dict[str, int] = {}  # files of each
    shapes: dict[str, int] = {}  # rows of each
    remarks: list[str] = []
    held_out: list[str] = []  # the files to validate on, which are read last
    weights: dict[str, float] = {}  # of the other files
    gaps: list[Origin] = []  # skipped rows that keep their place, and so also count as usable
    usable_by_file: dict[str, int] = {}  # as far as dataset.max_samples lets it be read
    objective: Objective = "sft"  # that the rows were read for

    @property
    def rows(self) -> int:
        return self.usable + len(self.skips) - len(self.gaps)

    def key(self, dataset: DatasetSettings) -> object:
        """Return all that decides which examples are read."""
        return (
            self.fingerprints,
            self.usable_by_file,
            self.gaps,
            self.skips,
            reading_settings(dataset),
            dataset.system_prompt,
            self.objective,
        )

    def examples(self, dataset: DatasetSettings) -> Iterator[Example]:
        gaps = set(self.gaps)
        skipped = {skip.origin for skip in self.skips} - gaps
        for file, usable in self.usable_by_file.items():
            read = examples_in(Path(file), dataset, self.objective, gaps)
            examples = (each for each in read if each.origin not in skipped)
            yield from (with_system_prompt(each, dataset.system_prompt) for each in islice(examples, usable))
            if _checksum(Path(file)) != self.fingerprints[file]:
                raise BadInput(f"{file} has changed while it was being read. Start again when it is complete.")


def reading_settings(dataset: DatasetSettings) -> dict[str, object]:
    return dataset.model_dump(include=_READING, exclude_defaults=True)


def checked_survey(
    dataset: DatasetSettings, objective: Objective, progress: Progress, first_release: FirstRelease | None = None
) -> Survey:
    files = data_files(dataset, as_first_released=first_release is not None)
    fingerprints = {str(path): _checksum(path) for path in (*files.weights, *files.held_out)}
    if not (found := cached_survey(dataset, objective, fingerprints, first_release)):
        progress.begin("Checking the rows")
        found = _Surveyor(dataset, objective, progress, first_release).read(files, fingerprints)
        with suppress(OSError), cache.filling(_entry(dataset, objective, fingerprints, first_release)) as draft:
            (draft / "survey.json").write_bytes(msgspec.json.encode(found))
    found.remarks[:0] = files.notes
    require_enough(found.rows, found.skips, dataset)
    return found


def cached_survey(
    dataset: DatasetSettings, objective: Objective, fingerprints: dict[str, str], first_release: FirstRelease | None
) -> Survey | None:
    """Return the survey of the files as they were when they had these checksums, whatever they hold now."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        stored = _entry(dataset, objective, fingerprints, first_release) / "survey.json"
        return msgspec.json.decode(stored.read_bytes(), type=Survey)
    return None


def _entry(
    dataset: DatasetSettings, objective: Objective, fingerprints: dict[str, str], first_release: FirstRelease | None
) -> Path:
    return cache.entry(
        "survey", fingerprints, dataset.model_dump(include=_READING | _CHOOSING), objective, first_release
    )


def examples_in(
    path: Path, dataset: DatasetSettings, objective: Objective, gaps: Container[Origin] = ()
) -> Iterator[Example]:
    for row in read_examples(DataFile(path, dataset, Remarks()).records(), dataset, Remarks(), objective):
        if not isinstance(row, Skip):
            yield row
        elif row.origin in gaps:
            yield Gap(row.origin, row.origin.brief)  # a text of its own, since it is no duplicate of another


def with_system_prompt(example: Example, prompt: str | None) -> Example:
    if not prompt or not isinstance(example, Conversation) or example.turns[0].role == "system":
        return example
    rejected = example.rejected and with_system_prompt(example.rejected, prompt)
    return replace(example, turns=(Turn("system", prompt), *example.turns), rejected=rejected)


def _checksum(path: Path) -> str:
    if printable(str(path)) != str(path):
        raise BadInput(f"{path}: the name has characters that are not text. Rename it.")
    try:
        return sha256(path)
    except OSError as error:
        raise BadInput(f"{path}: cannot read the data: {error.strerror}.") from None


class _Surveyor:
    def __init__(
        self, dataset: DatasetSettings, objective: Objective, progress: Progress, first_release: FirstRelease | None
    ) -> None:
        self._dataset, self._progress, self._found = dataset, progress, Survey({}, objective=objective)
        self._remarks, self._containers, self._shapes = Remarks(), Counter[str](), Counter[str]()
        self._skipped_before = first_release.skipped if first_release else {}

    def read(self, files: DataFiles, fingerprints: dict[str, str]) -> Survey:
        found, limit = self._found, self._dataset.max_samples
        found.fingerprints = fingerprints
        for paths, share in zip(files.by_source, self._shares(files.by_source), strict=True):
            end = found.usable + share
            for path in paths:
                self._read(path, end)
        if found.usable == limit:
            found.remarks.append(f"dataset.max_samples: only the first {counted(limit, 'row')} are used")
        for path in files.held_out:
            self._read(path, math.inf)
        found.held_out = list(map(str, files.held_out))
        found.weights = {str(path): weight for path, weight in files.weights.items()}
        found.containers, found.shapes = dict(self._containers), dict(self._shapes)
        found.remarks += map(printable, self._remarks)
        return found

    def _shares(self, sources: list[list[Path]]) -> Sequence[float]:
        """Divide dataset.max_samples among the sources, in proportion to their rows."""
        if (limit := self._dataset.max_samples) is None or len(sources) == 1:
            return [limit or math.inf] * len(sources)
        objective = self._found.objective
        counts = [sum(1 for path in paths for _ in examples_in(path, self._dataset, objective)) for paths in sources]
        if sum(counts) <= limit:
            return [math.inf] * len(sources)
        return [
            end - start for start, end in pairwise(rows * limit // sum(counts) for rows in [0, *accumulate(counts)])
        ]

    def _read(self, path: Path, end: float) -> None:
        """Read a file, or only until the survey has `end` usable rows."""
        found, file = self._found, DataFile(path, self._dataset, self._remarks)
        if found.usable >= end:
            return
        rows_before, usable_before = found.rows, found.usable
        earlier = self._skipped_before.get(found.fingerprints[str(path)])
        reasons = {Origin(str(path), each.origin.line, each.origin.row): each.reason for each in earlier or ()}
        for row in read_examples(file.records(), self._dataset, self._remarks, found.objective):
            if isinstance(row, Skip):
                found.skips.append(Skip(row.origin, printable(row.reason), row.broken))
                if earlier is not None and row.origin not in reasons:
                    found.gaps.append(row.origin)
                    found.usable += 1
            elif reason := reasons.get(row.origin):
                found.skips.append(Skip(row.origin, reason, broken=False))
            else:
                found.usable += 1
                self._shapes[printable(row.shape)] += 1
            if found.usable >= end:
                break
            if found.rows % _ROWS_BETWEEN_REPORTS == 0:
                self._progress.advance(found.rows, 0)
        found.usable_by_file[str(path)] = found.usable - usable_before
        self._containers[file.container] += 1
        if found.rows == rows_before:
            found.remarks.append(f"{path.name} holds no rows")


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
