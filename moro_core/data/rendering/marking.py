"""Running a chat template so that each message can be found in what comes out.

Most templates do not mark the assistant's words, and in some a prefix of a conversation renders differently from the
whole. So the whole is rendered once, with a marker after each text, and the markers are then taken out.
A second rendering, without markers, shows whether they have changed anything.
"""

import json
import re
import uuid
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn
from moro_core.text import first_line

Part = tuple[str, int]
"""`content` or `reasoning`, and the index of its turn."""

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DAY = datetime(2025, 1, 1)  # the tokens must not change at midnight


class Refused(Unusable):
    """The template raised an error, or did not show all of a conversation."""


@dataclass(frozen=True)
class Marked:
    text: str
    ends: dict[Part, list[int]]  # each place at which that part ends


class Marker:
    def __init__(self, tokenizer: Any, source: str) -> None:
        self._tokenizer, self._mark = tokenizer, f"moro{uuid.uuid4().hex[:12]}"
        self._source = _TODAY.sub(lambda call: json.dumps(_FIXED_DAY.strftime(call[2]), ensure_ascii=False), source)
        self._marks = re.compile(rf"{self._mark}(content|reasoning)(\d+)x")

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[dict[str, Any]] = (),
        *,
        prompting: bool = False,
        arguments_as_text: bool = False,
    ) -> Marked:
        def run(marked_roles: Container[str]) -> Marked:
            messages = [
                _message(
                    turn, partial(self._marked, index) if turn.role in marked_roles else _unmarked, arguments_as_text
                )
                for index, turn in enumerate(turns)
            ]
            return self._run(messages, tools, prompting)

        if (marked := run({turn.role for turn in turns})).text == run(()).text:
            return marked
        return _with_ends_by_search(run({"assistant"}), turns)  # the template has looked at how a message ends

    def _run(self, messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]], prompting: bool) -> Marked:
        try:
            marked = self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                chat_template=self._source,
                add_generation_prompt=prompting,
                tokenize=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Refused(f"the model's chat template refuses it: {first_line(error)}") from None
        pieces, ends, end = self._marks.split(marked), dict[Part, list[int]](), 0
        for text, part, index in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=False):
            end += len(text)
            ends.setdefault((part, int(index)), []).append(end)
        return Marked("".join(pieces[::3]), ends)

    def _marked(self, index: int, text: str, part: str) -> str:
        """Put a marker at the end of a text, before any space there, which a template may trim."""
        words = text.rstrip()
        return f"{words}{self._mark}{part}{index}x{text[len(words) :]}"


def _unmarked(text: str, _part: str) -> str:
    return text


def _message(turn: Turn, mark: Callable[[str, str], str], arguments_as_text: bool) -> dict[str, Any]:
    content = mark(turn.content, "content") if has_content_mark(turn) else ""
    message: dict[str, Any] = {"role": turn.role, "content": content}
    if turn.reasoning:
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), mark(turn.reasoning, "reasoning"))
    for call in turn.calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        message.setdefault("tool_calls", []).append({"type": "function", "id": call.id, "function": function})
    if turn.answers:
        message |= {"name": turn.answers.name, "tool_call_id": turn.answers.id}
    return message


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
