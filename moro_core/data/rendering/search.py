"""Finding what the model has to write in a rendered conversation: from the end of each prompt to a stop token."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from moro_core.data.examples import Conversation
from moro_core.data.rendering.marking import Marked, Refused, has_content_mark
from moro_core.data.rendering.reasoning import THINK_TAGS
from moro_core.data.rendering.template import Template
from moro_core.data.turns import Turn
from moro_core.text import shared_start

WORDS_DROPPED = "the chat template has no place for words beside a tool call, so they are dropped"
_WORDS_MOVED = "the chat template puts words beside a tool call after its result, so they are not trained"
_PART_DROPPED = "the chat template does not show all of an answer, so the rest is dropped"
_IN_THINK_TAGS = "the chat template has no place for reasoning, so it is trained in <think> tags before the answer"
_UNFINISHED_TAG = re.compile(r"<[^<>]*$")
_NOT_A_SPACE = re.compile(r"\S")


@dataclass
class Rendering:
    """An example's text, and where its answers are."""

    text: str
    answers: list[tuple[int, int]]  # spans of characters, each with its stop token if it has one
    is_stopped: bool = False  # the last answer has one
    templated: bool = False  # the chat template has placed the special tokens
    remarks: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)  # texts that the chat template does not show


class _Opening(NamedTuple):
    """Where a prompt ends in the template's text, and what has to be put in there."""

    prompt_end: int
    answer_start: int  # what lies between the two is replaced
    rest_of_the_prompt: str = ""
    reasoning: str = ""  # as the model writes it


