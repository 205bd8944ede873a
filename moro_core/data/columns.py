"""Which of a row's columns plays which part."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from moro_core.config.settings import DatasetSettings, Objective
from moro_core.data.json_values import as_list, parsed_if_json
from moro_core.text import did_you_mean, listed

CHOSEN = ("chosen", "preferred_output", "chosen_response", "chosen_answer", "chosen_messages")
CHECKS = {  # what `moro eval` holds an answer to
    "must_contain": ("must_contain", "must_include"),
    "must_not_contain": ("must_not_contain", "must_not_include"),
    "must_match": ("must_match",),
}
# By preference.
_NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat"),
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "inputs"),
    "completion": (
        "completion",
        "output",
        "response",
        "answer",
        "chosen",
        "solution",
        "assistant",
        "target",
        "targets",
        *CHOSEN[1:],
    ),
    "text": ("text",),
    "input": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "label": ("label", "kto_tag"),
    "rejected": ("rejected", "is_rejected"),  # a tick, or the rejected answer
    "rejected_answer": ("non_preferred_output", "rejected_response", "rejected_answer", "rejected_messages"),
    "candidates": ("completions",),
    "media": ("images", "image", "videos", "video", "audios", "audio"),
    **CHECKS,
}
SHAPES = {"messages": ("messages",), "pair": ("prompt", "completion"), "text": ("text",)}
_SHAPE_OF_FORMAT = {"messages": "messages", "sharegpt": "messages", "prompt_completion": "pair", "alpaca": "pair"}
_PARTS_BESIDE = ("system", "history", "tools", "label", "rejected", "rejected_answer", "candidates", "media")
_MAY_HOLD_A_CHAT = {"contents", *CHOSEN}  # or text, so that only their values tell
_IDENTIFIER = re.compile(r"|(\w+_)?(id|uid|uuid|idx|index)|unnamed:_\d+|__index_level_\d+__")
_LIKE_A_PROMPT = re.compile(r"prompt|quest|quer|ask|instr|input|dialog|source|src|article|document|user|^q$|frage")
_LIKE_AN_ANSWER = re.compile(r"compl|answ|repl|resp|output|summ|target|tgt|note|result|^a$|antwort")


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a column's name. `System Prompt `, `systemPrompt` and `system-prompt` are all `system_prompt`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unicodedata.normalize("NFKC", name).strip(" \t\ufeff\u200b"))
    return re.sub(r"[\s-]+", "_", spaced).lower()


def plain_keys(value: Any) -> dict[str, Any]:
    """Return an object's members that are not null, under their plain names. Any other value has none."""
    return {plain_name(key): each for key, each in value.items() if each is not None} if isinstance(value, dict) else {}


@dataclass(frozen=True)
class ColumnMap:
    """Which column plays which part, in rows that have the same columns."""

    columns: Mapping[str, str]  # by part
    shapes: tuple[str, ...]  # that those columns can make, by preference
    unused: Mapping[str, str]  # by shape: the columns that it leaves out, in words

    @property
    def holds_a_pair(self) -> bool:
        has_chosen = "completion" in self.columns or "messages" in self.columns
        return has_chosen and ("rejected" in self.columns or "rejected_answer" in self.columns)


