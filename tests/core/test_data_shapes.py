"""Shapes: what each kind of row means."""

import json
import re
from pathlib import Path

import pytest
import yaml

from moro_core.data.reading import UnknownColumns
from moro_core.errors import BadInput
from tests.support.models import byte_tokenizer
from tests.support.reading import Reading, chat, jsonl, read

SHARED = Path(__file__).parents[3] / "shared" / "data"
ASK, ANSWER = ("user", "ripe?"), ("assistant", "yes")
PLAIN = chat(ASK, ANSWER)
LONGER = chat(("system", "Be brief."), ("user", "fig?"), ("assistant", "no"), ASK, ANSWER)
PICK = {"name": "pick", "description": "Picks.", "parameters": {"type": "object", "properties": {}}}
CALL = {"name": "pick", "arguments": {"fruit": "fig"}}
CALL_IN_TEXT = {"name": "pick", "arguments": '{"fruit": "fig"}'}
CALLING = chat(
    ASK,
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
    ("tool", "picked"),
    ANSWER,
    tools=[{"type": "function", "function": PICK}],
)


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


@pytest.mark.parametrize(
    ("row", "meaning"),
    [
        ({"prompt": "ripe?", "completion": "yes"}, PLAIN),
        ({"question": "ripe?", "answer": "yes"}, PLAIN),
        ({"prompt": "ripe?", "chosen": "yes", "rejected": "no"}, PLAIN),
        ({"prompt": PLAIN["messages"][:1], "completion": PLAIN["messages"][1:]}, PLAIN),
        ({"instruction": "ripe?", "input": "", "output": "yes"}, PLAIN),
        ({"instruction": "Say.", "input": "ripe?", "output": "yes"}, chat(("user", "Say.\n\nripe?"), ANSWER)),
        ({"instruction": "ripe?", "output": "yes", "system": "Be brief.", "history": [["fig?", "no"]]}, LONGER),
        ({"question": "ripe?", "answer": 0}, chat(ASK, ("assistant", "0"))),
        ({"messages": json.dumps(PLAIN["messages"])}, PLAIN),
        (chat(("user", [{"type": "text", "text": "ri"}, {"type": "text", "text": "pe?"}]), ANSWER), PLAIN),
        (PLAIN | {"label": True}, PLAIN),
        ({"user": "ripe?", "assistant": "yes"}, PLAIN),
        ({"user": "alice", "input": "ripe?", "output": "yes"}, PLAIN),
        ({"prompt": "ripe?", "completion": "yes", "chat": "general", "tools": ["saw"], "history": "[none]"}, PLAIN),
        (sharegpt(("human", "fig?"), ("gpt", "no"), ("User", "ripe?"), ("bard", "yes"), system="Be brief."), LONGER),
        (
            chat(ASK, {"role": "assistant", "function_call": CALL_IN_TEXT}, ("function", "picked"), ANSWER)
            | {"functions": [PICK]},
            CALLING,
        ),
        (
            sharegpt(("human", "ripe?"), ("function_call", json.dumps(CALL)), ("observation", "picked"), ("gpt", "yes"))
            | {"tools": json.dumps([PICK])},
            CALLING,
        ),
    ],
)
def test_each_dialect_means_the_same_messages(tmp_path, row, meaning):
    one, other = read(tmp_path, jsonl(row, meaning)).samples
    assert one == other


@pytest.mark.parametrize("mark", [{"weight": 0}, {"loss": False}, {"loss_mask": 0}, {"label": False}])
def test_a_turn_can_be_context_only(tmp_path, mark):
    found = read(tmp_path, jsonl(chat(ASK, {"role": "assistant", "content": "no"} | mark, ASK, ANSWER)))
    assert found.learned() == ["yes<|im_end|>"]
    assert "no<|im_end|>" in found.marked()


def test_an_empty_answer_is_not_trained_and_is_reported(tmp_path):
    found = read(tmp_path, jsonl(sharegpt(("human", "a"), ("gpt", ""), ("human", "b"), ("gpt", "yes"))))
    assert found.learned() == ["yes<|im_end|>"]
    assert "an empty answer" in found.remarks


@pytest.mark.parametrize(
    ("row", "says"),
    [
        (PLAIN | {"label": False}, "bad answer"),
        (PLAIN | {"kto_tag": "false"}, "bad answer"),
        (PLAIN | {"label": 0}, "bad answer"),
        (PLAIN | {"label": -1}, "bad answer"),
        (PLAIN | {"label": "FALSCH"}, "bad answer"),
        (PLAIN | {"rejected": "yes"}, "rejected"),
        ({"text": "fig", "rejected": True}, "rejected"),
        (chat(ASK, {"role": "assistant", "content": "no", "weight": 0}), "not to be trained"),
        (chat(("user", [{"type": "image_url", "image_url": {"url": "a.png"}}]), ANSWER), "image_url"),
        (chat(("user", [{"type": "video", "video": "a.mp4"}]), ANSWER), "video"),
        (PLAIN | {"images": ["a.png"]}, "images"),
    ],
)
def test_rows_that_are_left_out_on_purpose_are_reported_and_do_not_count_as_broken(tmp_path, row, says):
    found = read(tmp_path, jsonl(PLAIN, *[row] * 20))
    assert (len(found.samples), len(found.skips)) == (1, 20)
    assert says in found.skips[0]