class AnswerFinder:
    """One conversation in one template. Its last turn is an answer."""

    def __init__(self, template: Template, conversation: Conversation) -> None:
        self._template, self._turns, self._tools = template, conversation.turns, conversation.tools
        self._mode = template.thinking if any(turn.reasoning for turn in self._turns) else template.plain
        self._last, self._remarks, self._dropped = len(self._turns) - 1, list[str](), list[str]()
        self._marked = self._rendered()
        if self._mode is not template.plain and not self._trains_reasoning():
            self._mode = template.plain  # or the model would learn to skip its thinking
            self._marked = self._rendered()
        self._text = self._marked.text
        for index, turn in enumerate(self._turns):
            shown = len(self._marked.ends.get(("content", index), ()))
            if turn.content and not shown and not turn.calls:
                raise Refused(f"the model's chat template leaves out its {turn.role} message.")
            if turn.role == "assistant" and has_content_mark(turn) and shown != 1 and (shown or not turn.calls):
                raise Refused("the model's chat template does not show each answer exactly once.")

    def rendering(self) -> Rendering:
        pieces, answers, copied, length, is_stopped = list[str](), list[tuple[int, int]](), 0, 0, False
        latest = 0, ""  # where the latest text ends, and whose it is
        for index, turn in enumerate(self._turns):
            if turn.role == "assistant":
                opening = self._opening(index, *latest)
                end, ending, is_stopped = self._end(index, opening.answer_start)
                self._note_what_is_missing(index, opening, end)
                prompt = self._text[copied : opening.prompt_end] + opening.rest_of_the_prompt
                answer = opening.reasoning + self._text[opening.answer_start : end] + ending
                pieces += [prompt, answer]
                copied, length = end, length + len(prompt) + len(answer)
                if turn.learned and (turn.content or turn.calls or opening.reasoning or self._shows_reasoning(index)):
                    answers.append((length - len(answer), length))
                latest = opening.answer_start, turn.role
            latest = max(latest, (self._marked.after(index) or 0, turn.role))
        return Rendering("".join(pieces), answers, is_stopped, True, list(dict.fromkeys(self._remarks)), self._dropped)

    def _rendered(self) -> Marked:
        marker, turns = self._mode.marker, self._turns
        if turns[-1].calls:  # some templates write the stop token only when a result follows
            results = (Turn("tool", "-", answers=call) for call in turns[-1].calls)
            return marker.render([*turns, *results], self._tools)
        whole = marker.render(turns, self._tools)
        if self._last and turns[-2].role == "tool" and _parts_in(turns) - whole.ends.keys():
            # gpt-oss sees the reasoning for its calls while it answers. Its template hides that once it has answered.
            prompt = marker.render(turns[:-1], self._tools, prompting=True)
            if prompt.ends.keys() - whole.ends.keys() and prompt.after(self._last - 1) and whole.after(self._last - 1):
                return prompt.continued_by(whole, self._last - 1)
        return whole

    def _opening(self, index: int, after: int, role: str) -> _Opening:
        """Return where an answer begins, given where the text before it ends and whose that is."""
        tags, reasoning = self._template.reasoning_tags or THINK_TAGS, self._reasoning_to_put_in(index)
        follows_a_result = index > 0 and self._turns[index - 1].role == "tool"
        generation_prompt = self._mode.generation_prompts.get(role if follows_a_result else "user", "").lstrip()
        header = tags.without_trailing_ones(generation_prompt)
        first_words = min(self._starts(index) or self._starts(index + 1), default=after)
        found = self._text.find(header, after, first_words)
        if found < 0 or not index:
            if self._turns[index].calls:
                raise Refused("the model's chat template gives no place where this answer begins.")
            return _Opening(first_words, first_words, "", tags.around(reasoning))

        # A prompt may end in reasoning tags that the template changes or leaves out once the answer is there.
        shared = shared_start(self._text[found : min(first_words, found + len(generation_prompt))], generation_prompt)
        if shared != generation_prompt:
            shared = header + _UNFINISHED_TAG.sub("", shared.removeprefix(header))
        end, rest = found + len(shared), generation_prompt.removeprefix(shared)
        if self._shows_reasoning(index):
            return _Opening(end, first_words, rest) if tags.opening.strip() in rest else _Opening(end, end)
        if not reasoning and not rest:
            return _Opening(end, end)
        start = tags.past_empty_ones(self._text, end, first_words)
        if reasoning or index == self._last:
            return _Opening(end, start, rest, tags.written_after(generation_prompt, reasoning))
        return _Opening(start, start)

    def _reasoning_to_put_in(self, index: int) -> str:
        """Return an answer's reasoning if the template does not show it, and it is not meant to be hidden."""
        template = self._template
        if self._shows_reasoning(index) or (template.hides_earlier_reasoning and index < self._last):
            return ""
        if self._turns[index].reasoning and not template.reasoning_tags:
            self._remarks.append(_IN_THINK_TAGS)
        return self._turns[index].reasoning

    def _end(self, index: int, start: int) -> tuple[int, str, bool]:
        """Return where an answer ends, what has to be added there, and whether it then ends with a stop token."""
        template, end = self._template, self._marked.after(index) or start
        if self._turns[index].calls:
            return self._end_of_calls(index, start), "", True
        if self._text.endswith(tuple(template.stop_tokens), start, end):  # the data has it already
            return end, "", True
        following = self._past_space(end)
        for ending in map(str.lstrip, template.endings):
            if self._text.startswith(ending, following):
                return following + len(ending), "", True
        if index == self._last and template.endings:
            return end, template.endings[0], True
        return end, "", False

    def _end_of_calls(self, index: int, start: int) -> int:
        stop = self._template.stop_after_calls or ""
        end = self._text.rfind(stop, start, min(self._starts(index + 1), default=start))
        written = self._text[start : max(start, end)]
        for call in self._turns[index].calls:
            if not all(word in written for word in (call.name, *filter(str.isidentifier, call.arguments))):
                raise Refused("the model's chat template leaves out a tool call.")
        if len(self._turns[index].calls) > 1 and not self._template.shows_parallel_calls:
            raise Refused("the model's chat template shows only one call of several.")
        return end + len(stop)

    def _note_what_is_missing(self, index: int, opening: _Opening, end: int) -> None:
        turn, words_end = self._turns[index], self._marked.after(index)
        if turn.reasoning and not opening.reasoning and not self._shows_reasoning(index):
            self._dropped.append(turn.reasoning)
        if words_end is None and turn.content:
            self._remarks.append(WORDS_DROPPED)
            self._dropped.append(turn.content)
        elif words_end and words_end > end:
            self._remarks.append(_WORDS_MOVED)
        elif missing := _words_missing(turn.content, self._text[opening.answer_start : end]):
            self._remarks.append(_PART_DROPPED)
            self._dropped.append(" ".join(missing))

    def _past_space(self, at: int) -> int:
        found = _NOT_A_SPACE.search(self._text, at)
        return found.start() if found else len(self._text)

    def _trains_reasoning(self) -> bool:
        is_shown = any(part == "reasoning" for part, _ in self._marked.ends)
        return is_shown or bool(self._turns[-1].reasoning) or not self._template.hides_earlier_reasoning

    def _shows_reasoning(self, index: int) -> bool:
        return ("reasoning", index) in self._marked.ends

    def _starts(self, index: int) -> list[int]:
        """Return where the content and the reasoning of a turn begin, as far as they are shown."""
        turn = self._turns[index] if index <= self._last else Turn("tool", "-")
        parts = {("content", index): turn.content, ("reasoning", index): turn.reasoning}
        return [
            _start_of(words, self._text, end)
            for part, words in parts.items()
            for end in self._marked.ends.get(part, ())
        ]


def _words_missing(content: str, written: str) -> list[str]:
    if content.strip() in written:
        return []
    return sorted(word for word in set(content.split()) - set(written.split()) if word not in written)


def _parts_in(turns: tuple[Turn, ...]) -> set[tuple[str, int]]:
    return {
        (part, index) for index, turn in enumerate(turns) for part in ("content", "reasoning") if getattr(turn, part)
    }


def _start_of(words: str, text: str, end: int) -> int:
    """Return where `words`, which end at `end`, begin. A template may have trimmed their start."""
    words = words.rstrip()
    if text.endswith(words, 0, end):
        return end - len(words)
    return end - len(shared_start(text[max(0, end - len(words)) : end][::-1], words[::-1]).rstrip())