class ColumnFinder:
    def __init__(self, dataset: DatasetSettings, objective: Objective = "sft") -> None:
        self._reads_pairs = objective == "dpo"
        self.named: dict[str, str] = dataset.columns.model_dump(exclude_none=True)
        self._ignored = set(map(plain_name, dataset.ignore_columns))
        declared = "text" if dataset.format == "text" else _SHAPE_OF_FORMAT.get(dataset.format)
        telling = self.named.keys() - ({"completion"} if objective != "sft" else set())  # it may follow messages
        chosen = [shape for shape, parts in SHAPES.items() if not telling.isdisjoint(parts)]
        self.shapes = [declared] if declared else chosen or list(SHAPES)
        self.layout = lru_cache(maxsize=256)(self._layout)

    def count_known(self, names: Sequence[str]) -> int:
        """Return how many of these names it takes to make a row shape, or 0 if they make none."""
        return max((len(SHAPES[shape]) for shape in self.layout(tuple(names)).shapes), default=0)

    def layout_of(self, fields: Mapping[str, Any]) -> ColumnMap:
        """Return the layout of a row. If its names make no shape, Gemini's contents or a chosen chat may."""
        layout = self.layout(tuple(fields))
        if layout.shapes or "messages" in self.named:
            return layout
        names = (name for name in fields if plain_name(name) in _MAY_HOLD_A_CHAT - self._ignored)
        chat = next((name for name in names if is_a_chat(fields[name])), None)
        return self.layout(tuple(fields), chat) if chat else layout

    def _layout(self, names: tuple[str, ...], chat: str | None = None) -> ColumnMap:
        names = tuple(name for name in names if plain_name(name) not in self._ignored)
        by_plain_name = {plain_name(name): name for name in reversed(names)} | {name: name for name in names}
        named = {
            part: by_plain_name.get(name) or by_plain_name.get(plain_name(name)) for part, name in self.named.items()
        }
        if chat:
            named["messages"] = chat
        columns = {part: column for part, column in named.items() if column}
        for part in _NAMES:
            if part not in self.named and (column := self._by_convention(part, by_plain_name, columns)):
                columns[part] = column
        shapes = tuple(shape for shape in self.shapes if all(part in columns for part in SHAPES[shape]))
        unused = {shape: listed(_unused(names, columns, shape)) for shape in shapes}
        if "pair" in unused and "input" not in columns and by_plain_name.get("input") not in (None, *columns.values()):
            unused["pair"] += " (dataset.columns.input adds one to the prompt)"
        return ColumnMap(columns, shapes, unused)

    def _by_convention(self, part: str, present: Mapping[str, str], taken: Mapping[str, str]) -> str | None:
        candidates: Iterable[str] = _NAMES[part]
        if part == "prompt" and "instruction" in present and "completion" not in present:
            candidates = ("instruction",)  # beside an instruction, a prompt is its formatted copy
        if part == "prompt" and "assistant" in present:
            candidates = (*candidates, "user", "human")  # alone, a user is more likely a name
        if part == "completion" and self._reads_pairs:
            candidates = (*CHOSEN, *candidates)
        is_gemini = plain_name(taken.get("messages", "")) == "contents"
        if part == "system" and is_gemini:
            candidates = ("system_instruction", *candidates)
        if part == "candidates" and not is_gemini:
            return None
        if part == "tools" and "messages" in taken:
            candidates = (*candidates, "tool_config")  # Bedrock
        if part == "input" and ("prompt" in self.named or plain_name(taken.get("prompt", "")) == "prompt"):
            return None
        return next(
            (present[name] for name in candidates if name in present and present[name] not in taken.values()), None
        )

    def missing_named(self, names: Sequence[str]) -> str | None:
        found = self.layout(tuple(names)).columns
        for part, column in self.named.items():
            if part not in found:
                return f"no column {column}, which dataset.columns.{part} names.{did_you_mean(column, names)}"
        return None


def is_a_chat(value: Any) -> bool:
    messages = as_list(parsed_if_json(value))
    keys = plain_keys(messages[0]).keys() if messages else set()
    return "parts" in keys or (len(messages) > 1 and bool(keys & {"role", "from"}))


def _unused(names: Sequence[str], columns: Mapping[str, str], shape: str) -> list[str]:
    parts = SHAPES[shape] + (() if shape == "text" else (*_PARTS_BESIDE, "input" if shape == "pair" else "completion"))
    return unread(names, columns, parts)


def unread(names: Sequence[str], columns: Mapping[str, str], parts: Sequence[str]) -> list[str]:
    """Return the names of a row's columns that play none of `parts`, and may hold more than an identifier."""
    used = {columns.get(part) for part in (*parts, *CHECKS)}
    return [name for name in names if name not in used and not _IDENTIFIER.fullmatch(plain_name(name))]


def guess_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Return the likeliest `dataset.columns` for rows whose columns have no known names."""
    sizes = {name: sum(len(str(row.get(name) or "")) for row in rows) for name in rows[0] if name}
    if rows[0].keys() & {"role", "from"}:  # these are messages
        return {}
    for name, value in rows[0].items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return {"messages": name}
    sizes = {name: size for name, size in sizes.items() if "rejected" not in plain_name(name)}
    content = [name for name in sizes if not _IDENTIFIER.fullmatch(plain_name(name))] or list(sizes)
    longest = sorted(content, key=lambda name: -sizes[name])
    if len(longest) < 2:
        return {"text": longest[0]} if longest else {}
    prompt = next((name for name in longest if _LIKE_A_PROMPT.search(plain_name(name))), None)
    answer = next((name for name in longest if name != prompt and _LIKE_AN_ANSWER.search(plain_name(name))), None)
    rest = sorted(
        [name for name in longest if name not in (prompt, answer)][: 2 - bool(prompt or answer)], key=content.index
    )
    prompt = prompt or rest.pop(0)
    return {} if plain_name(prompt) == "label" else {"prompt": prompt, "completion": answer or rest.pop(0)}
