"""JSON as data files need it: numbers stay as they were written, and a repeated key is an error."""

import ast
import json
from collections import Counter
from typing import Any

from moro_core.data.rows import MAX_NESTING, Unusable


class Number(float):
    """A number that remembers how it was written: as an answer, 1.50 is not 1.5."""

    written: str

    def __new__(cls, written: str) -> "Number":
        number = super().__new__(cls, written)
        number.written = written
        return number

    def __str__(self) -> str:
        return self.written


class RepeatedKey(Unusable):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise RepeatedKey(f"the key {key[:40]} is there twice. Keep one of them.")
    return fields


def _integer(written: str) -> int | str:
    return int(written) if len(written) < 1000 else written  # Python refuses to convert thousands of digits


# pandas writes a missing value as NaN.
decoder = json.JSONDecoder(
    parse_float=Number, parse_int=_integer, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (
            each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)
        )
        if not (level := [child for some in children for child in some if isinstance(child, dict | list)]):
            return False
    return True


def embedded(value: Any, name: str) -> Any:
    """Parse a list or an object that a table's cell holds as text: as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return value
    try:
        value = _parsed(value.strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise Unusable(f"{name} is not valid JSON.") from None
    if is_too_deep(value):
        raise Unusable(f"{name} is nested more than {MAX_NESTING} levels deep.")
    return value


def _parsed(text: str) -> Any:
    try:
        return decoder.decode(text)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text)))