@pytest.mark.parametrize(
    ("row", "says"),
    [
        (chat(ASK), "no message is the assistant's"),
        (chat(("narrator", "a"), ANSWER), "the role narrator"),
        (chat(ASK, {"role": "assistant", "content": "a", "weight": 0.5}), "write 1 or 0"),
        (chat(ASK, {"role": "assistant", "function_call": {"name": "pick", "arguments": "{"}}), "not valid JSON"),
        ({"prompt": "a", "completion": ["b", "c"]}, "is a list"),
        (chat(ASK, ("assistant", ["red", "green"])), "should be text"),
        (chat(ASK, ("assistant", {"text": "a", "score": 3})), "should be text"),
        (chat({"role": "system", "parts": ["a"]}, ASK, ANSWER), "no content, only parts"),
    ],
)
def test_what_would_be_misread_is_skipped(tmp_path, row, says):
    assert says in read(tmp_path, jsonl(PLAIN, row)).skips[0]


def test_a_label_that_is_a_class_drops_no_row(tmp_path):
    rows = [{"prompt": f"fig {row}", "completion": ("sour", "sweet")[row % 2], "label": row % 2} for row in range(9)]
    found = read(tmp_path, jsonl(*rows))
    assert len(found.samples) == 9 and "label is taken for no verdict" in found.remarks
    by_class = [{"prompt": "fig", "completion": f"no. {row}", "label": row // 60} for row in range(130)]
    with pytest.raises(BadInput, match=r"line 121: .*ignore_columns"):
        read(tmp_path, jsonl(*by_class))
    assert len(read(tmp_path, jsonl(*by_class), ignore_columns="label").samples) == 130


def test_unknown_columns_are_listed_with_a_line_that_works(tmp_path):
    content = "ID,Visit Note,kind,dialogue\n1,Sore knee.,a,Doctor: Where does it hurt?\n"
    with pytest.raises(BadInput, match="ID, Visit Note, kind, dialogue") as refusal:
        read(tmp_path, content, "a.csv")
    columns = yaml.safe_load(re.search("dataset.columns: (.*)", str(refusal.value))[1])
    found = read(tmp_path, content, "a.csv", columns=columns)
    assert found.learned() == ["Sore knee.<|im_end|>"]
    assert "not read: kind" in found.remarks


@pytest.mark.parametrize(
    ("row", "guess"),
    [
        ({"chosen": "Human: a Assistant: b", "rejected": "Human: a Assistant: c"}, {"text": "chosen"}),
        ({"role": "user", "content": "a"}, {}),
        ({"completion": "a", "label": "true"}, {}),
        ({"ask": "a", "answers": {"text": ["b"]}}, {}),
    ],
)
def test_no_line_is_suggested_that_would_misread_the_row(tmp_path, row, guess):
    with pytest.raises(UnknownColumns) as refusal:
        read(tmp_path, jsonl(row))
    assert refusal.value.guess == guess


def test_a_misspelt_column_gets_a_suggestion(tmp_path):
    with pytest.raises(BadInput, match="Did you mean dialogue"):
        read(tmp_path, "dialogue,note\na,b", "a.csv", columns={"prompt": "dialog", "completion": "note"})


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the public fine-tuning files beside the checkout")
@pytest.mark.parametrize(
    ("name", "samples", "skipped"),
    [
        ("axolotl_missingturns.json", 1, 0),
        ("c4_demo.jsonl", 300, 0),
        ("fastchat_dummy_conversation.json", 500, 0),
        ("glaive_toolcall_en_demo.json", 300, 0),
        ("gsm8k_test.jsonl", 1319, 0),
        ("identity.json", 91, 0),
        ("kto_en_demo.json", 150, 150),
        ("mts_dialog_train.csv", 1201, 0),
        ("xtuner_qwen35_messages.jsonl", 12, 5),
    ],
)
def test_public_files_are_read_whole(name, samples, skipped):
    columns = {"prompt": "dialogue", "completion": "section_text"} if name.endswith(".csv") else {}
    found = Reading(SHARED / name, byte_tokenizer(), columns=columns)
    assert (len(found.corpus.kept), len(found.skips)) == (samples, skipped)
    assert not any(skip.broken for skip in found.corpus.skips)
