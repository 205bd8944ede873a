"""Parquet and Arrow files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moro_core.data.json_values import decoder
from moro_core.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Record, Unusable, too_deep, too_large
from moro_core.data.streams import open_bytes
from moro_core.errors import BadInput, require
from moro_core.run.ledger import Origin
from moro_core.text import first_line

_KINDS = {b"PAR1\x15": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}
_ROWS_AT_ONCE = 256


def kind_of(start: bytes) -> str | None:
    return next((kind for mark, kind in _KINDS.items() if start.startswith(mark)), None)


def read(path: Path, kind: str) -> Iterator[Record]:
    require("pyarrow", "datasets", f"{path} is {kind}, which")
    import pyarrow

    try:
        with open_bytes(path) as content:
            rows = (row for batch in _batches(content, kind) for row in _rows(_as_written(batch)))
            for number, row in enumerate(rows, start=1):
                origin = Origin(str(path), number, number)
                yield Record(origin, _Tidier(origin).columns(row))
    except (pyarrow.ArrowException, ValueError, OverflowError, RecursionError, Unusable) as error:
        raise BadInput(f"{path}: this {kind} file is damaged: {first_line(error)}") from None


def _batches(content: Any, kind: str) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if kind == "Parquet":
        table = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
        yield from table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
        return
    if kind == "Arrow":
        reader = pyarrow.ipc.open_file(content)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(content)
    for batch in batches:
        yield from (batch.slice(start, _ROWS_AT_ONCE) for start in range(0, len(batch), _ROWS_AT_ONCE))


def _as_written(batch: Any) -> Any:
    """Widen a value by way of its text, so that a 32-bit 0.1 stays 0.1."""
    columns = (each.cast("string").cast("float64") if each.type == "float32" else each for each in batch.columns)
    return type(batch).from_arrays(list(columns), batch.schema.names)


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    with_json = [field for field in batch.schema if "arrow.json" in str(field.type)]
    for row in batch.to_pylist():
        yield row | {field.name: _decoded(row[field.name], field.type) for field in with_json}


def _decoded(value: Any, arrow_type: Any) -> Any:
    """Parse the values of Arrow's JSON type, in which `datasets` keeps a field that is now text and now a list."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", "") == "arrow.json":
        return decoder.decode(value)
    if isinstance(value, dict):
        return {key: _decoded(each, arrow_type.field(key).type) for key, each in value.items()}
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_decoded(each, arrow_type.value_type) for each in value]
    return value


class _Tidier:
    """Makes a row what it would be in JSON, within the same limits."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._characters = origin, 0

    def columns(self, row: dict[str, Any]) -> dict[str, Any]:
        return {name: self._value(value, 1) for name, value in row.items()}

    def _value(self, value: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise too_deep(self._origin)
        if isinstance(value, dict):  # a struct has the keys of every row, with null for those that this one lacked
            return {key: self._value(each, depth + 1) for key, each in value.items() if each is not None}
        if isinstance(value, list | tuple):
            return [self._value(each, depth + 1) for each in value]
        if isinstance(value, bytes):
            return value[:MAX_ROW_CHARACTERS].decode(errors="surrogateescape")
        if value is None or isinstance(value, int | float):
            return None if value != value else value  # NaN is how pandas spells a missing value
        self._characters += len(text := str(value))
        if self._characters > MAX_ROW_CHARACTERS:
            raise too_large(self._origin)
        return text
