"""An example as the text that the model sees, with the spans that it is to learn.

A conversation goes through the model's own chat template, and no part of it is lost unnoticed.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from moro_core.data.examples import Conversation, Example, Text
from moro_core.data.rendering import rewrites
from moro_core.data.rendering.marking import Refused
from moro_core.data.rendering.reasoning import THINK_TAGS
from moro_core.data.rendering.search import WORDS_DROPPED, AnswerFinder, Rendering
from moro_core.data.rendering.template import PROBE_TOOL, Template
from moro_core.errors import BadInput

_AS_TEXT = "the chat template cannot show its tools, so they are written out as <tool_call> and <tool_response> text"
_LISTED = "the chat template has no place for a list of tools, so that goes into the system message"
_ONE_AT_A_TIME = "the chat template takes one tool call at a time, so each is followed by its result"
_ALTERNATED = "the chat template refuses its roles, so a system message joins the user's, and so do repeated roles"
_NO_STOP = (
    "the chat template ends an answer with no special token, so only a row's last answer learns to stop. "
    "model.special_tokens can make tokens of the template's tags"
)


class _Form(NamedTuple):
    """A conversation as it is given to the template, and what had to be changed for that."""

    conversation: Conversation
    remarks: list[str]
    dropped: tuple[str, ...] = ()


class Renderer:
    """Renders examples for one tokenizer."""

    def __init__(self, tokenizer: Any) -> None:
        self._end = tokenizer.eos_token
        self.templates: list[Template] = []  # the usual one, and then any other for rows with tools
        if tokenizer.chat_template:
            try:
                sources = tokenizer.get_chat_template(), tokenizer.get_chat_template(tools=[PROBE_TOOL])
            except ValueError:
                raise BadInput(
                    "model.name: its tokenizer has several chat templates, and none is the default."
                ) from None
            self.templates = [Template(tokenizer, source) for source in dict.fromkeys(sources)]

    @property
    def stop_tokens(self) -> list[str]:
        """The tokens with which the model learns to end a text, an answer or its calls."""
        stops = (stop for each in self.templates for stop in (*each.stop_tokens, each.stop_after_calls))
        return list(dict.fromkeys(filter(None, [self._end, *stops])))

    def render(self, example: Example) -> Rendering:
        if isinstance(example, Text):
            return Rendering(example.text, [(example.answer_start, len(example.text))])
        example = rewrites.up_to_the_last_answer(example)
        if not self.templates:
            return _transcript(example, self._end)
        return _in_the_template(example, self.templates[-1 if example.tools else 0])


def _transcript(conversation: Conversation, end_token: str) -> Rendering:
    """Render a conversation for a base model, which has no chat template."""
    pieces, spans, length, is_pair = list[str](), list[tuple[int, int]](), 0, conversation.is_pair
    for turn in rewrites.tools_as_text(conversation).turns:
        content = THINK_TAGS.around(turn.reasoning) + turn.content
        label = "" if is_pair else f"{turn.role.capitalize()}:"
        content = content if is_pair else f" {content}"
        if pieces and not pieces[-1][-1].isspace() and not (is_pair and content[:1].isspace()):
            label = f"\n{label}"
        if turn.role == "assistant" and not content.endswith(end_token):
            content += end_token
        pieces += filter(None, [label, content])
        length += len(label) + len(content)
        if turn.learned:
            spans.append((length - len(content), length))
    return Rendering("".join(pieces), spans, is_stopped=True)


def _in_the_template(conversation: Conversation, template: Template) -> Rendering:
    if template.shows_reasoning or template.reasoning_tags:
        conversation = rewrites.reasoning_apart(conversation, template.reasoning_tags)
    for form, remarks, dropped in _forms(conversation, template):
        try:
            rendering = AnswerFinder(template, form).rendering()
        except Refused as refusal:
            last = refusal
            continue
        rendering.remarks += remarks if template.endings else [*remarks, _NO_STOP]
        rendering.dropped += dropped
        return rendering
    raise last


def _forms(conversation: Conversation, template: Template) -> Iterator[_Form]:
    """Yield forms of a conversation to try, from the template's own way to the plainest, each with its remarks."""
    has_calls, remarks = any(turn.calls or turn.answers for turn in conversation.turns), list[str]()
    if has_calls or conversation.tools:
        if template.stop_after_calls or not has_calls:
            yield from _with_the_templates_own_calls(conversation, template)
        conversation, remarks = rewrites.tools_as_text(conversation), [_AS_TEXT]
    yield _Form(conversation, remarks)
    yield _Form(rewrites.roles_alternating(conversation), [*remarks, _ALTERNATED])


def _with_the_templates_own_calls(conversation: Conversation, template: Template) -> Iterator[_Form]:
    remarks = []
    if conversation.tools and not template.shows_tools:
        conversation, remarks = rewrites.tools_in_the_system_message(conversation), [_LISTED]
    is_serial = not template.shows_parallel_calls and any(len(turn.calls) > 1 for turn in conversation.turns)
    if is_serial:
        remarks.append(_ONE_AT_A_TIME)
    for afresh in (False, True):
        form = rewrites.calls_numbered(conversation, afresh=afresh)
        form = rewrites.one_call_at_a_time(form) if is_serial else form
        yield _Form(form, remarks)
    if words := tuple(turn.content for turn in form.turns if turn.calls and turn.content):
        yield _Form(rewrites.without_words_beside_calls(form), [*remarks, WORDS_DROPPED], words)
