"""Pairs and labelled answers in the shapes that people have, as DPO and KTO read them."""

import json

import pytest

from moro_core.errors import BadInput
from tests.core.test_data_dialects import BAD, BEFORE, GOOD, PREFERENCES, WRITERS
from tests.support.reading import read

PAIRS = PREFERENCES | {
    "alpaca": {"instruction": "Tides?", "history": [["Hello.", "Ahoy."]], "chosen": "Low.", "rejected": "yes"},
    "an answer in the messages": {"messages": BEFORE + GOOD, "rejected_response": "yes"},
    "only the last exchange repeated": {"prompt": BEFORE, "chosen": BEFORE[2:] + GOOD, "rejected": BEFORE[2:] + BAD},
    "an answer without weight": {"messages": [*BEFORE, GOOD[0] | {"weight": 0}], "rejected_response": "yes"},
    "a stray answer": {"messages": BEFORE + BAD, "prompt": "Tides?", "chosen": BEFORE + GOOD, "rejected": BEFORE + BAD},
}
PROMPT = (
    "<|im_start|>user\nHello.<|im_end|>\n<|im_start|>assistant\nAhoy.<|im_end|>\n<|im_start|>user\nTides?<|im_end|>\n"
)


def answered(answer):
    return f"{PROMPT}<|im_start|>assistant\n⟦{answer}<|im_end|>⟧"


def rows_as(folder, objective, *rows, **options):
    return read(folder, "".join(json.dumps(row) + "\n" for row in rows), objective=objective, **options)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("form", PAIRS)
def test_every_shape_of_a_pair_gives_the_same_two_texts(tmp_path, form, name):
    reading = read(tmp_path, WRITERS[name](PAIRS[form]), name, objective="dpo")
    assert (reading.marked(), reading.marked(rejected=True)) == (answered("Low."), answered("yes"))
    assert "not trained" not in reading.remarks


@pytest.mark.parametrize(
    ("chosen", "rejected", "prompt"),
    [("The sky is blue.", "The sky is black.", "The sky is"), ("天空是蓝色的", "天空是绿色的", "天空是")],
)
def test_two_texts_imply_the_prompt_that_they_begin_with(tmp_path, chosen, rejected, prompt):
    reading = rows_as(tmp_path, "dpo", {"chosen": chosen, "rejected": rejected})
    assert reading.marked(rejected=True) == f"{prompt}⟦{rejected.removeprefix(prompt)}<|im_end|>⟧"
    with pytest.raises(BadInput, match=r"set training\.objective to dpo"):
        rows_as(tmp_path, "sft", {"chosen": chosen, "rejected": rejected})


def test_a_column_beside_an_implied_prompt_is_named(tmp_path):
    reading = rows_as(tmp_path, "dpo", {"id": 1, "task": "Tides?", "chosen": "It is low.", "rejected": "It is high."})
    assert "these columns are not read: task." in reading.remarks


def test_an_answer_may_go_on_for_several_turns(tmp_path):
    reading = rows_as(
        tmp_path, "dpo", {"prompt": BEFORE[:1], "chosen": BEFORE[1:] + GOOD, "rejected": BAD + BEFORE[2:] + BAD}
    )
    assert (
        reading.learned() == ["Ahoy.<|im_end|>", "Low.<|im_end|>"] and reading.marked(rejected=True).count("yes") == 2
    )


@pytest.mark.parametrize(
    "row", [{"won": BEFORE + GOOD, "lost": BEFORE + BAD}, {"messages": BEFORE + BAD, "won": "Low.", "lost": "yes"}]
)
def test_the_two_answers_alone_may_be_named(tmp_path, row):
    reading = rows_as(tmp_path, "dpo", row, columns={"completion": "won", "rejected": "lost"})
    assert (reading.marked(), reading.marked(rejected=True)) == (answered("Low."), answered("yes"))


def test_named_columns_and_a_system_prompt_reach_both_answers(tmp_path):
    columns = {"prompt": "q", "completion": "won", "rejected": "lost"}
    reading = rows_as(
        tmp_path, "dpo", {"q": "Tides?", "won": "Low.", "lost": "yes"}, columns=columns, system_prompt="Be brief."
    )
    assert "Be brief." in reading.marked() and reading.marked(rejected=True) == reading.marked().replace("Low.", "yes")


@pytest.mark.parametrize(
    ("row", "is_good"),
    [
        ({"messages": BEFORE + GOOD, "label": False}, False),
        ({"prompt": BEFORE, "completion": GOOD, "label": 1}, True),
        ({"instruction": "Tides?", "history": [["Hello.", "Ahoy."]], "output": "Low.", "kto_tag": "FALSE"}, False),
        ({"conversations": BEFORE + GOOD, "Label": " Good"}, True),
    ],
)
@pytest.mark.parametrize("name", WRITERS)
def test_a_label_judges_only_the_last_answer(tmp_path, row, is_good, name):
    reading = read(tmp_path, WRITERS[name](row), name, objective="kto")
    assert (reading.marked(), reading.corpus.store.is_desirable(0)) == (answered("Low."), is_good)


@pytest.mark.parametrize(
    ("objective", "row", "says"),
    [
        ("dpo", {"prompt": "Tides?", "completion": "Low.", "label": True}, "no rejected answer.* set it to kto"),
        ("dpo", {"prompt": "Tides?", "chosen": "Low.", "rejected": ""}, "rejected is empty"),
        ("dpo", {"prompt": "Tides?", "completion": "Low.", "rejected": False}, "should hold the rejected answer"),
        (
            "dpo",
            {"chosen": BEFORE + GOOD, "rejected": [{"role": "user", "content": "Wind?"}, *BAD]},
            "follow different prompts",
        ),
        ("dpo", {"chosen": "Low.", "rejected": "yes"}, "it has no prompt"),
        ("kto", {"prompt": "Tides?", "chosen": "Low.", "rejected": "yes"}, "is a pair.* set it to dpo"),
        ("kto", {"prompt": "Tides?", "completion": "Low.", "label": 4}, "a rating or a class"),
        ("kto", {"prompt": "Tides?", "completion": "Low.", "label": "meh"}, "should be true or false"),
        ("kto", {"messages": BEFORE + GOOD, "answer": "7", "label": True}, "both messages and answer hold an answer"),
        ("dpo", {"prompt": "", "chosen": "It is low.", "rejected": "It is high."}, "its prompt is empty"),
        ("kto", {"text": "Low.", "label": True}, "needs a prompt and an answer"),
    ],
)
def test_a_row_that_does_not_suit_the_objective_is_named(tmp_path, objective, row, says):
    with pytest.raises(BadInput, match=f"line 1: .*{says}"):
        rows_as(tmp_path, objective, row)


def test_supervised_training_on_preferences_names_the_setting(tmp_path):
    assert "training.objective: dpo" in rows_as(tmp_path, "sft", PAIRS["explicit"]).remarks
    labelled = ({"prompt": "Tides?", "completion": text, "label": text == "Low."} for text in ("Low.", "yes"))
    assert "training.objective: kto" in rows_as(tmp_path, "sft", *labelled).skips[0]


def test_moro_data_shows_both_answers_and_names_pairs_without_a_difference(shop, moro):
    shop.write({"prompt": "Tides?", "chosen": "Low.", "rejected": each} for each in ("yes", "Low.", "no", "Low."))
    shop.config({"training.objective": "dpo"})
    printed = moro("data").out
    assert "⟦Low.<|im_end|>⟧\n\nRejected:" in printed and "⟦yes<|im_end|>⟧" in printed
    assert "both answers are the same: data.jsonl line 2, data.jsonl line 4" in " ".join(printed.split())
