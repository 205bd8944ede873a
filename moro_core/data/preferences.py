"""What a row says about the worth of its answers: a label, or a choice among several."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moro_core.data.columns import ColumnMap, plain_keys
from moro_core.data.json_values import as_list, truth
from moro_core.data.rows import Record, Unusable
from moro_core.data.turns import Turn

_VERDICTS = {
    **dict.fromkeys(("good", "chosen", "desirable", "+1", "👍"), True),
    **dict.fromkeys(("bad", "rejected", "undesirable", "-1", "👎"), False),
}


def verdict(label: Any) -> bool | None:
    """Return whether a label marks a good answer, or None if it is no verdict."""
    return _VERDICTS.get(str(label).strip().lower(), truth(label))


def candidate(candidates: Any, name: str, *, is_preferred: bool) -> dict[str, Any]:
    """Return one of several answers as a message. Bedrock gives each a label, and Gemini a score of 1 or 0."""
    found = [
        each
        for each in map(plain_keys, as_list(candidates))
        if is_preferred == (each.get("preference_label") == "preferred" or bool(truth(each.get("score"))))
    ]
    if len(found) != 1:
        kind = "preferred" if is_preferred else "rejected"
        raise Unusable(f"{name} should have one {kind} answer, but has {len(found)}.")
    return {"role": "assistant"} | (plain_keys(found[0].get("completion")) or found[0])


def start_of_the_last_answer(turns: Sequence[Turn]) -> int:
    """Return where the reply to the last question begins. With tool calls it has several turns."""
    after = max((place + 1 for place, turn in enumerate(turns) if turn.role == "user"), default=0)
    return next((place for place in range(after, len(turns)) if turns[place].learned), len(turns))


def as_context(turns: Sequence[Turn]) -> list[Turn]:
    return [replace(turn, learned=False) if turn.learned else turn for turn in turns]


def learned_where_they_part(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> list[tuple[Turn, ...]]:
    """Return both conversations with all that they share as the prompt, and the assistant's later turns as answers."""
    both = as_context(chosen), as_context(rejected)
    last = min(map(len, both)) - 1
    shared = next((place for place in range(last) if both[0][place] != both[1][place]), last)
    if any(turns[shared].role != "assistant" for turns in both):
        raise Unusable("its chosen and its rejected answer follow different prompts. Give both the same one.")
    for name, turns in zip(("chosen", "rejected"), both, strict=True):
        if not any(map(_is_an_answer, turns[shared:])):
            raise Unusable(f"its {name} answer is empty. Fill it in, or remove the row.")
    return [
        (*turns[:shared], *(replace(turn, learned=_is_an_answer(turn)) for turn in turns[shared:])) for turns in both
    ]


def implied_prompt(chosen: str, rejected: str) -> str:
    """Return the words that two texts begin with, and leave each at least one more."""
    common = os.path.commonprefix([chosen.rstrip(), rejected.rstrip()])  # noqa: RUF071 (of texts, not of paths)
    words = re.match(r"(.*\S)\s", common, re.DOTALL)
    # Scripts without spaces can be cut anywhere.
    prompt = words[1] if words else "" if common.isascii() else common[: min(len(chosen), len(rejected)) - 1]
    if not prompt.strip():
        raise Unusable("it has no prompt, and its two answers do not begin with one. Add a prompt.")
    return prompt


def _is_an_answer(turn: Turn) -> bool:
    return turn.role == "assistant" and bool(turn.content or turn.calls or turn.reasoning)


def label_is_a_class(records: Sequence[Record], layouts: Sequence[ColumnMap]) -> bool:
    """Return whether the labels are classes, and not thumbs up or down.

    They are if one is 2 or more, or if each always comes with the same answer.
    """
    if any(map(has_a_class_number, records, layouts)):
        return True
    pairs = [
        (_cell(record, layout, "label"), _cell(record, layout, "completion"))
        for record, layout in zip(records, layouts, strict=True)
    ]
    labels = {label for label, _ in pairs}
    return all(label.isdigit() and answer for label, answer in pairs) and len(set(pairs)) == len(labels) < len(pairs)


def has_a_class_number(record: Record, layout: ColumnMap) -> bool:
    return (label := _cell(record, layout, "label")).isdigit() and truth(label) is None


def _cell(record: Record, layout: ColumnMap, part: str) -> str:
    return str(record.fields[layout.columns[part]]) if part in layout.columns else ""
