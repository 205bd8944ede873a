"""What a record means: a text, or a conversation with answers to learn."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from moro_core.data.columns import CHOSEN, SHAPES, ColumnFinder, ColumnMap, plain_keys, plain_name
from moro_core.data.json_values import as_list, as_text, embedded, parsed_if_json, truth
from moro_core.data.parts import system_text
from moro_core.data.preferences import (
    as_context,
    candidate,
    verdict,
)
from moro_core.data.rows import Record, Remarks, Unusable, Unwanted
from moro_core.data.tools import read_tools
from moro_core.data.turns import Turn, is_a_message, read_turns
from moro_core.run.ledger import Origin
from moro_core.text import listed

_LIST_OF_OBJECTS = re.compile(r"""\s*(\{|\[\s*(["']?\{|[\[(\]]))""")
IF_NO_VERDICT = "If that column means something else, add it to dataset.ignore_columns."
_ONE_EXCHANGE = ["user", "assistant"]


@dataclass(frozen=True, kw_only=True)
class _Judged:
    """What a preference objective knows of an example's answer."""

    rejected: "Example | None" = None  # for DPO: the same prompt with the answer that lost
    is_desirable: bool = True  # for KTO


@dataclass(frozen=True)
class Text(_Judged):
    origin: Origin
    text: str
    shape: str = "plain text"
    answer_start: int = 0  # in characters; what comes before it is not learned


@dataclass(frozen=True)
class Gap(Text):
    """Stands in, with no target, for a skipped row that a run's order of rows still counts."""


@dataclass(frozen=True)
class Conversation(_Judged):
    origin: Origin
    turns: tuple[Turn, ...]
    tools: tuple[dict[str, Any], ...] = ()
    is_pair: bool = False  # a prompt and its completion, which a base model takes without role names
    shape: str = "messages"


Example = Text | Conversation


class BadAnswer(Unwanted):
    """A label marks the row as one not to imitate."""


class RowReader:
    """Reads one record for supervised training."""

    def __init__(self, record: Record, finder: ColumnFinder, remarks: Remarks) -> None:
        self._origin, self._fields, self._finder, self._remarks = record.origin, record.fields, finder, remarks
        self._layout: ColumnMap = finder.layout_of(record.fields)
        self._columns = self._layout.columns
        self._candidates: tuple[Any, str] | None = None  # several answers and their place, once they have been met

    def example(self, *, reads_label: bool) -> Example:
        shape = self._shape()
        self._read_rejected(shape)
        if shape == "text":
            return Text(self._origin, self._required("text"))
        self._refuse_a_bad_answer(reads_label)
        self._refuse_media()
        turns, name = self._messages() if shape == "messages" else self._pair()
        if self._candidates:
            self._remark_on_rejected(self._candidates[1])
        return self._conversation(self._in_context(turns), shape, name)

    def _refuse_media(self) -> None:
        if self._has("media") and self._value("media") != "[]":
            raise Unwanted(f"its {self._columns['media']} is not empty, and moro trains on text.")

    def _in_context(self, turns: list[Turn]) -> list[Turn]:
        return [*self._system(turns), *self._history(), *turns]

    def _conversation(self, turns: Sequence[Turn], shape: str, name: str) -> Conversation:
        if not any(turn.role == "assistant" and (turn.content or turn.calls or turn.reasoning) for turn in turns):
            raise Unusable(
                "no message is the assistant's, so there is nothing to learn. Add an answer, or remove the row."
            )
        if not any(turn.learned for turn in turns):
            raise Unwanted("every answer in it is marked as not to be trained.")
        if any(turn.role == "assistant" and not (turn.content or turn.calls or turn.reasoning) for turn in turns):
            self._remarks.add(self._origin, "an empty answer is kept as context, and is not trained")
        tools = self._tools(shape)
        is_pair = (
            shape == "pair" and not tools and [turn.role for turn in turns if turn.role != "system"] == _ONE_EXCHANGE
        )
        return Conversation(self._origin, tuple(turns), tools, is_pair, name)

    def _shape(self) -> str:
        shape = self._likeliest_shape()
        if unused := self._layout.unused[shape]:
            self._remarks.add(self._origin, f"these columns are not read: {unused}")
        return shape

    def _likeliest_shape(self) -> str:
        shapes = self._layout.shapes
        if len(shapes) > 1:
            shapes = shapes[1:] if shapes[0] == "messages" and not self._looks_like_a_list("messages") else shapes
            return next((shape for shape in shapes if any(map(self._has, SHAPES[shape]))), shapes[0])
        halves = [
            part for part in SHAPES["pair"] if plain_name(self._columns.get(part, "")) == part and self._has(part)
        ]
        if not shapes or (shapes == ("text",) and halves and len(self._finder.shapes) > 1):
            wanted = ", or ".join(" and ".join(SHAPES[shape]) for shape in self._finder.shapes)
            problem = self._finder.missing_named(list(self._fields)) or f"expected {wanted}."
            raise Unusable(f"{problem} The row has: {listed(list(self._fields), 20) or 'nothing'}.")
        return shapes[0]

    def _read_rejected(self, shape: str) -> None:
        """Say that a rejected answer is not trained. Without a chosen one, `rejected` may be a tick against the row."""
        has_chosen = any(map(self._is_chosen, ("completion", *SHAPES[shape])))
        rejected = self._value("rejected")
        if not has_chosen and (truth(rejected) or rejected in ("x", "X")):
            raise Unwanted("it is marked as rejected.")
        is_an_answer = self._has("rejected") and (has_chosen or (truth(rejected) is None and shape != "text"))
        if is_an_answer or (self._has("rejected_answer") and shape != "text"):
            column = self._columns["rejected" if is_an_answer else "rejected_answer"]
            self._remark_on_rejected(column)

    def _remark_on_rejected(self, place: str) -> None:
        remark = f"the rejected answer (in {place}) is not trained, only the chosen one"
        self._remarks.add(self._origin, f"{remark}. training.objective: dpo learns from both")

    def _is_chosen(self, part: str) -> bool:
        return plain_name(self._columns.get(part, "")) in CHOSEN

    def _refuse_a_bad_answer(self, reads_label: bool) -> None:
        label = self._value("label") if reads_label else None
        if verdict(label) is False:
            reason = (
                f"its {self._columns['label']} marks it as a bad answer, which only training.objective: kto trains."
            )
            raise BadAnswer(f"{reason} {IF_NO_VERDICT}")
        if self._has("label") and truth(label) is None:
            self._remarks.add(self._origin, f"{self._columns['label']} is taken for no verdict, so the row is trained")

    def _messages_column(self) -> tuple[list[Turn], str]:
        """Return the turns in the column of messages, with any preferred candidate, and the shape's name."""
        column = self._columns["messages"]
        if not self._has("messages"):
            raise Unusable(f"{column} is empty. Fill it in, or remove the row.")
        turns = read_turns(messages := embedded(self._value("messages"), column), column)
        name = "ShareGPT" if messages and "from" in messages[0] else "messages"
        if turns and (candidates := plain_keys(messages[-1]).get("candidates")):  # Bedrock
            return [*as_context(turns[:-1]), *self._chosen_of(candidates, "candidates")], name
        if self._has("candidates"):  # Gemini
            candidates = embedded(self._value("candidates"), place := self._columns["candidates"])
            return [*as_context(turns), *self._chosen_of(candidates, place)], name
        return turns, name

    def _messages(self) -> tuple[list[Turn], str]:
        turns, name = self._messages_column()
        if self._is_chosen("messages") and "messages" not in self._finder.named:  # the prompt is implicit
            return [*as_context(turns[:-1]), *turns[-1:]], name
        if turns and turns[-1].role != "assistant" and self._has("completion"):
            answer, prompt = self._turns_in("completion", "assistant"), as_context(turns)
            repeats_the_prompt = as_context(answer[: len(prompt)]) == prompt
            return [*prompt, *(answer[len(prompt) :] if repeats_the_prompt else answer)], name
        return turns, name

    def _chosen_of(self, candidates: Any, place: str) -> list[Turn]:
        self._candidates = candidates, place
        return read_turns([candidate(candidates, place, is_preferred=True)], place)

    def _prompt_columns(self) -> tuple[list[Turn], str]:
        """Return the turns of a prompt that has its completion beside it, and the shape's name."""
        names = [self._columns[part] for part in SHAPES["pair"]]
        name = "Alpaca" if list(map(plain_name, names)) == ["instruction", "output"] else "/".join(names)
        if self._has("input"):
            return [Turn("user", "\n\n".join(filter(None, map(self._text, ("prompt", "input")))))], name
        is_implicit = self._is_chosen("completion") and not self._has("prompt")
        return [] if is_implicit else self._turns_in("prompt", "user"), name

    def _pair(self) -> tuple[list[Turn], str]:
        prompt, name = self._prompt_columns()
        answer = self._turns_in("completion", "assistant")
        repeats_the_prompt = answer[0].role != "assistant"
        if repeats_the_prompt:
            return [*as_context(answer[:-1]), answer[-1]], name
        if not prompt:
            raise Unusable(f"{self._columns['prompt']} is empty. Fill it in, or remove the row.")
        return [*as_context(prompt), *answer], name

    def _turns_in(self, part: str, role: str) -> list[Turn]:
        """Return the turns of a prompt or a completion, which is text or has messages of its own."""
        messages = as_list(self._request().get("messages") if part == "prompt" else None) or as_list(self._value(part))
        if self._may_hold_messages_as_text() and len(messages) == 1:
            in_the_cell = as_list(parsed_if_json(messages[0]))
            messages = in_the_cell if all(map(is_a_message, in_the_cell)) else messages
        if messages and isinstance(messages[0], dict) and messages[0].keys() & {"role", "from"}:
            return read_turns(messages, self._columns[part])
        return [Turn(role, self._required(part), learned=role == "assistant")]

    def _may_hold_messages_as_text(self) -> bool:
        """Return whether a cell with messages in JSON stands for those. In most rows it is meant as text."""
        return self._is_chosen("completion")

    def _request(self) -> dict[str, Any]:
        """Return the prompt if it is an object with messages and tools, as in OpenAI's preference files."""
        prompt = parsed_if_json(self._value("prompt")) if self._is_chosen("completion") else self._value("prompt")
        return prompt if isinstance(prompt, dict) and isinstance(prompt.get("messages"), list) else {}

    def _tools(self, shape: str) -> tuple[dict[str, Any], ...]:
        if shape == "pair" and (tools := self._request().get("tools")):
            return read_tools(tools, f"{self._columns['prompt']}.tools")
        return read_tools(self._value("tools"), self._columns["tools"]) if self._has_a_list("tools") else ()

    def _system(self, turns: list[Turn]) -> list[Turn]:
        text = system_text(self._value("system"), self._columns["system"]) if self._has("system") else ""
        return [Turn("system", text)] if text and turns[:1] != [Turn("system", text)] else []

    def _history(self) -> Iterator[Turn]:
        if not self._has_a_list("history"):
            return
        history = embedded(self._value("history"), column := self._columns["history"])
        if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            for question, answer in ((as_text(each, column) for each in pair) for pair in history):
                yield from (Turn("user", question), Turn("assistant", answer, learned=bool(answer)))
        elif isinstance(history, list) and all(isinstance(message, dict) for message in history):
            yield from read_turns(history, column)
        else:
            raise Unusable(f'{column} should be a list of pairs, like [["question", "answer"], ...].')

    def _value(self, part: str) -> Any:
        return self._fields[self._columns[part]] if part in self._columns else None

    def _has(self, part: str) -> bool:
        value = self._value(part)
        return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})

    def _has_a_list(self, part: str) -> bool:
        """Return whether a column holds a list. One called history or tools may hold unrelated prose."""
        if self._has(part) and not self._looks_like_a_list(part):
            self._remarks.add(self._origin, f"{self._columns[part]} is not a chat's {part}, and is not trained")
            return False
        return self._has(part)

    def _looks_like_a_list(self, part: str) -> bool:
        value = self._value(part)
        start = value if isinstance(value, str) else str(value[:1] if isinstance(value, list) else value)
        return part in self._finder.named or bool(_LIST_OF_OBJECTS.match(start))

    def _text(self, part: str) -> str:
        if isinstance(value := self._value(part), dict) and "0" in value:
            raise Unusable(f'{self._columns[part]} is a whole column. With pandas, save with orient="records".')
        return as_text(self._value(part), self._columns[part]) if self._has(part) else ""

    def _required(self, part: str) -> str:
        if text := self._text(part):
            return text
        raise Unusable(f"{self._columns[part]} is empty. Fill it in, or remove the row.")
