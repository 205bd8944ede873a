"""What a row says about the worth of its answers: a label, or a choice among several."""

from collections.abc import Sequence
from typing import Any

from moro_core.data.columns import ColumnMap, plain_keys
from moro_core.data.json_values import as_list, truth
from moro_core.data.rows import Record, Unusable


def chosen_candidate(candidates: Any, name: str) -> dict[str, Any]:
    """Return the preferred answer as a message. Bedrock gives each candidate a label, and Gemini a score of 1 or 0."""
    chosen = [
        each
        for each in map(plain_keys, as_list(candidates))
        if each.get("preference_label") == "preferred" or truth(each.get("score"))
    ]
    if len(chosen) != 1:
        raise Unusable(f"{name} should have one preferred answer, but has {len(chosen)}.")
    return {"role": "assistant"} | (plain_keys(chosen[0].get("completion")) or chosen[0])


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
