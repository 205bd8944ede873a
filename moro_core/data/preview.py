"""The start of a row, for showing beside its place."""

import json
from itertools import islice
from pathlib import Path

from moro_core.config.settings import DatasetSettings
from moro_core.data.columns import ColumnFinder
from moro_core.data.containers import DataFile, spreadsheets
from moro_core.data.rows import Record, Remarks
from moro_core.data.streams import open_bytes, open_text
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from moro_core.text import first_line

_CHARACTERS = 240
_ROWS_SEARCHED = 50_000  # about a second
_TOO_FAR = "(no preview: too far into the file)"


def preview(origin: Origin, encoding: str) -> str:
    path = Path(origin.file)
    try:
        with open_bytes(path) as content:
            is_a_workbook = spreadsheets.may_be_a_workbook(content.read(8))
        if is_a_workbook:
            text = _of_sheet(path, origin.line)
        else:
            text = _of_row(path, origin.row, encoding) if origin.row else _from_line(path, origin.line, encoding)
    except BadInput as problem:
        return f"(no preview: {str(problem).removeprefix(origin.file).lstrip(':, ')})"
    except (LookupError, ValueError) as error:  # a damaged journal may name any file, line and encoding
        return f"(no preview: {first_line(error)})"
    return f"{text[:_CHARACTERS]}…" if len(text) > _CHARACTERS else text


def _from_line(path: Path, line: int, encoding: str) -> str:
    """Read a row from its first line on. An odd number of quotes is a cell that goes on in the next line."""
    with open_text(path, encoding) as lines:
        text = next(islice(lines, line - 1, None), "")
        while (
            text.count('"') % 2 and len(text) <= _CHARACTERS and not text.startswith("{") and (more := next(lines, ""))
        ):
            text += more
    return text.strip()


def _of_sheet(path: Path, number: int) -> str:
    """Show a sheet's row. Among several the sheet is named, since dataset.columns may have led the run to another."""
    if number > _ROWS_SEARCHED:
        return _TOO_FAR
    sheet, others = spreadsheets.sheet_to_read(path, ColumnFinder(DatasetSettings(source=[str(path)])))
    if not sheet or not (cells := sheet.cells_of(number)):
        return "(no preview)"
    text = " | ".join(cells)
    return f"sheet {sheet.name}: {text}" if others else text


def _of_row(path: Path, row: int, encoding: str) -> str:
    if row > _ROWS_SEARCHED:
        return _TOO_FAR
    records = DataFile(path, DatasetSettings(source=[str(path)], encoding=encoding), Remarks()).records()
    record = next(islice(records, row - 1, None), None)
    return json.dumps(record.fields, ensure_ascii=False) if isinstance(record, Record) else "(no preview)"
