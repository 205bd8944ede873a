"""Running a chat template so that each message can be found in what comes out.

Most templates do not mark the assistant's words, and in some a prefix of a conversation renders differently from the
whole. So the whole is rendered once, with a marker after each text, and the markers are then taken out.
A second rendering, without markers, shows whether they have changed anything.
"""

import json
import re
import uuid
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache, partial
from typing import Any

from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn
from moro_core.text import first_line

Part = tuple[str, int]
"""`content` or `reasoning`, and the index of its turn."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)  # the tokens must not change at midnight
# For each message, the templates of Gemma 4 and gpt-oss go through all the others, long after they have their answer.
_FOUND = re.compile(r"set ((prev_nt|next_nt|future_final_message)\.found|ns_tool_scan\.stopped) = true -?%}")
_MARK = f"moro{uuid.uuid4().hex[:12]}"
_MARKS = re.compile(rf"{_MARK}(content|reasoning)(\d+)x")


class Refused(Unusable):
    """The template raised an error, or did not show all of a conversation."""


@dataclass(frozen=True)
class Marked:
    text: str
    ends: dict[Part, list[int]]  # each place at which that part ends

    def after(self, index: int) -> int | None:
        """Return where the content of a turn ends, or None if it is not shown."""
        return max(self.ends.get(("content", index), ()), default=None)

    def continued_by(self, other: "Marked", index: int) -> "Marked":
        """Return this rendering up to the end of a turn's content, and `other` from there on."""
        here, there = self.ends["content", index][-1], other.ends["content", index][-1]
        later = {part: [end + here - there for end in ends] for part, ends in other.ends.items() if min(ends) > there}
        earlier = {part: ends for part, ends in self.ends.items() if max(ends) <= here}
        return Marked(self.text[:here] + other.text[there:], earlier | later)


@dataclass(frozen=True)
class Marker:
    """A chat template, with the form in which it takes its messages."""

    tokenizer: Any
    source: str
    content_as_parts: bool = False
    arguments_as_text: bool = False
    no_words: str | None = ""  # the content of a message that only has calls
    switches: Mapping[str, Any] = field(default_factory=dict)  # such as enable_thinking

    def render(self, turns: Sequence[Turn], tools: Sequence[dict[str, Any]] = (), *, prompting: bool = False) -> Marked:
        def run(marked_roles: Container[str]) -> Marked:
            messages = [
                self._message(turn, partial(_marked, index) if turn.role in marked_roles else _unmarked)
                for index, turn in enumerate(turns)
            ]
            return self._run(messages, tools, prompting)

        if (marked := run({turn.role for turn in turns})).text == run(()).text:
            return marked
        return _with_ends_by_search(run({"assistant"}), turns)  # the template has looked at how a message ends

    def _run(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]], prompting: bool) -> Marked:
        try:
            marked = self.tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=_prepared(self.source),
                add_generation_prompt=prompting,
                tokenize=False,
                **self.switches,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(f"the model's chat template refuses it: {first_line(error)}") from None
        pieces, ends, end = _MARKS.split(marked), dict[Part, list[int]](), 0
        for text, part, index in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            end += len(text)
            ends.setdefault((part, int(index)), []).append(end)
        return Marked("".join(pieces[::3]), ends)

    def _message(self, turn: Turn, mark: Callable[[str, str], str]) -> dict[str, Any]:
        content: Any = mark(turn.content, "content") if has_content_mark(turn) else self.no_words
        if self.content_as_parts:
            content = [{"type": "text", "text": content}] if content else []
        message: dict[str, Any] = {"role": turn.role, "content": content}
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), mark(turn.reasoning, "reasoning"))
        for call in turn.calls:
            arguments = json.dumps(call.arguments, ensure_ascii=False) if self.arguments_as_text else call.arguments
            function = {"name": call.name, "arguments": arguments}
            message.setdefault("tool_calls", []).append({"type": "function", "id": call.id, "function": function})
        if turn.answers:
            message |= {"name": turn.answers.name, "tool_call_id": turn.answers.id}
        return message


@lru_cache(maxsize=8)
def _prepared(source: str) -> str:
    """Return a template with a fixed date, and with a `break` in the loops that would make it quadratic."""
    source = _FOUND.sub(r"\g<0>{% break %}", source)
    return _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2]), ensure_ascii=False), source)


def _marked(index: int, text: str, part: str) -> str:
    """Put a marker at the end of a text, before any space there, which a template may trim."""
    words = text.rstrip()
    return f"{words}{_MARK}{part}{index}x{text[len(words) :]}"


def _unmarked(text: str, _part: str) -> str:
    return text


def _with_ends_by_search(marked: Marked, turns: Sequence[Turn]) -> Marked:
    """Find the ends of the messages without a marker. A system message may be a switch, which the template uses up."""
    at = 0
    for index, turn in enumerate(turns):
        if turn.role == "assistant":
            at = max([at, *marked.ends.get(("content", index), ())])
            continue
        if (start := marked.text.find(words := turn.content.strip(), at)) >= 0:
            at = start + len(words)
        if start >= 0 or turn.role == "system":
            marked.ends["content", index] = [at]
    return marked


def has_content_mark(turn: Turn) -> bool:
    """Return whether a turn's text gets a marker.

    Templates ask whether a message with calls has any text, and a marker would count as text.
    """
    return bool(turn.content) or not turn.calls
