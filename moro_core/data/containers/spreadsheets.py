"""Workbooks of Excel and LibreOffice. One sheet is read, and gives the rows that it would give as CSV."""

import datetime
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import python_calamine as calamine

from moro_core.data.columns import ColumnFinder, plain_name
from moro_core.data.containers import tables
from moro_core.data.rows import MAX_ROW_CHARACTERS, Record, Remarks, Skip, too_large
from moro_core.data.streams import open_bytes
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from moro_core.text import first_line, listed

_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # of a zip file, and of the older Office files
_FIRST_ROWS = 50  # enough to find the header
_FAR_CELLS = "If there are stray cells far from the table, delete them. Or save the sheet as CSV."
_FORMATS = "a number or a date is read without its cell's format: 50% is 0.5, and a date is like 2025-01-31"


def may_be_a_workbook(start: bytes) -> bool:
    return start.startswith(_MARKS)


def read(path: Path, columns: ColumnFinder, remarks: Remarks) -> Iterator[Record | Skip]:
    sheet, others = sheet_to_read(path, columns)
    if not sheet:
        return
    if others:
        remarks.add(
            Origin(str(path), sheet.header_row),
            f"the rows are those of the sheet {sheet.name}; not read: {listed(others)}. "
            "To train another sheet, save it as a file of its own",
        )
    yield from sheet.records(remarks)


def sheet_to_read(path: Path, columns: ColumnFinder) -> tuple["Sheet | None", list[str]]:
    """Return the visible sheet that holds the rows, and the names of the others that may hold something.

    It is the first with columns to train on, unless such a sheet is called train. If none has them, it is the longest.
    """
    with _open(path) as workbook:
        worksheets = [each for each in workbook.sheets_metadata if each.typ == calamine.SheetTypeEnum.WorkSheet]
        visible = [each.name for each in worksheets if each.visible == calamine.SheetVisibleEnum.Visible]
        chosen, filled = None, []
        for name in visible:  # one at a time, since a sheet takes memory for its empty cells too
            sheet = Sheet(_load(workbook, name, path), str(path), columns)
            if sheet.names:
                filled.append(name)
                chosen = sheet if chosen is None or sheet.rank > chosen.rank else chosen
    hidden = [f"{each.name} (hidden)" for each in worksheets if each.name not in visible]
    return chosen, [name for name in filled if chosen and name != chosen.name] + hidden


def _open(path: Path) -> calamine.CalamineWorkbook:
    try:
        with open_bytes(path) as content:
            return calamine.CalamineWorkbook.from_filelike(content)
    except calamine.CalamineError:
        raise BadInput(
            f"{path}: this is an archive or a document, or a spreadsheet that is damaged or has a password. "
            "Unpack it, or save it again: as .xlsx without a password, as CSV or as plain text."
        ) from None


def _load(workbook: calamine.CalamineWorkbook, name: str, path: Path) -> calamine.CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    except calamine.CalamineError as error:
        raise BadInput(
            f"{path}: the sheet {name} is damaged or too large ({first_line(error)}). {_FAR_CELLS}"
        ) from None


class Sheet:
    """A sheet and its header. An empty one has no names."""

    def __init__(self, cells: calamine.CalamineSheet, file: str, columns: ColumnFinder) -> None:
        self._cells, self._file, self._columns = cells, file, columns
        self.name = cells.name
        first = [(number, texts) for number, _, texts in islice(self._rows(), _FIRST_ROWS)]
        place = tables.place_of_header([texts for _, texts in first], columns)
        self._above = first[:place]
        self.header_row, header = first[place] if first else (0, [])
        self.names = [name.strip() for name in header]

    @property
    def rank(self) -> tuple[bool, int]:
        """Return how likely this is the sheet to train, to compare it with others."""
        if self._columns.count_known(self.names):
            return True, plain_name(self.name) == "train"
        return False, self._cells.height

    def records(self, remarks: Remarks) -> Iterator[Record | Skip]:
        names = self.names
        tables.require_distinct(names, Origin(self._file, self.header_row))
        yield from self._rows_above(remarks)
        for number, values, texts in islice(self._rows(), len(self._above) + 1, None):
            origin = Origin(self._file, number)
            if sum(map(len, texts)) > MAX_ROW_CHARACTERS:
                raise too_large(origin)
            if tables.is_header_again(texts, names):
                yield Skip(origin, tables.HEADER_AGAIN, broken=False)
                continue
            if any(text.strip() and not name for name, text in zip(names, texts, strict=True)):
                remarks.add(origin, "a cell in a column without a name is not read")
            record = Record(origin, {name: text for name, text in zip(names, texts, strict=True) if name})
            yield self._checked(record, dict(zip(names, values, strict=True)), remarks)

    def cells_of(self, row: int) -> list[str]:
        """Return the cells of a row that are not empty."""
        return next(([text for text in texts if text] for number, _, texts in self._rows() if number == row), [])

    def _checked(self, record: Record, values: dict[str, Any], remarks: Remarks) -> Record | Skip:
        """Skip a row with an error, such as #N/A, in a column that is read."""
        for column in self._columns.layout_of(record.fields).columns.values():
            value = values[column]
            if isinstance(value, calamine.CellError):
                return Skip(record.origin, f"{column} is the error {value.value}. Correct it, or remove the row.")
            if isinstance(value, datetime.date) or (isinstance(value, float) and not value.is_integer()):
                remarks.add(record.origin, _FORMATS)
        return record

    def _rows_above(self, remarks: Remarks) -> Iterator[Skip]:
        if self._above:
            remarks.add(Origin(self._file, self.header_row), tables.BELOW_A_TITLE)
        width = max(2, sum(map(bool, self.names)))
        like_rows = [number for number, texts in self._above if sum(map(bool, texts)) >= width]
        yield from tables.skips_above(like_rows, Origin(self._file, self.header_row))

    def _rows(self) -> Iterator[tuple[int, list[Any], list[str]]]:
        """Yield each row that is not blank: its number, its values, and those as text."""
        rows: Iterator[list[Any]] = self._cells.iter_rows(preserve_errors=True)
        for number, values in enumerate(rows, start=1):
            if values.count("") < len(values):
                texts = [_as_text(value) for value in values]
                if any(text.strip() for text in texts):
                    yield number, values, texts


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, float):
        if value.is_integer() and abs(value) <= 2**53:
            return str(int(value))
        return f"{Decimal(f'{value:.15g}'):f}"  # a spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value.value if isinstance(value, calamine.CellError) else str(value)
