"""What a reader yields: a row with its place in a file, or the reason why it has none to give."""

from collections.abc import Iterator
from typing import Any

import msgspec

from moro_core.errors import BadInput
from moro_core.run.ledger import Origin

MAX_ROW_CHARACTERS = 8_000_000
MAX_NESTING = 64


class Record(msgspec.Struct):
    origin: Origin
    fields: dict[str, Any]


class Skip(msgspec.Struct, array_like=True, gc=False):
    origin: Origin
    reason: str
    broken: bool = True  # False for a sound row that is not to be trained

    def __str__(self) -> str:
        return f"{self.origin}: {self.reason}"


class Unusable(Exception):
    """Why one row cannot be trained."""

    broken = True

    def at(self, origin: Origin) -> Skip:
        return Skip(origin, str(self), self.broken)


class Unwanted(Unusable):
    """The row is sound, and is left out on purpose."""

    broken = False


class Remarks(msgspec.Struct):
    """What a user should know about how the data was read. Each is told once, with its first place."""

    seen: dict[str, tuple[Origin, int]] = {}

    def add(self, origin: Origin, remark: str) -> None:
        first, count = self.seen.get(remark, (origin, 0))
        self.seen[remark] = first, count + 1

    def __iter__(self) -> Iterator[str]:
        for remark, (origin, count) in self.seen.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            yield f"{origin.brief}{others}: {remark}"


def too_large(origin: Origin) -> BadInput:
    return BadInput(f"{origin}: a row may hold {MAX_ROW_CHARACTERS:,} characters. Split this one, or remove it.")


def too_deep(origin: Origin) -> BadInput:
    return BadInput(f"{origin}: a row may be nested {MAX_NESTING} levels deep. Flatten this one, or remove it.")
