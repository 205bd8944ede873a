"""Rows in JSON: one on each line, or in a document that is read a piece at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from moro_core.data.columns import ColumnFinder
from moro_core.data.json_values import RepeatedKey, decoder, is_too_deep
from moro_core.data.rows import MAX_NESTING, MAX_ROW_CHARACTERS, Record, Remarks, Skip, too_deep, too_large
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from moro_core.text import listed

_NOT_DATA = ("```", "//", "#")
_PREAMBLE = r"(?:\s|\ufeff|```.*\n|//.*\n)*+"
_SCALAR_MEMBER = r'"[^"]*"\s*:\s*(?:"(?:[^"\\]|\\.)*+"|[\w.+-]+)\s*,\s*'
_WRAPPER = rf'\{{\s*(?:{_SCALAR_MEMBER})*?"(?:data|dataset|rows|records|examples|samples|items|instances|train)"\s*:\s*'
_OPENING = re.compile(rf"{_PREAMBLE}(?P<array>\[)?")
_WRAPPED_OPENING = re.compile(rf"{_PREAMBLE}(?P<wrapper>{_WRAPPER})(?P<array>\[)(?=\s*\{{)")
_KEY = re.compile(r'[{,]\s*"([^"]*)"\s*:')
_BETWEEN_ROWS = re.compile(r"(?:[\s,\ufeff]|```.*|//.*\n)*+")
_PIECE_CHARACTERS = 1 << 20
_plain_decoder = json.JSONDecoder(parse_int=str, strict=False)


def looks_like_json(start: str) -> bool:
    """Return whether a file's start is JSON.

    Markdown and logs can begin with a bracket too, and the first line of JSONL can be the broken one.
    """
    if re.match(rf"""{_PREAMBLE}(\{{\s*["'}}]|\[[\s\[]*(\{{\s*["'}}]|"|\]\s*$))""", start):
        return True
    lines = _data_lines(start)[:10]
    return sum(line.startswith('{"') for line in lines) > len(lines) / 2


def wrapper_keys(start: str, columns: ColumnFinder) -> list[str]:
    """Return the keys that lead to the rows, in an object that only wraps them.

    A row can have a list of its own too.
    """
    opening, lines = _WRAPPED_OPENING.match(start), _data_lines(start)
    if not opening or (len(lines) > 1 and lines[0].rstrip(", ").endswith("}") and lines[1].startswith("{")):
        return []
    keys = _KEY.findall(opening["wrapper"])
    shapes = columns.layout(tuple(keys)).shapes
    return keys if not shapes or (shapes == ("text",) and not columns.named) else []  # that text describes the rows


def is_document(start: str) -> bool:
    """Return whether the JSON is one document, as opposed to one row on each line."""
    lines, opening = _data_lines(start), _OPENING.match(start)
    first, later = lines[0].strip() if lines else "", lines[1:4]
    if opening and opening["array"]:
        return not (later and first.endswith("]") and later[0].startswith("["))
    rows_follow = any(line.startswith('{"') for line in later)
    is_unfinished = first.startswith("{") and bool(later) and not first.rstrip(",").endswith("}")
    return first == "{" or (is_unfinished and not rows_follow)


def _data_lines(start: str) -> list[str]:
    return [line for line in start.split("\n") if line.strip() and not line.lstrip().startswith(_NOT_DATA)]


def read_lines(lines: Iterable[str], file: str) -> Iterator[Record | Skip]:
    for number, line in enumerate(lines, start=1):
        if not (line := line.strip()) or line.startswith(_NOT_DATA):
            continue
        origin = Origin(file, number)
        try:
            yield _record(origin, decoder.decode(line.removesuffix(",")), line)
        except RepeatedKey as repeated:
            yield repeated.at(origin)
        except json.JSONDecodeError as error:
            yield Skip(origin, f"{_not_json(error)} at column {error.colno}. Each line takes one whole object.")
        except RecursionError:
            raise too_deep(origin) from None


def _record(origin: Origin, value: Any, written: str) -> Record | Skip:
    if written.count("[") + written.count("{") > MAX_NESTING and is_too_deep(value):
        raise too_deep(origin)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return Record(origin, {"messages": value})
    if isinstance(value, dict):
        return Record(origin, value)
    return Skip(origin, 'expected an object, like {"text": "..."}.')


def _not_json(error: json.JSONDecodeError) -> str:
    return f"not JSON: {error.msg.removesuffix(' at')}"


def read_document(text: TextIO, file: str, wrapper: list[str], remarks: Remarks) -> Iterator[Record | Skip]:
    document = _Document(text, file)
    yield from document.rows(is_wrapped=bool(wrapper))
    if wrapper and (others := wrapper[:-1] + document.keys_after_the_rows()):
        remarks.add(Origin(file, 1), f"the rows are those in {wrapper[-1]}; not read: {listed(others)}")


class _Document:
    """An array of rows, perhaps inside {"data": ...}, or objects one after another."""

    def __init__(self, text: TextIO, file: str) -> None:
        self._text, self._file = text, file
        self._buffer, self._at, self._line, self._row = "", 0, 1, 0

    def rows(self, *, is_wrapped: bool) -> Iterator[Record | Skip]:
        self._read_more()
        opening = (_WRAPPED_OPENING if is_wrapped else _OPENING).match(self._buffer)
        assert opening
        self._advance(opening.end())
        in_array = bool(opening["array"])
        while ahead := self._skip_to_a_value():
            if ahead == ("]" if in_array else "["):  # arrays that were joined with cat are one array
                self._advance(self._at + 1)
                in_array = not in_array
                if is_wrapped:
                    return
            else:
                self._row += 1
                yield self._next_row(Origin(self._file, self._line, self._row if in_array else None))
        if in_array:
            raise BadInput(f"{self._file}, line {self._line}: the file ends before its array does. Is it cut short?")

    def _next_row(self, origin: Origin) -> Record | Skip:
        while True:
            try:
                value, end = decoder.raw_decode(self._buffer, self._at)
            except RecursionError:
                raise too_deep(origin) from None
            except RepeatedKey as repeated:
                if self._pass_over_row(origin):
                    return repeated.at(origin)
            except json.JSONDecodeError as error:
                if not (self._may_be_cut(error) and self._read_more_of(origin)):
                    return self._resume_after(origin, error)
            else:
                if end - self._at > MAX_ROW_CHARACTERS:
                    raise too_large(origin)
                written = self._buffer[self._at : end]
                self._advance(end)
                return _record(origin, value, written)

    def _pass_over_row(self, origin: Origin) -> bool:
        try:
            self._advance(_plain_decoder.raw_decode(self._buffer, self._at)[1])
        except json.JSONDecodeError as error:
            if self._may_be_cut(error) and self._read_more_of(origin):
                return False
            self._resume_after(origin, error)
        except RecursionError:
            raise too_deep(origin) from None
        return True

    def _may_be_cut(self, error: json.JSONDecodeError) -> bool:
        return error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16

    def _resume_after(self, origin: Origin, error: json.JSONDecodeError) -> Skip:
        """Skip a broken row. Only the layout says where it ends: the next one begins at the same indentation."""
        line = self._line + self._buffer.count("\n", self._at, error.pos)
        problem = f"{_not_json(error)} on line {line}, near “{self._buffer[error.pos : error.pos + 20].strip()}”."
        indentation = self._buffer[self._buffer.rfind("\n", 0, self._at) + 1 : self._at]
        if indentation.strip(" \t[") or not self._buffer.startswith("{", self._at):
            raise BadInput(f"{origin}: {problem} Correct that, or save the rows as JSONL.")
        boundary = re.compile(rf"\n{indentation.replace('[', ' ?')}(?=\{{)|\n(?=\])|\Z")
        while (found := boundary.search(self._buffer, self._at)) and not found[0] and self._read_more_of(origin):
            pass
        self._advance(found.end() if found else len(self._buffer))
        return Skip(origin, problem)

    def keys_after_the_rows(self) -> list[str]:
        self._read_more()
        try:
            rest = _plain_decoder.decode('{"": 0' + self._buffer[self._at :].rstrip().removesuffix("```"))
        except (ValueError, RecursionError):
            rest = None
        if rest is None or any(isinstance(each, list) and each and isinstance(each[0], dict) for each in rest.values()):
            raise BadInput(
                f"{self._file}, line {self._line}: more follows the list of rows. Save the rows to train as JSONL."
            )
        return list(filter(None, rest))

    def _skip_to_a_value(self) -> str:
        while True:
            if len(self._buffer) - self._at < _PIECE_CHARACTERS // 2:
                self._read_more()
            gap = _BETWEEN_ROWS.match(self._buffer, self._at)
            self._advance(gap.end() if gap else self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more_of(self, origin: Origin) -> bool:
        if len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
            raise too_large(origin)
        return self._read_more()

    def _read_more(self) -> bool:
        if piece := self._text.read(_PIECE_CHARACTERS):
            kept = min(self._at, 256)  # enough to see a row's indentation
            self._buffer, self._at = self._buffer[self._at - kept :] + piece, kept
        return bool(piece)
