"""Every chat template that TRL ships: what is trained is what the model has to write when it is served."""

import json
from contextlib import suppress
from datetime import date
from itertools import product
from types import SimpleNamespace

import pytest
from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils import chat_template_utils

from moro_core.data.examples import Conversation
from moro_core.data.rendering import Renderer
from moro_core.data.rendering.marking import Marker
from moro_core.data.turns import Call, Turn
from moro_core.run.ledger import Origin
from tests.support.reading import published_templates, published_tokenizer

FRUIT = {"type": "object", "properties": {"fruit": {"type": "string", "description": "Which."}}, "required": ["fruit"]}
TOOL = {"type": "function", "function": {"name": "pick", "description": "Takes from the tree.", "parameters": FRUIT}}
CALLS = Call("pick", {"fruit": "quince"}, "call00001"), Call("pick", {"fruit": "cherry"}, "call00002")
SWITCHES = ("enable_thinking", "thinking")
ON, OFF = dict.fromkeys(SWITCHES, True), dict.fromkeys(SWITCHES, False)
QUESTION, RESULT = Turn("user", "Is it ripe?"), Turn("tool", "It fell.", answers=CALLS[0])


@pytest.fixture(autouse=True)
def _on_the_day_that_moro_gives_templates(monkeypatch):
    monkeypatch.setattr(chat_template_utils, "datetime", SimpleNamespace(now=lambda: date(2025, 1, 1)))


def answer(content="", **fields):
    return Turn("assistant", content, learned=True, **fields)


class Served:
    """A template, used the way transformers' documentation says."""

    def __init__(self, name):
        self.tokenizer = published_tokenizer(name)
        self.renderer = Renderer(self.tokenizer)

    def trained(self, *turns, tools=()):
        """The text before the last answer, each answer, and the remarks."""
        rendering = self.renderer.render(Conversation(Origin("data.jsonl", 1), turns, tools))
        assert rendering.is_stopped and rendering.answers[-1][1] == len(rendering.text)
        answers = [rendering.text[start:end] for start, end in rendering.answers]
        return rendering.text[: rendering.answers[-1][0]], answers, " ".join(rendering.remarks)

    def texts(self, *turns, tools=(), modes=({}, OFF), prompting=False):
        """What the template gives, for each form of the messages that it takes."""
        for switches, in_parts, as_text, no_words in product(modes, (False, True), (False, True), ("", None)):
            messages = [message(turn, in_parts, as_text, no_words) for turn in turns]
            with suppress(TemplateError, TypeError, AttributeError):
                yield self.tokenizer.apply_chat_template(
                    messages, list(tools) or None, tokenize=False,
                    add_generation_prompt=prompting, **switches,
                )  # fmt: skip

    def is_a_prompt(self, text, *turns, **options):
        return text in self.texts(*turns, prompting=True, **options)

    def shows_a_call(self, text):
        """DeepSeek-R1's template shows a single call, but never ends it."""
        after_the_call = text.partition("quince")[2].partition(RESULT.content)
        return after_the_call[1] and any(stop in after_the_call[0] for stop in self.renderer.stop_tokens)

    def stops_once(self, written):
        stops = self.renderer.stop_tokens
        return written.endswith(tuple(stops)) and sum(map(written.count, stops)) == 1


def message(turn, in_parts, as_text, no_words):
    fields = {
        "role": turn.role,
        "content": [{"type": "text", "text": turn.content}] if in_parts else turn.content or no_words,
    }
    if turn.reasoning:
        fields |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
    for call in turn.calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments) if as_text else call.arguments}
        fields.setdefault("tool_calls", []).append({"type": "function", "id": call.id, "function": function})
    return fields | ({"name": "pick", "tool_call_id": turn.answers.id} if turn.answers else {})


@pytest.mark.parametrize("name", published_templates())
def test_the_targets_are_what_follows_the_prompt_up_to_the_stop_token(name):
    served = Served(name)
    for check in (answers, reasoning, calls):
        check(served)


