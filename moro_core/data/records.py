"""Data files, read row by row."""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from moro_core.errors import BadInput
from moro_core.files import encoding_of
from moro_core.text import did_you_mean

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_MAX_CELL_CHARACTERS = 1 << 26


@dataclass(frozen=True)
class Origin:
    file: Path
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


@dataclass(frozen=True)
class Record:
    origin: Origin
    fields: dict[str, Any]


@dataclass(frozen=True)
class BrokenRow:
    origin: Origin
    reason: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


def data_files(sources: Iterable[str]) -> list[Path]:
    """Each source is a file, or a folder whose data files are taken in the order of their names."""
    files: list[Path] = []
    for source in map(Path, sources):
        try:
            files += _in_folder(source) if source.is_dir() else [_existing(source)]
        except OSError as error:
            raise BadInput(f"{source}: cannot read the data: {error.strerror}.") from None
    return list(dict.fromkeys(files))


def _in_folder(folder: Path) -> list[Path]:
    suffixes = _JSON_SUFFIXES + _TABLE_SUFFIXES
    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    files = sorted(path for path in visible if path.suffix.lower() in suffixes and path.is_file())
    if not files:
        raise BadInput(f"{folder} holds no data file. moro looks for {', '.join(suffixes)}, and not in subfolders.")
    return files


def _existing(path: Path) -> Path:
    if path.is_file():
        return path
    if path.exists():
        raise BadInput(f"{path} is not a plain file. The data is read more than once, so save it to a file first.")
    neighbours = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    raise BadInput(f"{path}: no such data file or folder.{did_you_mean(path.name, neighbours)}")


def read_records(path: Path, container: str = "auto") -> Iterator[Record | BrokenRow]:
    try:
        # Bytes that are not UTF-8 come through as surrogates, so that they can be reported with their line.
        with path.open(encoding=encoding_of(path), errors="surrogateescape", newline="") as file:
            start = file.read(4096)
            file.seek(0)
            if "\0" in start:
                raise BadInput(f"{path}: this is not a text file. Save the data as JSONL or CSV, in UTF-8.")
            if container not in {"jsonl", "csv"}:
                container = _container_of(path, start)
            yield from _json_lines(path, file) if container == "jsonl" else _table(path, file)
    except UnicodeError:
        raise BadInput(f"{path}: the text does not match its byte order mark. Save the file as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot read the data: {error.strerror}.") from None


def _container_of(path: Path, start: str) -> str:
    looks_like_json = start.lstrip().startswith(("{", "["))
    return "jsonl" if looks_like_json or path.suffix.lower() in _JSON_SUFFIXES else "csv"


class _RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise _RepeatedKey(Counter(key for key, _ in pairs).most_common(1)[0][0])
    return fields


_decoder = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_object)  # numbers stay as written


def _json_lines(path: Path, file: TextIO) -> Iterator[Record | BrokenRow]:
    rows = ((number, line) for number, line in enumerate(file, start=1) if line.strip())
    for position, (number, line) in enumerate(rows):
        origin = Origin(path, number)
        if position == 0 and (line.lstrip().startswith("[") or line.strip() == "{"):
            raise BadInput(f"{origin}: this is one JSON document. Save it as JSONL, with one object on each line.")
        try:
            fields = _decoder.decode(line.rstrip())
        except _RepeatedKey as key:
            yield BrokenRow(origin, f"the key {key} is there twice. Keep one of them.")
        except json.JSONDecodeError as error:
            problem = error.msg.removesuffix(" at")
            yield BrokenRow(origin, f"not JSON: {problem} at column {error.colno}. Each line takes one whole object.")
        except RecursionError:
            yield BrokenRow(origin, "the values are nested too deeply.")
        else:
            is_object = isinstance(fields, dict)
            yield (
                Record(origin, fields) if is_object else BrokenRow(origin, 'expected an object, like {"text": "..."}.')
            )


def _table(path: Path, file: TextIO) -> Iterator[Record | BrokenRow]:
    rows = _table_rows(path, file)
    origin, header = next(rows, (Origin(path, 1), []))
    names = [name.strip() for name in header]
    while names and not names[-1]:  # text under a nameless last column is the overflow of the cell before it
        names.pop()
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise BadInput(f"{origin}: two columns are named {repeated}. Rename one of them.")
    for origin, cells in rows:
        if len(cells) < len(names) or any(cells[len(names) :]):
            reason = f"{len(cells)} cells, but the header has {len(names)}. Quote cells that hold the separator."
            yield BrokenRow(origin, reason)
        elif [cell.strip("\ufeff ") for cell in cells[: len(names)]] == names and len(names) > 1:
            yield BrokenRow(origin, "this is the header again. Remove the line.")
        elif any(_swallows_rows(cell, len(names)) for cell in cells):
            yield BrokenRow(origin, 'a quote opens a cell that runs over the next rows. Write that quote as "".')
        else:
            yield Record(origin, dict(zip(names, cells, strict=False)))


def _swallows_rows(cell: str, columns: int) -> bool:
    """Most TSV files do not escape quotes, so two stray ones can join all the rows between them."""
    later_lines = cell.split("\n")[1:] if columns > 1 and "\t" in cell else []
    return bool(later_lines) and all(line.count("\t") == columns - 1 and line[0] != "\t" for line in later_lines)


def _table_rows(path: Path, file: TextIO) -> Iterator[tuple[Origin, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    opening = []
    for line in file:
        opening.append(line)
        if line.strip():
            break
    separator = max(",;\t", key="".join(opening).count)
    is_spaced = f"{separator} " in "".join(opening)
    reader = csv.reader(chain(opening, file), delimiter=separator, strict=True, skipinitialspace=is_spaced)
    origin = Origin(path, 1)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield origin, cells
            origin = Origin(path, reader.line_num + 1)
    except csv.Error as error:
        raise BadInput(f'{origin}: not CSV: {error}. Close the quote, and write a quote in a cell as "".') from None
