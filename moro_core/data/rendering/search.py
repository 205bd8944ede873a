"""Finding the assistant's turns in what a chat template has rendered."""

import os
import re
from dataclasses import dataclass

from moro_core.data.examples import Conversation
from moro_core.data.rendering.marking import Marked, Marker, Refused, has_content_mark

# At inference the prompt supplies this when thinking is off. Training it would teach the model never to think.
_EMPTY_THINKING = re.compile(r"\s*(<think>\s*)?</think>\s*")
_UNFINISHED_TAG = re.compile(r"<[^<>]*$")


@dataclass(frozen=True)
class Form:
    """One way to hand a conversation to a template."""

    conversation: Conversation
    remarks: tuple[str, ...] = ()
    arguments_as_text: bool = False


class Search:
    def __init__(self, marker: Marker, form: Form, closes_calls: str | None, special: dict[str, bool]) -> None:
        self._marker, self._form, self._closer, self._special = marker, form, closes_calls or "", special
        self._turns, self._lead_ins = form.conversation.turns, dict[str, str]()
        marked = self._rendered(len(self._turns))
        self.text, self._ends = marked.text, marked.ends
        for index, turn in enumerate(self._turns):
            shown = len(self._ends.get(("content", index), ()))
            if turn.content and not shown:
                raise Refused(f"the model's chat template leaves out its {turn.role} message.")
            if turn.role == "assistant" and has_content_mark(turn) and shown != 1:
                raise Refused("the model's chat template does not show each answer exactly once.")
            if turn.calls:
                self.spans(index)

    @property
    def dropped_reasoning(self) -> str:
        return "".join(turn.reasoning for at, turn in enumerate(self._turns) if ("reasoning", at) not in self._ends)

    def answers(self) -> list[tuple[int, int]]:
        return sorted(span for index, turn in enumerate(self._turns) if turn.learned for span in self.spans(index))

    def spans(self, index: int) -> list[tuple[int, int]]:
        """Return a turn's spans of text.

        It has one, unless the template puts its text after the results of its calls.
        """
        turn, shown = self._turns[index], self._shown(index)
        if not turn.calls and ("reasoning", index) not in self._ends:
            return shown
        start = min([self._after_lead_in(index), *(start for start, _ in shown)])
        end = self._end_of_calls(index, start) if turn.calls else max(end for _, end in shown)
        return [(start, end), *(span for span in shown if span[1] > end)]

    def _shown(self, index: int) -> list[tuple[int, int]]:
        turn = self._turns[index]
        content = [(_start_of(turn.content, self.text, end), end) for end in self._ends.get(("content", index), ())]
        reasoning = [
            (_start_of(turn.reasoning, self.text, end), end) for end in self._ends.get(("reasoning", index), ())
        ]
        return content + reasoning

    def _after_lead_in(self, index: int) -> int:
        """Return where the model would begin to write: past what the template adds when it prompts for an answer."""
        before = self._turns[index - 1] if index else None
        if before is None or before.calls or ("content", index - 1) not in self._ends:
            raise Refused("the model's chat template gives no place where this answer begins.")
        at, lead_in = self._ends["content", index - 1][-1], self._lead_ins.get(before.role)
        if lead_in is None or not self.text.startswith(lead_in, at):
            prompt = self._rendered(index, prompting=True)
            lead_in = prompt.text[prompt.ends.get(("content", index - 1), [len(prompt.text)])[-1] :]
            self._lead_ins[before.role] = lead_in
        shared = lead_in[: _shared_start(self.text[at : at + len(lead_in)], lead_in)]
        at += len(shared if shared == lead_in else _UNFINISHED_TAG.sub("", shared))
        empty = _EMPTY_THINKING.match(self.text, at)
        return empty.end() if empty else at

    def _end_of_calls(self, index: int, start: int) -> int:
        following = self._shown(index + 1) if index + 1 < len(self._turns) else [(len(self.text), 0)]
        end = self.text.rfind(self._closer, start, min(following, default=(0, 0))[0])
        written = self.text[start : max(start, end)]
        for call in self._turns[index].calls:
            if not all(word in written for word in (call.name, *filter(str.isidentifier, call.arguments))):
                raise Refused("the model's chat template leaves out a tool call.")
        return end if self._special[self._closer] else end + len(self._closer)

    def _rendered(self, turns: int, *, prompting: bool = False) -> Marked:
        tools, as_text = self._form.conversation.tools, self._form.arguments_as_text
        return self._marker.render(self._turns[:turns], tools, prompting=prompting, arguments_as_text=as_text)


def _shared_start(one: str, other: str) -> int:
    return len(os.path.commonprefix([one[: len(other)], other]))  # noqa: RUF071 (text, not paths)


def _start_of(words: str, text: str, end: int) -> int:
    """Return where `words`, which end at `end`, begin. A template may have trimmed their start."""
    words = words.rstrip()
    if text.endswith(words, 0, end):
        return end - len(words)
    return end - _shared_start(text[max(0, end - len(words)) : end][::-1], words[::-1])
