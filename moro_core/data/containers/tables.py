"""CSV and TSV, as spreadsheets, scripts and people write them."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from moro_core.data.columns import ColumnFinder, plain_name
from moro_core.data.rows import MAX_ROW_CHARACTERS, Record, Remarks, Skip, too_large
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from moro_core.text import counted

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
_HEADER_LINES_SEARCHED, _ROWS_COMPARED, _LONGEST_NAME = 30, 20, 40
_QUOTE_ADVICE = 'Close the quote, and write a quote in a cell as "".'
BELOW_A_TITLE = "this is the header, and the lines above it are not read"
HEADER_AGAIN = "this is the header again."

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    is_spaced: bool  # a space follows each separator
    names: list[str]
    is_evident: bool = False  # this is a table, whatever the file is called

    def reader(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.separator, strict=True, skipinitialspace=self.is_spaced)

    def fits(self, cells: list[str]) -> bool:
        return len(cells) >= len(self.names) and not any(cell.strip() for cell in cells[len(self.names) :])


def find_header(start: str, columns: ColumnFinder) -> Header | None:
    """Return the first line that names columns to train on, or else the first that is as wide as the rows below."""
    lines = [f"{line}\n" for line in start.split("\n")]
    declared = re.fullmatch(r'"?sep=(.)"?\W*', lines[0]) if lines else None
    numbered = list(enumerate(lines[:_HEADER_LINES_SEARCHED], start=1))[bool(declared) :]
    candidates = [_as_header(number, line, declared and declared[1]) for number, line in numbered]
    candidates = [each for each in candidates if any(each.names)]
    if not candidates:
        return None
    for place, header in enumerate(candidates):
        known, width = columns.count_known(header.names), _width(header)
        if known > 1 or (known and all(_width(title) < width for title in candidates[:place])):
            return replace(header, is_evident=_heads_its_rows(header, lines, at_least=0))
    widest = next((each for each in candidates if _width(each) > 1 and _heads_its_rows(each, lines, 1)), candidates[0])
    has_names = all(len(name) <= _LONGEST_NAME and name.count(" ") < 3 and name[-1:] != "." for name in widest.names)
    is_table = has_names and not widest.is_spaced and _width(widest) > 1 and _heads_its_rows(widest, lines, at_least=2)
    return replace(widest, is_evident=is_table)


def place_of_header(rows: list[list[str]], columns: ColumnFinder) -> int:
    """Return which of a sheet's first rows is its header, by the rules that hold for CSV."""
    one_line_cells = ([" ".join(cell[:200].replace('"', "'").split()) for cell in row] for row in rows)
    header = find_header("\n".join(",".join(f'"{cell}"' for cell in row) for row in one_line_cells), columns)
    return header.line - 1 if header else 0


def _as_header(number: int, line: str, separator: str | None) -> Header:
    unquoted = re.sub(r'"[^"]*"', "", line)
    separator = separator or max(_NO_SEPARATOR + _SEPARATORS, key=unquoted.count)
    is_spaced = f"{separator} " in line and separator != "\t"
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=is_spaced), [])
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:  # text under a nameless last column is the overflow of the cell before it
        names.pop()
    return Header(number, separator, is_spaced, names)


def _width(header: Header) -> int:
    return sum(map(bool, header.names))


def _heads_its_rows(header: Header, lines: list[str], at_least: int) -> bool:
    below = csv.reader(lines[header.line :], delimiter=header.separator, skipinitialspace=header.is_spaced)
    rows = list(islice(filter(any, below), _ROWS_COMPARED))
    return len(rows) >= at_least and sum(map(header.fits, rows)) >= 0.75 * len(rows)


def read(lines: Iterator[str], file: str, header: Header, remarks: Remarks) -> Iterator[Record | Skip]:
    names, origin = header.names, Origin(file, header.line)
    require_distinct(names, origin)
    above = list(enumerate(islice(lines, header.line), start=1))[:-1]
    if any(line.strip(f" \n{header.separator}") and "sep=" not in line for _, line in above):
        remarks.add(origin, BELOW_A_TITLE)
    like_rows = [at for at, line in above if _width(_as_header(at, line, header.separator)) >= max(2, _width(header))]
    yield from skips_above(like_rows, origin)
    for origin, cells in _Rows(lines, file, header):
        if cells is None:
            yield Skip(origin, f"not CSV. {_QUOTE_ADVICE}")
        elif not header.fits(cells):
            reason = (
                f"{counted(len(cells), 'cell')}, but the header has {len(names)}. Quote cells that hold the separator."
            )
            yield Skip(origin, reason)
        elif is_header_again(cells, names):
            yield Skip(origin, HEADER_AGAIN, broken=False)
        else:
            if any(_holds_rows(cell, header) for cell in cells):
                remarks.add(
                    origin, "a quoted cell runs over lines that look like rows. Is its first quote a stray one?"
                )
            yield Record(origin, dict(zip(names, cells, strict=False)))


