"""What a record means: a text, or a conversation with answers to learn."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moro_core.config.settings import DatasetSettings
from moro_core.data.records import BrokenRow, Origin, Record, read_records
from moro_core.errors import BadInput
from moro_core.text import did_you_mean

_SHAPES = {"messages": ("messages",), "prompt_completion": ("prompt", "completion"), "text": ("text",)}
_ROLES = ("system", "user", "assistant")
# Ignoring any of these would train something other than what the file says.
_UNREAD_MESSAGE_KEYS = ("tool_calls", "function_call", "reasoning", "reasoning_content", "weight", "loss")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Turn:
    role: str
    content: str


@dataclass(frozen=True)
class Text:
    origin: Origin
    text: str


@dataclass(frozen=True)
class Conversation:
    origin: Origin
    turns: tuple[Turn, ...]
    is_pair: bool = False  # a prompt and its completion, which a base model takes without role names


Example = Text | Conversation


class _Unusable(Exception):
    """Why one row cannot be trained."""


def read_examples(files: Iterable[Path], dataset: DatasetSettings) -> Iterator[Example | BrokenRow]:
    for path in files:
        for position, record in enumerate(read_records(path, dataset.format)):
            if isinstance(record, BrokenRow):
                yield record
                continue
            row = _Row(record, dataset)
            try:
                yield row.example()
            except _Unusable as reason:
                broken = BrokenRow(record.origin, str(reason))
                if position == 0 and not row.shapes_present():  # every other row would say the same
                    raise BadInput(str(broken)) from None
                yield broken


class _Row:
    def __init__(self, record: Record, dataset: DatasetSettings) -> None:
        self._origin, self._fields = record.origin, record.fields
        self._named: dict[str, str] = dataset.columns.model_dump(exclude_none=True)
        chosen = [shape for shape, parts in _SHAPES.items() if any(part in self._named for part in parts)]
        self._shapes = [dataset.format] if dataset.format in _SHAPES else chosen or list(_SHAPES)

    def example(self) -> Example:
        shapes = self.shapes_present()
        if not shapes or (shapes == ["text"] and "text" not in self._named and self._has_half_a_pair()):
            raise _Unusable(self._missing_columns())
        filled = (shape for shape in shapes if any(self._value(part) for part in _SHAPES[shape]))
        shape = next(filled, shapes[0])
        if shape == "text":
            return Text(self._origin, self._text("text"))
        turns = [Turn("system", self._text("system"))] if str(self._value("system") or "").strip() else []
        if shape == "messages":
            turns += _turns(self._value("messages"))
        else:
            turns += [Turn("user", self._text("prompt")), Turn("assistant", self._text("completion"))]
        return Conversation(self._origin, tuple(turns), is_pair=shape != "messages")

    def shapes_present(self) -> list[str]:
        if any(self._column(part) is None for part in self._named if part != "system"):
            return []
        return [shape for shape in self._shapes if all(self._column(part) for part in _SHAPES[shape])]

    def _has_half_a_pair(self) -> bool:
        return len(self._shapes) > 1 and bool(self._value("prompt") or self._value("completion"))

    def _column(self, part: str) -> str | None:
        wanted = self._named.get(part, part)
        if wanted in self._fields:
            return wanted
        return next((name for name in self._fields if name.strip().lower() == wanted.lower()), None)

    def _value(self, part: str) -> Any:
        column = self._column(part)
        return self._fields[column] if column else None

    def _text(self, part: str) -> str:
        return _as_text(self._value(part), self._column(part) or part)

    def _missing_columns(self) -> str:
        names = [name for name in self._fields if name]
        found = f"The row has: {', '.join(name[:40] for name in names[:20]) or 'nothing'}."
        for part, column in self._named.items():
            if self._column(part) is None:
                return f"no column {column}, which dataset.columns.{part} names.{did_you_mean(column, names)} {found}"
        wanted = ", or ".join(" and ".join(_SHAPES[shape]) for shape in self._shapes)
        return (
            f"expected {wanted}. {found} Say which to train with dataset.columns, for example "
            "--set dataset.columns.prompt=COLUMN --set dataset.columns.completion=COLUMN. "
            "In a table, the header comes first."
        )


def _as_text(value: Any, name: str) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if value is None or (isinstance(value, str) and not value.strip()):
        raise _Unusable(f"{name} is empty. Fill it in, or remove the row.")
    if not isinstance(value, str):
        raise _Unusable(f"{name} should be text, but is a {type(value).__name__}.")
    if _SURROGATE.search(value):
        raise _Unusable(f"{name} is not valid Unicode. Save the file as UTF-8.")
    return value


def _turns(messages: Any) -> list[Turn]:
    if isinstance(messages, str):  # a cell of a table
        try:
            messages = json.loads(messages, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            messages = None
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise _Unusable('messages should be a JSON list, like [{"role": "user", "content": "..."}, ...].')
    turns = []
    for number, message in enumerate(messages, start=1):
        role = message.get("role")
        if role not in _ROLES:
            raise _Unusable(f"message {number} has the role {role!r}. The roles are {', '.join(_ROLES)}.")
        if unread := next((key for key in _UNREAD_MESSAGE_KEYS if message.get(key) not in (None, [], "")), None):
            raise _Unusable(f"message {number} has {unread}, which moro does not read. Keep role and content only.")
        content = message.get("content")
        is_blank_system = role == "system" and content == ""
        turns.append(Turn(role, "" if is_blank_system else _as_text(content, f"the content of message {number}")))
    if not any(turn.role == "assistant" for turn in turns):
        raise _Unusable(
            "no message is the assistant's, so there is nothing to learn. Add an answer, or remove the row."
        )
    return turns
