"""A record as DPO and KTO read it: a prompt, and the answers to it that are judged."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from moro_core.data.columns import is_a_chat, unread
from moro_core.data.examples import Example, RowReader, Text
from moro_core.data.json_values import truth
from moro_core.data.preferences import as_context, candidate, verdict
from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn, read_turns
from moro_core.text import listed


class PreferenceReader(RowReader):
    """Reads one record for a preference objective. Only the answers that it judges are learned."""

    def pair(self) -> Example:
        """Return the example with the chosen answer, which holds the one with the rejected answer."""
        if self._layout.holds_a_pair and not self._columns.keys() & {"prompt", "messages"}:
            if others := unread(list(self._fields), self._columns, ("completion", self._rejected_part)):
                remark = f"these columns are not read: {listed(others)}"
                self._remarks.add(self._origin, f"{remark}. If one holds the prompt, name it in dataset.columns.prompt")
            if not is_a_chat(self._value("completion")):
                return self._pair_of_texts()
            prompt, chosen, shape, name = (
                list[Turn](),
                self._turns_in("completion", "assistant"),
                "messages",
                "messages",
            )
        else:
            prompt, chosen, name = self._prompt_and_answer(shape := self._shape())
        both = (self._in_context(self._whole(prompt, answer)) for answer in (chosen, self._rejected_answer()))
        winner, loser = (self._conversation(each, shape, f"{name} pairs") for each in _learned_where_they_part(*both))
        return replace(winner, rejected=loser)

    def labelled(self) -> Example:
        """Return the example with its thumb up or down, which is for its last answer."""
        is_a_tick = truth(self._value(self._rejected_part)) is not None and not self._is_chosen("completion")
        if self._has(self._rejected_part) and not is_a_tick:
            raise Unusable("it is a pair, and training.objective: kto needs single answers. For pairs, set it to dpo.")
        if "label" not in self._columns:
            raise Unusable("it has no label or kto_tag, which kto needs. dataset.columns.label can name one.")
        if (is_desirable := verdict(self._value("label"))) is None:
            raise Unusable(f"{self._columns['label']} should be true or false, for a good or a bad answer.")
        prompt, answer, name = self._prompt_and_answer(shape := self._shape())
        turns = self._in_context(self._whole(prompt, answer))
        start = _start_of_the_last_answer(turns)
        conversation = self._conversation([*as_context(turns[:start]), *turns[start:]], shape, f"labelled {name}")
        return replace(conversation, is_desirable=is_desirable)

    def _pair_of_texts(self) -> Text:
        chosen, rejected = self._required("completion"), self._required(self._rejected_part)
        text = Text(self._origin, chosen, "chosen/rejected text", len(_implied_prompt(chosen, rejected)))
        return replace(text, rejected=replace(text, text=rejected))

    def _prompt_and_answer(self, shape: str) -> tuple[list[Turn], list[Turn], str]:
        """Return the prompt, the chosen or labelled answer, which may repeat it, and the name of the shape."""
        self._refuse_media()
        if shape == "text":
            raise Unusable("it is plain text, and a preference needs a prompt and an answer. See dataset.columns.")
        if shape == "pair":
            prompt, name = self._prompt_columns()
            return prompt, self._turns_in("completion", "assistant"), name
        turns, name = self._messages_column()
        start = _start_of_the_last_answer(turns)
        if not self._has("completion") or self._is_chosen("messages"):
            return turns[:start], turns[start:], name
        answer = self._turns_in("completion", "assistant")
        if turns[-1:] and turns[-1].role != "assistant":
            return turns, answer, name
        is_meant = self._is_chosen("completion") or "completion" in self._finder.named
        if not is_meant and as_context(turns[-1:]) != as_context(answer[-1:]):
            columns = f"{self._columns['messages']} and {self._columns['completion']}"
            raise Unusable(f"both {columns} hold an answer. Name one in dataset.columns or dataset.ignore_columns.")
        return turns[:start], answer, name

    def _whole(self, prompt: list[Turn], answer: list[Turn]) -> list[Turn]:
        """Return the conversation that ends with an answer, which may repeat the end of its prompt."""
        if not answer:
            raise Unusable("no answer follows its last question. Add one, or remove the row.")
        if answer[0].role == "assistant":
            if not prompt:
                raise Unusable("its prompt is empty. Fill it in, or remove the row.")
            return [*prompt, *answer]
        asked, repeated = as_context(prompt), as_context(answer)
        for overlap in range(len(asked), 0, -1):
            if asked[-overlap:] == repeated[:overlap]:
                return [*prompt, *answer[overlap:]]
        if any(turn not in repeated for turn in asked):
            self._remarks.add(self._origin, "an answer holds a prompt of its own, which is read in place of the row's")
        return answer

    @property
    def _rejected_part(self) -> str:
        is_the_answer = "rejected_answer" in self._columns and "rejected" not in self._finder.named
        return "rejected_answer" if is_the_answer else "rejected"

    def _rejected_answer(self) -> list[Turn]:
        if self._candidates:
            candidates, place = self._candidates
            return read_turns([candidate(candidates, place, is_preferred=False)], place)
        if self._rejected_part not in self._columns:
            fix = "For labels, set it to kto" if self._has("label") else "dataset.columns.rejected can name its column"
            raise Unusable(f"it has no rejected answer, which training.objective: dpo needs. {fix}.")
        if isinstance(self._value(self._rejected_part), bool):
            raise Unusable(f"{self._columns[self._rejected_part]} should hold the rejected answer, not true or false.")
        return self._turns_in(self._rejected_part, "assistant")

    def _may_hold_messages_as_text(self) -> bool:
        return True


def _start_of_the_last_answer(turns: Sequence[Turn]) -> int:
    """Return where the reply to the last question begins. With tool calls it has several turns."""
    after = max((place + 1 for place, turn in enumerate(turns) if turn.role == "user"), default=0)
    return next((place for place in range(after, len(turns)) if turns[place].role == "assistant"), len(turns))


def _learned_where_they_part(chosen: Sequence[Turn], rejected: Sequence[Turn]) -> list[tuple[Turn, ...]]:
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


def _implied_prompt(chosen: str, rejected: str) -> str:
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
