"""Small helpers for what moro says to people."""

import difflib
import json
import os
import re
import time
from collections.abc import Iterable, Sequence

LABEL_WIDTH = 18
_CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control codes, so that a name or a sample cannot drive the terminal. Line breaks stay."""
    return text if text.isprintable() else _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


def without_urls(text: str) -> str:
    """Hide the URLs in what a user typed, since that of a notification service holds its password."""
    return re.sub(r"\b(\w{1,30}://)\S+", r"\1...", text)


def nearest(word: str, known: Iterable[str]) -> str | None:
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    return next((by_lower_case[each] for each in difflib.get_close_matches(word.lower(), by_lower_case, n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggest a known word in a sentence with a leading space, or return nothing if none is near."""
    return f" Did you mean {near}?" if (near := nearest(word, known)) else ""


def shared_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071 (text, not paths)


def position(line: int, row: int | None) -> str:
    """Say where a sample is in its file.

    The rows of a JSON array may share a line, and a Parquet file has only rows.
    """
    if row is None:
        return f"line {line}"
    return f"row {row}" if row == line else f"line {line}, row {row}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str], at_most: int = 8) -> str:
    shown = ", ".join(name if len(name) <= 60 else f"{name[:57]}..." for name in names[:at_most])
    return f"{shown} and {len(names) - at_most:,} more" if len(names) > at_most else shown


def setting_text(value: object) -> str:
    """Write a setting's value briefly."""
    if isinstance(value, dict):
        value = {key: part for key, part in value.items() if part is not None}
    if isinstance(value, list) and value:
        return ", ".join(map(setting_text, value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def ending(text: str, characters: int = 300) -> str:
    return text if len(text) <= characters else f"...{text[-characters:]}"


def labelled(label: str, text: str) -> str:
    """Return text as an indented block, with a label before its first line."""
    return f"  {label} ".ljust(LABEL_WIDTH) + text.strip().replace("\n", "\n" + " " * LABEL_WIDTH)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h {minutes:02}m"
    if minutes >= 10:
        return f"{minutes}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def date_and_time(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def time_of_day(moment: float) -> str:
    return time.strftime("%H:%M:%S", time.localtime(moment))


def when(moment: float) -> str:
    """Return the hour and the minute, with the day unless that is plain: it is, within half a day of now."""
    hours = abs(moment - time.time()) / 3600
    return time.strftime("%H:%M" if hours < 12 else "%a %H:%M" if hours < 6 * 24 else "%d %b", time.localtime(moment))


def size(mb: float) -> str:
    return f"{mb / 1024:.1f} GB" if mb >= 1024 else f"{mb:.0f} MB"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
