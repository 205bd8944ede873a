"""The kinds of file that hold rows. A file's content says which it is, and its name only breaks a tie."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, get_args

from moro_core.charsets import CODE_PAGES
from moro_core.config.settings import Container, DatasetSettings
from moro_core.data.columns import ColumnFinder
from moro_core.data.containers import columnar, json_rows, prose, spreadsheets, tables
from moro_core.data.rows import Record, Remarks, Skip
from moro_core.data.streams import bounded_lines, open_bytes, open_text, plain_suffix
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin

_START_CHARACTERS = 1 << 16
_FOREIGN = {
    (b"%PDF", b"{\\rtf"): "a PDF or an RTF document. Save it as plain text",
    (b"version https://git-lfs",): "a Git LFS pointer. Fetch the data with `git lfs pull`",
    (b"<!DOCTYPE html", b"<!doctype html"): "a web page. Download the raw file",
}
_BY_SUFFIX = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_MARKDOWN, _UNREAD = (".md", ".markdown"), (".yaml", ".yml", ".toml", ".xml")


class DataFile:
    def __init__(self, path: Path, dataset: DatasetSettings, remarks: Remarks) -> None:
        self._path, self._dataset, self._remarks = path, dataset, remarks
        self._file, self._columns = str(path), ColumnFinder(dataset)
        self.container = ""  # in words, once reading has begun

    def records(self) -> Iterator[Record | Skip]:
        with open_bytes(self._path) as content:
            start = content.read(512)
        if kind := columnar.kind_of(start):
            self.container = kind
            yield from columnar.read(self._path, kind)
            return
        if spreadsheets.may_be_a_workbook(start):
            self.container = "spreadsheet"
            yield from spreadsheets.read(self._path, self._columns, self._remarks)
            return
        if foreign := next((what for marks, what in _FOREIGN.items() if start.startswith(marks)), None):
            raise BadInput(f"{self._path}: this is {foreign}.")
        with open_text(self._path, self._dataset.encoding) as text:
            if self._dataset.encoding == "auto" and text.encoding in CODE_PAGES:
                self._own_up_to_the_guess(text)
            yield from self._read(text)

    def _read(self, text: TextIO) -> Iterator[Record | Skip]:
        start = text.read(_START_CHARACTERS).lstrip("\ufeff")
        text.seek(0)
        if len(re.findall("[\0-\x08\x0e-\x1a]", start[:4096])) > len(start[:4096]) / 20:
            raise BadInput(f"{self._path}: this is not a text file. Save the data as JSONL or CSV, in UTF-8.")
        lines, header = bounded_lines(text, self._file), None
        container = self._declared() or ("json" if json_rows.looks_like_json(start) else "")
        if container in {"", "csv", "tsv"}:
            header = tables.find_header(start, self._columns)
            container = container or self._undeclared(header)
        if container in {"json", "jsonl"}:
            wrapper = json_rows.wrapper_keys(start, self._columns) if container == "json" else []
            self.container = "JSON" if wrapper or json_rows.is_document(start) else "JSONL"
            if self.container == "JSONL":
                return json_rows.read_lines(lines, self._file)
            return json_rows.read_document(text, self._file, wrapper, self._remarks)
        if header and container in {"csv", "tsv"}:
            self.container = "TSV" if header.separator == "\t" else "CSV"
            return tables.read(lines, self._file, header, self._remarks)
        self.container, passages = prose.division(start, is_markdown=container == "markdown")
        return prose.read(passages(lines), self._file)

    def _declared(self) -> str:
        if self._dataset.format == "parquet":
            raise BadInput(f"{self._path}: this is not Parquet. Set dataset.format to auto.")
        return self._dataset.format if self._dataset.format in get_args(Container) else ""

    def _undeclared(self, header: tables.Header | None) -> str:
        suffix = plain_suffix(self._path)
        if suffix in _MARKDOWN:
            return "markdown"
        if suffix in _UNREAD:
            raise BadInput(f"{self._path}: moro does not read rows from {suffix} files. Save them as JSONL or CSV.")
        is_a_title = suffix == ".txt" and header and len(header.names) == 1
        return "csv" if header and header.is_evident and not is_a_title else _BY_SUFFIX.get(suffix, "txt")

    def _own_up_to_the_guess(self, text: TextIO) -> None:
        lines = enumerate(bounded_lines(text, self._file), start=1)
        number, line = next(((number, line) for number, line in lines if not line.isascii()), (1, ""))
        text.seek(0)
        first = next((place for place, character in enumerate(line) if not character.isascii()), 0)
        excerpt = line[max(0, first - 15) : first + 25].strip()
        self._remarks.add(
            Origin(self._file, number),
            f"not UTF-8, so it is read as {text.encoding}: “{excerpt}”. "
            "If that looks wrong, set dataset.encoding, to utf-8 or another code page",
        )