def answers(served):
    history = QUESTION, answer("Not yet."), Turn("user", "And now?")
    prompt, (first, last), remarks = served.trained(*history, answer("Very."))
    assert served.is_a_prompt(prompt, *history)
    assert "Very." in last and served.stops_once(last) and not remarks
    assert "Not yet." in first and "ripe" not in first and "now" not in first
    whole = [text for text in served.texts(*history, answer("Very.")) if text.startswith(prompt) and "Very." in text]
    assert not whole or any(text.startswith(prompt + last) or (prompt + last).startswith(text) for text in whole)


def reasoning(served):
    thinking = (ON, ON | {"reasoning_effort": "high"})
    prompt, [written], _ = served.trained(QUESTION, reasoned := answer("Very.", reasoning="It is soft."))
    assert served.is_a_prompt(prompt, QUESTION, modes=thinking)
    assert written.index("It is soft.") < written.index("Very.") and served.stops_once(written)
    own = [text for text in served.texts(QUESTION, reasoned, modes=thinking) if "It is soft." in text]
    assert not own or any(text.startswith(prompt + written) or (prompt + written).startswith(text) for text in own)
    assert ("<think>" in written) <= ("<|channel" not in served.tokenizer.chat_template)


def calls(served):
    calling = answer(calls=CALLS[:1])
    prompt, [written], remarks = served.trained(QUESTION, calling, tools=(TOOL,))
    assert "Takes from the tree." in prompt and "quince" in written and served.stops_once(written)
    own = [text for text in served.texts(QUESTION, calling, RESULT, tools=(TOOL,)) if served.shows_a_call(text)]
    assert ("<tool_call> and <tool_response> text" in remarks) == (not own)
    if own and not remarks:
        assert served.is_a_prompt(prompt, QUESTION, tools=(TOOL,))
        assert any(written.partition("pick")[2] in text for text in own)
        for last, modes in (
            (answer("Done."), ({}, OFF)),
            (answer("Done.", reasoning="It is down."), (ON, ON | {"reasoning_effort": "high"})),
        ):
            prompt, _, _ = served.trained(QUESTION, calling, RESULT, last, tools=(TOOL,))
            assert served.is_a_prompt(prompt, QUESTION, calling, RESULT, tools=(TOOL,), modes=modes)

    both = answer("One moment.", calls=CALLS), RESULT, Turn("tool", "It hung on.", answers=CALLS[1])
    _, written, remarks = served.trained(QUESTION, *both, answer("Done."), tools=(TOOL,))
    assert all(map(served.stops_once, written))
    assert all(words in "".join(written) for words in ("quince", "cherry", "Done."))
    assert not any(words in "".join(written) for words in ("ripe", "It fell.", "It hung on."))
    assert ("One moment." in written[0]) != ("words beside a tool call" in remarks)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10", "gptoss"])
def test_a_template_that_searches_the_whole_conversation_does_linear_work_for_the_same_text(name, monkeypatch):
    served, lookups, look_up = Served(name), [], SandboxedEnvironment.getattr
    exchange = QUESTION, answer(calls=CALLS[:1], reasoning="Pick it."), RESULT, answer("Very."), answer("Soft, too.")
    marker = Marker(served.tokenizer, served.tokenizer.chat_template)
    assert marker.render(exchange * 3).text == next(served.texts(*exchange * 3))

    monkeypatch.setattr(SandboxedEnvironment, "getattr", lambda *given: lookups.append(1) or look_up(*given))
    marker.render(exchange * 10)
    for_ten = len(lookups)
    marker.render(exchange * 40)
    assert 0 < len(lookups) - for_ten < 4.2 * for_ten


def test_thinking_stays_off_where_the_only_reasoning_is_hidden_in_the_history():
    served, later = Served("gemma4_v10"), (Turn("user", "And now?"), answer("Very."))
    hidden = served.trained(QUESTION, answer("Not yet.", reasoning="It is hard."), *later)
    assert hidden == served.trained(QUESTION, answer("Not yet."), *later)
