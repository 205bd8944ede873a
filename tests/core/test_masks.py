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


@pytest.mark.parametrize("template", ["smollm2", "gemma", "mistral", "qwen3", None])
def test_tool_calls_are_trained_and_their_results_are_context(tmp_path, template):
    found = read(tmp_path, jsonl(CALLING), tokenizer=tokenizer_for(template))
    learned = "".join(found.learned())
    for words in ("One moment.", "pick", "quince", "cherry", "Done."):
        assert words in learned
    for words in ("Fetch two.", "Takes from the tree.", "first result", "second result"):
        assert words in found.marked() and words not in learned
    if template:
        assert ("written out as <tool_call>" in found.remarks) == (not template.startswith("qwen"))


def test_gpt_oss_writes_its_channels_and_one_call_at_a_time(tmp_path):
    call = ' to=functions.pick<|channel|>commentary json<|message|>{{"fruit": "{}"}}<|call|>'.format
    assert read(tmp_path, jsonl(CALLING), tokenizer=published_tokenizer("gptoss")).learned() == [
        "<|channel|>analysis<|message|>One moment.<|end|><|start|>assistant" + call("quince"),
        call("cherry"),
        "<|channel|>final<|message|>Done.<|return|>",
    ]


def test_the_end_of_an_answer_in_history_is_no_target_if_the_model_cannot_stop_with_it(tmp_path):
    row = chat(*[(each["role"], each["content"]) for each in DIALOGUE["messages"]], ("user", "Thanks."))
    learned = read(tmp_path, jsonl(row), tokenizer=published_tokenizer("gptoss")).learned()
    assert learned == ["<|channel|>final<|message|>ripe", "<|channel|>final<|message|>Très.<|return|>"]


def test_words_that_have_no_place_beside_a_call_are_in_the_ledger(tmp_path):
    found = read(tmp_path, jsonl(CALLING), tokenizer=published_tokenizer("llama3_1"))
    assert found.learned()[0] == '{"name": "pick", "parameters": {"fruit": "quince"}}<|eot_id|>'
    assert "words beside a tool call, so they are dropped" in found.remarks
    assert [entry.tokens_dropped for entry in found.corpus.left_out()] == [len("One moment.")]


@pytest.mark.parametrize("template", ["gemma4", "gemma4_v5", "gemma4_v10"])
@pytest.mark.parametrize(
    "answer",
    [
        {"content": "yes", "reasoning_content": "It is soft."},
        {"content": "<|channel>thought\nIt is soft.\n<channel|>yes"},
        {"content": "<think>It is soft.</think> yes"},
    ],
)
def test_gemma_4_thinks_in_its_own_tags_with_thinking_switched_on(tmp_path, template, answer):
    row = chat(("user", "ripe?"), {"role": "assistant"} | answer)
    found = read(tmp_path, jsonl(row), tokenizer=published_tokenizer(template))
    assert found.learned() == ["<|channel>thought\nIt is soft.\n<channel|>yes<turn|>"]
    assert "<|think|>" in found.marked() and not found.remarks


def test_text_that_a_template_cuts_out_of_an_answer_is_in_the_ledger(tmp_path):
    row = chat(("user", "ripe?"), ("assistant", "Well, <|channel>hidden<channel|> yes"))
    found = read(tmp_path, jsonl(row), tokenizer=published_tokenizer("gemma4_v5"))
    assert "does not show all of an answer" in found.remarks and list(found.corpus.left_out())


def test_train_on_prompt_learns_all_but_the_first_token(tmp_path):
    found = read(tmp_path, jsonl(chat(("user", "a"), ("assistant", "b"))), train_on_prompt=True)
    assert found.marked() == "<|im_start|>⟦user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>⟧"


def test_a_system_prompt_goes_to_each_conversation_that_has_none(tmp_path):
    rows = DIALOGUE, {"prompt": "2+2", "completion": "4"}, {"text": "A plum."}
    own, without, text = read(tmp_path, jsonl(*rows), system_prompt="Be kind.").samples
    assert without.startswith("<|im_start|>system\nBe kind.<|im_end|>")
    assert "Be kind." not in own + text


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
