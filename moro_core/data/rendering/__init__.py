"""An example as the text that the model sees, with the spans that it is to learn.

A conversation goes through the model's own chat template, and no part of it is lost unnoticed.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from moro_core.data.examples import Conversation, Example, Text
from moro_core.data.rendering import rewrites
from moro_core.data.rendering.marking import Marked, Marker, Refused
from moro_core.data.rendering.search import Form, Search
from moro_core.data.turns import Call, Turn
from moro_core.errors import BadInput

_AS_TEXT = "the chat template cannot show its tools, so they are written out as <tool_call> and <tool_response> text"
_ALTERNATED = "the chat template refuses its roles, so a system message joins the user's, and so do repeated roles"
_THINK_TAGS = "the chat template has no place for reasoning, so it is trained in <think> tags before the answer"
_PROBE_CALL = Call("moro_probe", {"text": "a"}, "call00000")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "moro_listed",
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "A text."}}},
    },
}


@dataclass
class Rendering:
    """An example's text, and where its answers are."""

    text: str
    answers: list[tuple[int, int]]  # spans of characters, each without its stop token
    templated: bool = False  # the chat template has placed the special tokens
    remarks: list[str] = field(default_factory=list)
    dropped_reasoning: str = ""

    def insert(self, at: int, words: str) -> None:
        """Insert words into the text. They become part of an answer that begins at that place."""
        self.text = self.text[:at] + words + self.text[at:]
        self.answers = [
            (start + len(words) if start > at else start, end + len(words) if end >= at else end)
            for start, end in self.answers
        ]


class Renderer:
    """Renders examples for one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._end = tokenizer.eos_token
        self._template = _Template(tokenizer) if tokenizer.chat_template else None

    def render(self, example: Example) -> Rendering:
        if isinstance(example, Text):
            return Rendering(example.text, [(0, len(example.text))])
        return self._template.render(example) if self._template else _transcript(example, self._end)


def _transcript(conversation: Conversation, end_token: str) -> Rendering:
    """Render a conversation for a base model, which has no chat template."""
    text, spans, is_pair = "", [], conversation.is_pair
    for turn in rewrites.tools_as_text(conversation).turns:
        content = rewrites.thinking(turn.reasoning) + turn.content
        content = content if is_pair else f" {content}"
        if text and not text[-1].isspace() and not (is_pair and content[:1].isspace()):
            text += "\n"
        if not is_pair:
            text += f"{turn.role.capitalize()}:"
        if turn.learned:
            spans.append((len(text), len(text) + len(content)))
        text += content
        if turn.role == "assistant":
            text += end_token
    return Rendering(text, spans)


class _Template:
    def __init__(self, tokenizer: Any) -> None:
        try:
            for_chat = tokenizer.get_chat_template()
            for_tools = tokenizer.get_chat_template(tools=[_PROBE_TOOL])
        except ValueError:
            raise BadInput("model.name: its tokenizer has several chat templates, and none is the default.") from None
        self._chat = _Dialect(tokenizer, for_chat)
        self._tools = self._chat if for_tools == for_chat else _Dialect(tokenizer, for_tools)

    def render(self, conversation: Conversation) -> Rendering:
        return (self._tools if conversation.tools else self._chat).render(conversation)


class _Dialect:
    """What one template can show. That is found by trying, since no two write it alike."""

    def __init__(self, tokenizer: Any, source: str) -> None:
        self._marker, self._parses_think_tags = Marker(tokenizer, source), "</think>" in source
        self._added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        asking = Turn("user", "a")
        self._shows_reasoning = ("reasoning", 1) in self._probe([asking, Turn("assistant", "b", reasoning="c")]).ends
        self._shows_tools = "moro_listed" in self._probe([asking], [_PROBE_TOOL]).text
        calling = self._probe([asking, Turn("assistant", "", calls=(_PROBE_CALL,))]).text
        after_call = calling.partition(_PROBE_CALL.name)[2].rstrip()
        closers = [token for token in self._added if token.strip() and after_call.endswith(token)]
        self._closes_calls = max(closers, key=len, default=None)

    def render(self, conversation: Conversation) -> Rendering:
        if self._parses_think_tags:
            conversation = rewrites.reasoning_apart(conversation)
        for form in self._forms(conversation):
            try:
                return self._render(form)
            except Refused as refusal:
                last = refusal
        raise last

    def _probe(self, turns: list[Turn], tools: Any = ()) -> Marked:
        for arguments_as_text in (False, True):
            with suppress(Refused):
                return self._marker.render(turns, tools, arguments_as_text=arguments_as_text)
        return Marked("", {})

    def _forms(self, conversation: Conversation) -> Iterator[Form]:
        """Yield forms of a conversation to try, from the template's own way to the plainest."""
        has_calls, remarks = any(turn.calls or turn.answers for turn in conversation.turns), tuple[str, ...]()
        if has_calls or conversation.tools:
            if (self._closes_calls or not has_calls) and (self._shows_tools or not conversation.tools):
                yield Form(numbered := rewrites.calls_numbered(conversation, afresh=False))
                yield Form(rewrites.calls_numbered(conversation, afresh=True))
                yield Form(numbered, arguments_as_text=True)
            conversation, remarks = rewrites.tools_as_text(conversation), (_AS_TEXT,)
        yield Form(conversation, remarks)
        yield Form(rewrites.roles_alternating(conversation), (*remarks, _ALTERNATED))

    def _render(self, form: Form) -> Rendering:
        turns = form.conversation.turns
        if self._shows_reasoning or not any(turn.reasoning for turn in turns):
            search = Search(self._marker, form, self._closes_calls, self._added)
            return Rendering(search.text, search.answers(), True, [*form.remarks], search.dropped_reasoning)

        # The tags go in afterwards, since some templates cut them out of any message.
        bare = replace(form.conversation, turns=tuple(replace(turn, reasoning="") for turn in turns))
        search = Search(self._marker, replace(form, conversation=bare), self._closes_calls, self._added)
        rendering = Rendering(search.text, search.answers(), True, [*form.remarks, _THINK_TAGS])
        for index, turn in reversed(list(enumerate(turns))):
            if turn.reasoning:
                rendering.insert(search.spans(index)[0][0], rewrites.thinking(turn.reasoning))
        return rendering