def require_distinct(names: list[str], header: Origin) -> None:
    if repeated := next((name for name, count in Counter(names).items() if name and count > 1), None):
        raise BadInput(f"{header}: two columns are named {repeated}. Rename one of them.")


def skips_above(lines: list[int], header: Origin) -> list[Skip]:
    """Return a skip for each line above the header that is as wide as the table. A single one is a title."""
    reason = f"it stands above the header, in line {header.line}."
    return [Skip(Origin(header.file, line), reason) for line in lines] if len(lines) > 1 else []


def is_header_again(cells: list[str], names: list[str]) -> bool:
    return len(names) > 1 and all(map(_is_name, cells, names))


def _holds_rows(cell: str, header: Header) -> bool:
    later, separators = cell.split("\n")[1:], len(header.names) - 1
    return len(later) > 1 and separators > 0 and all(line.count(header.separator) == separators for line in later)


def _is_name(cell: str, name: str) -> bool:
    return len(cell) <= _LONGEST_NAME and plain_name(cell) == plain_name(name)


class _Rows:
    """The rows that are not blank. One with a stray quote costs its own line, and not the lines that it ran over."""

    def __init__(self, lines: Iterator[str], file: str, header: Header) -> None:
        self._lines, self._file, self._header = lines, file, header
        self._again: deque[str] = deque()
        self._taken: list[str] = []  # the lines of the row that is being read
        self._line, self._characters, self._cells_span_lines = header.line + 1, 0, False

    def __iter__(self) -> Iterator[tuple[Origin, list[str] | None]]:
        reader = self._header.reader(iter(self._next_line, ""))
        while True:
            origin, self._taken, self._characters = Origin(self._file, self._line), [], 0
            try:
                cells: list[str] | None = next(reader)
            except StopIteration:
                return
            except csv.Error:
                cells = None
            if cells is None or self._swallows_rows():
                cells = self._first_line_alone(origin)
                reader = self._header.reader(iter(self._next_line, ""))
            self._cells_span_lines |= len(self._taken) > 1
            self._line += len(self._taken)
            if cells is None or (any(cell.strip() for cell in cells) and cells != ["```"]):
                yield origin, cells

    def _next_line(self) -> str:
        line = self._again.popleft() if self._again else next(self._lines, "")
        self._characters += len(line)
        if self._characters > MAX_ROW_CHARACTERS:
            raise BadInput(f"{too_large(Origin(self._file, self._line))} Or is a quote not closed?")
        self._taken += [line] if line else []
        return line

    def _swallows_rows(self) -> bool:
        """Return whether two stray quotes have merged the rows between them, as they can in TSV, which escapes none."""
        width = len(self._header.names)
        if self._header.separator != "\t" or len(self._taken) == 1 or width == 1:
            return False
        rows = (line.rstrip().split("\t") for line in self._taken)
        return all(len(cells) == width and cells[0] for cells in rows)

    def _first_line_alone(self, origin: Origin) -> list[str] | None:
        first, *later = self._taken
        self._taken = [first]
        self._again.extendleft(reversed(later))
        if self._header.separator == "\t" and self._header.fits(cells := first.rstrip("\n").split("\t")):
            return cells
        self._again.extend(islice(self._lines, max(0, _ROWS_COMPARED - len(self._again))))
        following = (line for line in islice(self._again, _ROWS_COMPARED) if line.strip())
        if self._cells_span_lines or not all(map(self._is_a_row, following)):
            raise BadInput(f"{origin}: not CSV, and there is no telling where this row ends. {_QUOTE_ADVICE}")
        return None

    def _is_a_row(self, line: str) -> bool:
        try:
            return self._header.fits(next(self._header.reader([line])))
        except csv.Error:
            return False
