"""What a row says about the worth of its answers: a label, or a choice among several."""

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


def as_context(turns: Sequence[Turn]) -> list[Turn]:
    return [replace(turn, learned=False) if turn.learned else turn for turn in turns]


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
