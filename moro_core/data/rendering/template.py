"""What a chat template can show, where its prompts end, and which tokens end its answers.

No two templates are written alike, so all of it is found by rendering small conversations.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from moro_core.data.rendering.marking import Marked, Marker, Refused
from moro_core.data.rendering.reasoning import tags_of
from moro_core.data.turns import Call, Turn
from moro_core.text import shared_start

PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "moro_listed",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}},
    },
}
_CALLS = tuple(Call("moro_probe", {"text": f"moro_value{number}"}, f"call0000{number}") for number in (0, 1))
_QUESTION, _ANSWER = Turn("user", "moro_question"), Turn("assistant", "moro_answer")
_REASONED = replace(_ANSWER, reasoning="moro_reasoning")
_ONE_CALL, _TWO_CALLS = Turn("assistant", "", calls=_CALLS[:1]), Turn("assistant", "", calls=_CALLS)
_RESULT = Turn("tool", "moro_result", answers=_CALLS[0])
_THINKING_SWITCHES = ("enable_thinking", "thinking")


@dataclass(frozen=True)
class Mode:
    """A template with thinking switched on, or as it is served without."""

    marker: Marker
    generation_prompts: dict[str, str]  # all that follows a prompt's last message, by that message's role


class Template:
    """One chat template of a tokenizer."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        marker = _with_messages_as_it_takes_them(Marker(tokenizer, source))
        self.plain, self.thinking = _mode(_without_thinking(marker)), _mode(_with_thinking(marker))
        self.shows_answers = _probe(marker, _QUESTION, _ANSWER).after(1) is not None
        self.reasoning_tags = tags_of(source)
        self.shows_reasoning = ("reasoning", 1) in _probe(self.thinking.marker, _QUESTION, _REASONED).ends
        self.hides_earlier_reasoning = self.shows_reasoning or bool(
            self.reasoning_tags and self.reasoning_tags.closing.strip() in source
        )
        self.shows_tools = "moro_listed" in _probe(marker, _QUESTION, tools=[PROBE_TOOL]).text
        self.shows_parallel_calls = "moro_value1" in _probe(marker, _QUESTION, _TWO_CALLS).text

        self._end_of_text = tokenizer.eos_token
        added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self._tokens = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))) or r"(?!)")
        self._within_an_answer = set(self._tokens_within_an_answer())
        self.endings = self._endings()  # what may follow an answer's text, up to and with its stop token
        self.stop_tokens = [self._tokens.findall(ending)[-1] for ending in self.endings]
        self.stop_after_calls = self._stop_after_calls()  # None: the template cannot show calls

    def sample(self) -> str:
        """Return text with each kind of message in it, as far as the template can show them."""
        conversations = [
            (Turn("system", "moro_system"), _QUESTION),
            (_QUESTION, _ANSWER, _QUESTION, _REASONED),
            (_QUESTION, _ONE_CALL, _RESULT, _ANSWER),
        ]
        renderings = product((self.plain.marker, self.thinking.marker), conversations, ((), (PROBE_TOOL,)))
        return "".join(_probe(marker, *turns, tools=tools).text for marker, turns, tools in renderings)

    def _tokens_within_an_answer(self) -> Iterator[str]:
        """Yield the tokens that the model writes before its answer is over, and that therefore cannot be its stop."""
        generation_prompt = self.thinking.generation_prompts.get("user", "")
        for answer, last_words in ((_REASONED, "moro_answer"), (_TWO_CALLS, "moro_value")):
            written = _after(0, _probe(self.thinking.marker, _QUESTION, answer))
            written = written.removeprefix(shared_start(written, generation_prompt))
            yield from self._tokens.findall(written.rpartition(last_words)[0])

    def _endings(self) -> list[str]:
        """Return how the last answer ends, and then how an earlier one does."""
        last = _after(1, _probe(self.plain.marker, _QUESTION, _ANSWER))
        earlier = _after(1, _probe(self.plain.marker, _QUESTION, _ANSWER, _QUESTION))
        after_a_question = self._tokens.findall(_after(0, _probe(self.plain.marker, _QUESTION)))[:1]
        endings = []
        for following in (last, earlier):
            only_tokens = re.match(rf"(\s*({self._tokens.pattern}))*", following)
            if stop := self._stop_in(only_tokens[0] if only_tokens else "", [self._end_of_text, *after_a_question]):
                endings.append(following[: following.index(stop) + len(stop)])
        return list(dict.fromkeys(endings))

    def _stop_after_calls(self) -> str | None:
        calling = _TWO_CALLS if self.shows_parallel_calls else _ONE_CALL
        text = _probe(self.plain.marker, _QUESTION, calling, _RESULT).text
        between = re.match(r".*moro_value\d(.*)moro_result", text, re.DOTALL)
        return between and self._stop_in(between[1], [self._end_of_text, *self.stop_tokens])

    def _stop_in(self, text: str, likely: Sequence[str]) -> str | None:
        possible = [token for token in self._tokens.findall(text) if token not in self._within_an_answer]
        return next(iter([token for token in possible if token in likely] or possible), None)


def _with_messages_as_it_takes_them(marker: Marker) -> Marker:
    if _probe(marker, _QUESTION, _ANSWER).after(1) is None:
        in_parts = replace(marker, content_as_parts=True)  # as the templates of some vision models want it
        marker = marker if _probe(in_parts, _QUESTION, _ANSWER).after(1) is None else in_parts
    for no_words, as_text in product(("", None), (False, True)):
        tried = replace(marker, no_words=no_words, arguments_as_text=as_text)
        text = _probe(tried, _QUESTION, _ONE_CALL).text
        if "moro_value0" in text and str(_CALLS[0].arguments) not in text:  # which would be Python, and not JSON
            return tried
    return marker


def _with_thinking(marker: Marker) -> Marker:
    switches: dict[str, Any] = dict.fromkeys(_THINKING_SWITCHES, True)
    if '"reasoning_effort": "none"' in _probe(marker, _QUESTION).text:  # Mistral's switch
        switches["reasoning_effort"] = "high"
    return replace(marker, switches=switches)


def _without_thinking(marker: Marker) -> Marker:
    """Switch thinking off, unless that changes more than the end of a prompt.

    The prompt then supplies the empty reasoning, and the model does not learn never to think.
    """
    off = replace(marker, switches=dict.fromkeys(_THINKING_SWITCHES, False))
    return off if _probe(off, _QUESTION, _ANSWER).text == _probe(marker, _QUESTION, _ANSWER).text else marker


def _mode(marker: Marker) -> Mode:
    generation_prompts: dict[str, str] = {}
    with_words = replace(_ONE_CALL, content="moro_words")
    for turns in ([_QUESTION], [_QUESTION, _ONE_CALL, _RESULT], [_QUESTION, with_words, _RESULT]):
        prompt = _probe(marker, *turns, prompting=True)
        # Some templates put the words beside a call after its result.
        if shown := [(end, turn.role) for index, turn in enumerate(turns) if (end := prompt.after(index))]:
            end, role = max(shown)
            generation_prompts.setdefault(role, prompt.text[end:])
    return Mode(marker, generation_prompts)


def _probe(marker: Marker, *turns: Turn, tools: Sequence[dict[str, Any]] = (), prompting: bool = False) -> Marked:
    with suppress(Refused):
        return marker.render(turns, tools, prompting=prompting)
    return Marked("", {})


def _after(index: int, marked: Marked) -> str:
    end = marked.after(index)
    return "" if end is None else marked.text[end:]
