"""What can be said of one answer without a model: whether it repeats itself, is JSON, calls a tool or passes checks."""

import json
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from moro_core.data.json_values import as_list, as_text, embedded
from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn

_RUN_OF_TOKENS, _MOSTLY = 4, 0.5
_SECONDS_FOR_A_PATTERN = 1.0
_FENCED = re.compile(r"```\w*\n(.*)```", re.DOTALL)


@dataclass(frozen=True)
class AnswerChecks:
    """What the user asks of the answer to a row."""

    must_contain: Sequence[str] = ()
    must_not_contain: Sequence[str] = ()
    must_match: Sequence[re.Pattern[str]] = ()

    @classmethod
    def in_cells(cls, cells: Mapping[str, Any]) -> "AnswerChecks":
        """Read the cells of a row, given by their checks' names. Each holds a text, or a list of texts."""
        texts = {name: _texts_in(cell, name) for name, cell in cells.items()}
        patterns = [_compiled(pattern) for pattern in texts.get("must_match", ())]
        return cls(texts.get("must_contain", ()), texts.get("must_not_contain", ()), patterns)

    def __bool__(self) -> bool:
        return bool(self.must_contain or self.must_not_contain or self.must_match)

    def failed_by(self, answer: str) -> Iterator[str]:
        """Yield each check that an answer fails, in words."""
        yield from (f"lacks “{text}”" for text in self.must_contain if text not in answer)
        yield from (f"contains “{text}”" for text in self.must_not_contain if text in answer)
        for pattern in self.must_match:
            try:
                with _within(_SECONDS_FOR_A_PATTERN):
                    found = pattern.search(answer)
            except TimeoutError:
                yield f"takes too long to match against “{pattern.pattern}”"
            else:
                if not found:
                    yield f"does not match “{pattern.pattern}”"


def repeats_itself(ids: Sequence[int]) -> bool:
    """Return whether most runs of four tokens in a text have come before."""
    runs = [tuple(ids[start : start + _RUN_OF_TOKENS]) for start in range(len(ids) - _RUN_OF_TOKENS + 1)]
    return len(set(runs)) < _MOSTLY * len(runs)


def is_json(text: str, *, may_be_fenced: bool) -> bool:
    """Return whether a text is a JSON object or array, and nothing else."""
    fenced = _FENCED.fullmatch(text) if may_be_fenced else None
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(fenced[1] if fenced else text, parse_constant=_refuse), dict | list)
    return False


def makes_the_same_calls(answer: str, reference: str, turn: Turn) -> bool:
    """Return whether an answer makes a turn's tool calls and no others, in the form that `reference` shows.

    Each chat template has its own form, so the texts are compared. Words beside the calls, white space outside of
    JSON, the order of JSON's keys and the id of a call do not count.
    """
    expected, written = _canonical(reference.replace(turn.content.strip(), "", 1)), _canonical(answer)
    before, found, after = written.partition(expected)
    opening = re.split(r"\{|" + re.escape(turn.calls[0].name), expected)[0] or expected[0]
    return bool(found) and opening not in before and opening not in after


def _canonical(text: str) -> str:
    pieces, decoder = [], json.JSONDecoder(object_hook=_without_a_calls_id, parse_float=_whole_if_possible)
    while text:
        words, brace, rest = text.partition("{")
        pieces.append("".join(words.split()))
        try:
            value, end = decoder.raw_decode(brace + rest)
        except (ValueError, RecursionError):
            pieces.append(brace)
            text = rest
        else:
            pieces.append(json.dumps(value, sort_keys=True))
            text = rest[end - 1 :]
    return "".join(pieces)


def _without_a_calls_id(value: dict[str, Any]) -> dict[str, Any]:
    is_a_call = value.keys() >= {"name", "arguments"}
    return {key: each for key, each in value.items() if not (is_a_call and key == "id")}


def _whole_if_possible(written: str) -> float:
    return int(number) if (number := float(written)).is_integer() else number


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _texts_in(cell: Any, name: str) -> list[str]:
    if isinstance(cell, str) and re.fullmatch(r"""\[\s*(["'].*["'],?\s*)?\]""", cell.strip(), re.DOTALL):
        with suppress(Unusable):  # or it is a pattern, such as ["']
            cell = embedded(cell, name)
    texts = (each if isinstance(each, str) else as_text(each, name) for each in as_list(cell))
    return [text for text in texts if text.strip(" ")]


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise Unusable(f"must_match is not a regular expression: {error}. Correct it, or use must_contain.") from None


@contextmanager
def _within(cpu_seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in a search that takes longer, as a pattern such as (a+)+$ can for ever."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
