"""What a record means: a text, or a conversation with answers to learn."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from moro_core.config.settings import Columns, DatasetSettings, Objective
from moro_core.config.template import as_yaml
from moro_core.data.columns import CHOSEN, SHAPES, ColumnFinder, ColumnMap, guess_columns, plain_keys, plain_name
from moro_core.data.json_values import as_list, as_text, embedded, parsed_if_json, truth
from moro_core.data.parts import system_text
from moro_core.data.preferences import (
    as_context,
    candidate,
    has_a_class_number,
    implied_prompt,
    label_is_a_class,
    learned_where_they_part,
    start_of_the_last_answer,
    verdict,
)
from moro_core.data.rows import Record, Remarks, Skip, Unusable, Unwanted
from moro_core.data.tools import read_tools
from moro_core.data.turns import Turn, is_a_message, read_turns
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from moro_core.text import listed

_FIRST_ROWS = 100  # they decide what holds for the whole file
_LIST_OF_OBJECTS = re.compile(r"""\s*(\{|\[\s*(["']?\{|[\[(\]]))""")
_IF_NO_VERDICT = "If that column means something else, add it to dataset.ignore_columns."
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


class UnknownColumns(BadInput):
    def __init__(self, rows: Sequence[Record], finder: ColumnFinder, dataset: DatasetSettings) -> None:
        names, guess = [name for name in rows[0].fields if name], guess_columns([row.fields for row in rows])
        self.guess = guess if guess and not finder.named and _can_be_read(rows, dataset, guess) else {}
        problem = finder.missing_named(names) or "no columns that moro knows how to train."
        lines = [f"{rows[0].origin}: {problem} The row has: {listed(names, 30) or 'nothing'}."]
        if finder.named:
            flags = " ".join(f"--set dataset.columns.{part}=null" for part in finder.named)
            lines.append(f"Change dataset.columns (./moro.yaml is read by default), or do without it: {flags}")
        elif not self.guess:
            lines.append("A row needs text, or messages, or a prompt and a completion. dataset.columns can name them.")
        else:
            line = as_yaml(self.guess)
            lines += [
                "Say which to train. In a table, a header must name them. This may be it:",
                f"  dataset.columns: {line}",
                f"or as a flag: --set {shlex.quote(f'dataset.columns={line}')}",
            ]
        if finder.layout_of(rows[0].fields).holds_a_pair:
            lines.append("If its rows are pairs of a chosen and a rejected text, set training.objective to dpo.")
        super().__init__("\n".join(lines))


def _can_be_read(records: Sequence[Record], dataset: DatasetSettings, columns: dict[str, str]) -> bool:
    try:
        finder = ColumnFinder(dataset.model_copy(update={"columns": Columns(**columns)}))
    except ValueError:  # a name that no setting can hold
        return False
    for record in records:
        with suppress(Unusable):
            return bool(_Row(record, finder, Remarks()).example(reads_label=False))
    return False


def read_examples(
    rows: Iterable[Record | Skip], dataset: DatasetSettings, remarks: Remarks, objective: Objective = "sft"
) -> Iterator[Example | Skip]:
    """Turn the records of one file into examples."""
    finder, rest = ColumnFinder(dataset, objective), iter(rows)
    first = list(islice(rest, _FIRST_ROWS))
    records = [row for row in first if isinstance(row, Record)]
    layouts = [finder.layout_of(record.fields) for record in records]
    if records and not any(layout.shapes or (objective == "dpo" and layout.holds_a_pair) for layout in layouts):
        raise UnknownColumns(records, finder, dataset)
    if records and (missing := finder.missing_named(list({name: 0 for each in records for name in each.fields}))):
        remarks.add(records[0].origin, missing.rstrip("."))
    reads_label, has_left_out = "label" in finder.named or not label_is_a_class(records, layouts), False
    for row in chain(first, rest):
        if isinstance(row, Skip):
            yield row
            continue
        if has_left_out and "label" not in finder.named and has_a_class_number(row, finder.layout_of(row.fields)):
            raise BadInput(f"{row.origin}: earlier labels of 0 were taken to mark bad answers. {_IF_NO_VERDICT}")
        try:
            if objective == "sft":
                yield _Row(row, finder, remarks).example(reads_label=reads_label)
            else:
                judged = _PreferenceRow(row, finder, remarks)
                yield judged.pair() if objective == "dpo" else judged.labelled()
        except Unusable as reason:
            has_left_out |= isinstance(reason, _BadAnswer)
            yield reason.at(row.origin)


class _BadAnswer(Unwanted):
    pass


class _Row:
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
        turns, name = self._turns(shape)
        if self._candidates:
            self._remark_on_rejected(self._candidates[1])
        return self._conversation(self._in_context(turns), shape, name)

    def _turns(self, shape: str) -> tuple[list[Turn], str]:
        """Return the turns of the row's main columns, and the name of their shape."""
        if self._has("media") and self._value("media") != "[]":
            raise Unwanted(f"its {self._columns['media']} is not empty, and moro trains on text.")
        return self._messages() if shape == "messages" else self._pair()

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
            raise _BadAnswer(f"{reason} {_IF_NO_VERDICT}")
        if self._has("label") and truth(label) is None:
            self._remarks.add(self._origin, f"{self._columns['label']} is taken for no verdict, so the row is trained")

    def _messages(self) -> tuple[list[Turn], str]:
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

    def _pair(self) -> tuple[list[Turn], str]:
        names = [self._columns[part] for part in SHAPES["pair"]]
        name = "Alpaca" if list(map(plain_name, names)) == ["instruction", "output"] else "/".join(names)
        if self._has("input"):
            prompt = [Turn("user", "\n\n".join(filter(None, map(self._text, ("prompt", "input")))))]
        else:
            is_implicit = self._is_chosen("completion") and not self._has("prompt")
            prompt = [] if is_implicit else self._turns_in("prompt", "user")
        answer = self._turns_in("completion", "assistant")
        repeats_the_prompt = answer[0].role != "assistant"
        if repeats_the_prompt:
            return [*as_context(answer[:-1]), answer[-1]], name
        if not prompt:
            raise Unusable(f"{names[0]} is empty. Fill it in, or remove the row.")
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


class _PreferenceRow(_Row):
    """A record as a preference objective reads it. Only its last answer is judged, and so only that is learned."""

    def pair(self) -> Example:
        """Return the example with the chosen answer, which holds the one with the rejected answer."""
        if self._layout.holds_a_pair and self._implies_its_prompt_in_text():
            chosen, rejected = self._required("completion"), self._required(self._rejected_part)
            text = Text(self._origin, chosen, "chosen/rejected text", len(implied_prompt(chosen, rejected)))
            return replace(text, rejected=replace(text, text=rejected))
        shape = self._shape_with_a_prompt()
        turns, name = self._turns(shape)
        prompt = turns[: start_of_the_last_answer(turns)]
        if self._is_chosen("completion") and self._has("completion"):  # the messages may end with any answer
            turns = _after(prompt, self._turns_in("completion", "assistant"))
        both = learned_where_they_part(self._in_context(turns), self._in_context(_after(prompt, self._rejected())))
        winner, loser = (self._conversation(each, shape, f"{name} pairs") for each in both)
        return replace(winner, rejected=loser)

    def labelled(self) -> Example:
        """Return the example with its thumb up or down."""
        if "label" not in self._columns:
            fix = "For pairs, set it to dpo" if self._layout.holds_a_pair else "dataset.columns.label can name one"
            raise Unusable(f"it has no label or kto_tag, which training.objective: kto needs. {fix}.")
        if (is_desirable := verdict(self._value("label"))) is None:
            raise Unusable(f"{self._columns['label']} should be true or false, for a good or a bad answer.")
        shape = self._shape_with_a_prompt()
        turns, name = self._turns(shape)
        turns = self._in_context(turns)
        start = start_of_the_last_answer(turns)
        if start == len(turns):
            raise Unusable("no answer follows its last question. Add one, or remove the row.")
        conversation = self._conversation([*as_context(turns[:start]), *turns[start:]], shape, f"labelled {name}")
        return replace(conversation, is_desirable=is_desirable)

    @property
    def _rejected_part(self) -> str:
        return (
            "rejected_answer"
            if "rejected_answer" in self._columns and "rejected" not in self._finder.named
            else "rejected"
        )

    def _rejected(self) -> list[Turn]:
        if self._candidates:
            candidates, place = self._candidates
            return read_turns([candidate(candidates, place, is_preferred=False)], place)
        if self._rejected_part not in self._columns:
            fix = "For labels, set it to kto" if self._has("label") else "dataset.columns.rejected can name its column"
            raise Unusable(f"it has no rejected answer, which training.objective: dpo needs. {fix}.")
        if isinstance(self._value(self._rejected_part), bool):
            raise Unusable(f"{self._columns[self._rejected_part]} should hold the rejected answer, not true or false.")
        return self._turns_in(self._rejected_part, "assistant")

    def _implies_its_prompt_in_text(self) -> bool:
        is_text = isinstance(parsed_if_json(self._value("completion")), str)
        return is_text and not any(map(self._has, ("prompt", "input", "messages")))

    def _shape_with_a_prompt(self) -> str:
        if (shape := self._shape()) == "text":
            raise Unusable(
                "it is plain text, and a preference needs a prompt and an answer. Name them in dataset.columns."
            )
        return shape

    def _may_hold_messages_as_text(self) -> bool:
        return super()._may_hold_messages_as_text() or self._layout.holds_a_pair or "label" in self._columns


def _after(prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
    """Return the whole conversation of an answer, which may repeat its prompt, with or without the system message."""
    if not answer or answer[0].role == "assistant":
        return [*prompt, *answer]
    lacks_the_system = prompt and prompt[0].role == "system" != answer[0].role
    return [prompt[0], *answer] if lacks_the_system else answer
