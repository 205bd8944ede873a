"""Which tokens are trained, on the chat templates of published models."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import CHATML, byte_tokenizer
from tests.support.reading import chat, jsonl, published_tokenizer, read

TEMPLATES = ["smollm2", "qwen2_5", "llama3", "llama3_1", "gemma", "gemma3", "mistral", "qwen3", "qwen3_5_think"]
DIALOGUE = chat(
    ("system", "Be brief."), ("user", "ripe?"), ("assistant", "ripe"), ("user", "Sure?"), ("assistant", "Très.")
)
BASKET = {"type": "object", "properties": {"fruit": {"type": "string", "description": "Which."}}}
CALLING = chat(
    ("user", "Fetch two."),
    {
        "role": "assistant",
        "content": "One moment.",
        "tool_calls": [{"function": {"name": "pick", "arguments": {"fruit": each}}} for each in ("quince", "cherry")],
    },
    ("tool", "first result"),
    ("tool", "second result"),
    ("assistant", "Done."),
    tools=[{"name": "pick", "description": "Takes from the tree.", "parameters": BASKET}],
)


def tokenizer_for(template):
    return published_tokenizer(template) if template else byte_tokenizer(None)


@pytest.mark.parametrize("template", [*TEMPLATES, None])
def test_every_answer_and_its_stop_token_is_trained_and_nothing_else(tmp_path, template):
    found = read(tmp_path, jsonl(DIALOGUE), tokenizer=tokenizer_for(template))
    stop = found.tokenizer.eos_token
    assert [answer.strip() for answer in found.learned()] == [f"ripe{stop}", f"Très.{stop}"]
    assert "Be brief." in found.marked()
    assert found.marked().count("<s>") <= 1


@pytest.mark.parametrize("template", ["smollm2", "llama3_1", "gemma3", "mistral", "qwen3"])
def test_the_text_is_what_the_template_gives(tmp_path, template):
    found = read(tmp_path, jsonl(DIALOGUE), tokenizer=published_tokenizer(template))
    expected = found.tokenizer.apply_chat_template(DIALOGUE["messages"], tokenize=False)
    assert found.marked().replace("⟦", "").replace("⟧", "") == expected.rstrip()


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["a", "assistant", "user\nmodel", "é 🍐", "{{ a }}"]), min_size=4, max_size=4))
def test_words_that_repeat_or_look_like_the_template_do_not_move_the_mask(tmp_path_factory, words):
    row = chat(*zip(["user", "assistant"] * 2, words, strict=True))
    found = read(tmp_path_factory.mktemp("words"), jsonl(row))
    turns = ("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n⟦{}<|im_end|>⟧",) * 2
    assert found.marked() == "\n".join(turns).format(*words)


@pytest.mark.parametrize("template", [*TEMPLATES, None])
def test_tool_calls_are_trained_and_their_results_are_context(tmp_path, template):
    found = read(tmp_path, jsonl(CALLING), tokenizer=tokenizer_for(template))
    learned = "".join(found.learned())
    for words in ("One moment.", "pick", "quince", "cherry", "Done."):
        assert words in learned
    for words in ("Fetch two.", "Takes from the tree.", "first result", "second result"):
        assert words in found.marked() and words not in learned
    if template:
        assert ("written out as <tool_call>" in found.remarks) == (not template.startswith("qwen"))


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "smollm2", None])
@pytest.mark.parametrize(
    "answer",
    [{"content": "yes", "reasoning_content": "It is soft."}, {"content": "<think>\nIt is soft.\n</think>\n\nyes"}],
)
def test_reasoning_is_trained_before_its_answer(tmp_path, template, answer):
    row = chat(("user", "ripe?"), {"role": "assistant"} | answer)
    [learned] = read(tmp_path, jsonl(row), tokenizer=tokenizer_for(template)).learned()
    assert learned.strip().removeprefix("<think>\n") == "It is soft.\n</think>\n\nyes<|im_end|>"


def test_reasoning_that_the_template_hides_is_in_the_ledger(tmp_path):
    turns = ("user", "ripe?"), {"role": "assistant", "content": "yes", "reasoning": "It is soft."}
    found = read(tmp_path, jsonl(chat(*turns, *turns)), tokenizer=published_tokenizer("qwen3"))
    [entry] = found.corpus.left_out()
    assert (entry.line, entry.action, entry.tokens_dropped) == (1, "truncate", len("It is soft."))


def test_a_base_model_takes_a_pair_without_role_names_and_text_whole(tmp_path):
    rows = {"prompt": "2+2", "completion": 4}, {"text": "A plum."}, chat(("user", "a"), ("assistant", "b"))
    assert read(tmp_path, jsonl(*rows), tokenizer=byte_tokenizer(None)).samples == [
        "2+2\n⟦4<|im_end|>⟧",
        "A⟦ plum.<|im_end|>⟧",
        "User: a\nAssistant:⟦ b<|im_end|>⟧",
    ]


def test_a_template_that_looks_at_a_messages_end_sees_no_marker(tmp_path):
    template = CHATML.replace("{{ m.content }}", "{{ m.content.replace('/no_think', '').rstrip() or 'Default.' }}")
    row = chat(("system", "/no_think"), ("user", "a"), ("assistant", "a"))
    marked = read(tmp_path, jsonl(row), tokenizer=byte_tokenizer(template)).marked()
    assert marked.startswith("<|im_start|>system\nDefault.<|im_end|>") and marked.endswith("assistant\n⟦a<|im_end|>⟧")
