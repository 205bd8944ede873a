"""Finding the samples that a user names as FILE:LINE."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import DatasetSettings
from moro_core.data.survey import Survey
from moro_core.errors import BadInput
from moro_core.text import listed

_PLACE = re.compile(r"(?P<file>.+?):(?P<line>[0-9]{1,9})(:(?P<row>[0-9]{1,9}))?")


class NoSuchSample(BadInput):
    """The file is the run's, but the line or the row is not among those that were searched."""


def samples_at(place: str, rows: NDArray[Any], files: list[str]) -> list[int]:
    """Return the positions in `rows` of FILE:LINE, or of FILE:LINE:ROW where rows share a line.

    FILE may be the end of a path. `rows` has the fields line, row, and file, which is a position in `files`.
    """
    if not (parts := _PLACE.fullmatch(place.strip())):
        raise BadInput(f"{place} names no row. Write FILE:LINE, such as train.jsonl:12")
    line, in_the_file = int(parts["line"]), np.flatnonzero(rows["file"] == _number_of(parts["file"], files))
    lines = rows["line"][in_the_file].astype(np.int64)
    if not len(found := in_the_file[lines == line]):
        nearest = f". The nearest begins on line {lines[np.abs(lines - line).argmin()]}" if len(lines) else ""
        raise NoSuchSample(f"{place}: no sample begins on that line{nearest}")
    numbers = rows["row"][found]
    if parts["row"] and not len(found := found[numbers == int(parts["row"])]):
        raise NoSuchSample(f"{place}: that line has no sample with that row number")
    if not parts["row"] and numbers.min() != numbers.max():
        raise BadInput(f"{place}: several rows share that line. Add the row's number, as in {place}:{numbers.min()}")
    return [int(position) for position in found]


def check_exclusions(survey: Survey, dataset: DatasetSettings) -> None:
    """Refuse a `dataset.exclude` that names no row, without a tokenizer. It reads the data once more."""
    files = list(survey.usable_by_file)
    origins = (example.origin for example in survey.examples(dataset)) if dataset.exclude else ()
    numbers = {file: number for number, file in enumerate(files)}
    places = ((numbers[each.file], each.line, each.row or 0) for each in origins)
    rows = np.fromiter(places, [(name, np.uint32) for name in ("file", "line", "row")])
    excluded_by(dataset, lambda place: samples_at(place, rows, files))


def excluded_by(dataset: DatasetSettings, locate: Callable[[str], list[int]]) -> dict[int, str]:
    """Return the samples that `dataset.exclude` names, each with its name there."""
    try:
        return {sample: place for place in dataset.exclude for sample in locate(place)}
    except BadInput as problem:
        raise BadInput(f"dataset.exclude: {problem}.") from None


def trained_samples_at(places: Sequence[str], records: NDArray[Any], files: list[str]) -> list[int]:
    """Return those of the samples at some FILE:LINE that the records of a run's losses have."""
    samples: list[int] = []
    for place in places if len(records) else ():
        with suppress(NoSuchSample):
            samples += records["sample"][samples_at(place, records, files)].tolist()
    return samples


def _number_of(name: str, files: list[str]) -> int:
    wanted = PurePath(name).parts
    matches = [
        file
        for file in files
        if PurePath(file).parts[-len(wanted) :] == wanted
        or (PurePath(name).is_absolute() and os.path.realpath(file) == os.path.realpath(name))
    ]
    if not matches:
        raise BadInput(f"{name} is none of the run's files. They are: {listed(files)}")
    if len(matches) > 1:
        raise BadInput(f"{name} fits several of the run's files. Give more of its path: {listed(matches)}")
    return files.index(matches[0])
