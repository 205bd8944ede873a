"""JSON as data files need it: numbers stay as they were written, and a repeated key is an error.

Also the helpers that take a value of a row for text, a list or a truth value.
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from moro_core.data.rows import MAX_NESTING, Unusable

_UNDECODED = re.compile("[\ud800-\udfff]")  # what `surrogateescape` leaves of a byte that the encoding lacks
# With the words that Excel writes in other languages.
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "1.0", "wahr", "vrai", "verdadero", "vero", "verdadeiro"), True),
    **dict.fromkeys(("false", "no", "0", "0.0", "falsch", "faux", "falso"), False),
}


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


def parsed_if_json(value: Any) -> Any:
    """Return the list or the object that a table's cell holds as text, and any other value as it is."""
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        with suppress(Unusable):
            return embedded(value, "")
    return value


def _parsed(text: str) -> Any:
    try:
        return decoder.decode(text)
    except ValueError:
        return json.loads(json.dumps(ast.literal_eval(text)))


def as_text(value: Any, name: str) -> str:
    """Return a value as text, which is empty for a missing one."""
    if isinstance(value, str):
        if not value.isascii() and _UNDECODED.search(value):
            raise Unusable(f"{name} has bytes that are not text. Save the file as UTF-8, or set dataset.encoding.")
        return value if value.strip() else ""
    if isinstance(value, dict | list):
        raise Unusable(f"{name} should be text, but is {'a list' if isinstance(value, list) else 'an object'}.")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def truth(value: Any) -> bool | None:
    return _TRUTH.get(str(value).strip().lower()) if isinstance(value, int | float | str) else None


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def first_of(fields: Mapping[str, Any], *keys: str) -> Any:
    """Return the value of the first of these keys that has one."""
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def built_in(value: Any, name: str) -> Any:
    """Return a value in only the built-in types, which is all that a template may see."""
    return json.loads(as_text(json.dumps(value, ensure_ascii=False), name))
