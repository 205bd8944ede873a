"""The answers to held-out prompts that a run writes at each validation."""

import json
import re

import pytest
import torch
import transformers

from moro_core.data.prompts import Prompter
from moro_core.data.turns import Turn
from moro_core.run.answers import read_answers
from tests.support.by_hand import Plain, questions
from tests.support.models import write_family, write_model
from tests.support.reading import published_templates, published_tokenizer
from tests.support.workshop import assert_same_weights


def history(run):
    return {each.step: each.answers for each in read_answers(run.run, run.state)}


@pytest.mark.parametrize("settings", [{}, {"dataset.train_on_prompt": True}])
def test_the_answers_are_those_of_plain_transformers_and_stay_out_of_the_record(asking, moro, fluent_model, settings):
    run = asking.train(settings)
    assert list(history(run)) == run.column("validation", "step") == [0, 15, 30]
    rows = questions(80)
    for step, model in ((0, Plain(fluent_model)), (30, Plain(run.run.final))):
        assert len(history(run)[step]) == 3
        for each in history(run)[step]:
            row = rows[each.line - 1]
            assert (each.answer, each.stopped) == model.answer(row["prompt"], tokens=10)
            assert each.reference == row["completion"]
    for record in (run.run.events, run.run.log, run.run.final / "README.md"):
        assert "a fig" not in record.read_text()
    assert f"Step 0          {history(run)[0][0].answer}" in moro("status run --answers").out
    assert len(json.loads(moro("status run --answers --json").out)["answers"]) == 3


def test_answering_changes_no_weight_and_can_be_turned_off(asking):
    asking.settings |= {"adapter.dropout": 0.3, "training.max_steps": 6, "training.eval_steps": 2}
    silent = asking.train({"evaluation.prompts": 0}, "silent")
    assert not silent.run.answers.exists()
    assert_same_weights(asking.train(), silent)


def test_a_rollback_replaces_the_answers_and_a_resume_keeps_them(asking):
    asking.settings |= {"training.max_steps": 8, "training.eval_steps": 2}
    before = history(asking.train(stop_after=5))
    run = asking.train(inject=["nan@7"])
    assert run.events("rollback") and list(history(run)) == [0, 2, 4, 6, 8]
    assert history(run)[0] == before[0]
    assert [each.answer for each in history(run)[8]] == [
        Plain(run.run.final).answer(questions(80)[each.line - 1]["prompt"], tokens=10)[0] for each in history(run)[8]
    ]


@pytest.mark.parametrize(("most_rows", "heals", "answers"), [(1, True, 3), (0, True, 0), (1, False, 0)])
def test_an_oom_in_generating_is_healed_or_costs_only_the_answers(asking, monkeypatch, most_rows, heals, answers):
    generate = transformers.GenerationMixin.generate

    def with_little_memory(model, *, input_ids, **options):
        if len(input_ids) > most_rows and options["max_new_tokens"] > 1:
            torch.empty(2**60, dtype=torch.uint8)
        return generate(model, input_ids=input_ids, **options)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", with_little_memory)
    monkeypatch.setattr("moro_core.healing.ladder._SHORT_WAIT", ())
    run = asking.train({"training.max_steps": 2, "training.eval_steps": 1, "healing.enabled": heals})
    assert run.finished["status"] == "done" and bool(run.events("heal", level=2)) == heals
    assert run.log.count("do not fit in memory") == (0 if answers else 2)
    assert len(history(run).get(1, [])) == answers and not run.ledger


def test_no_prompt_is_longer_than_a_row_may_be(asking):
    run = asking.train({"training.max_steps": 1, "dataset.max_seq_length": 16})
    assert not history(run) and "longer than a row may be" in run.log


def test_a_model_that_cannot_generate_still_trains(asking, moro, monkeypatch):
    monkeypatch.setattr(transformers.GenerationMixin, "generate", None)
    run = asking.train({"training.max_steps": 2})
    assert run.finished["status"] == "done" and run.log.count("generating fails") == 1
    assert "fails a trial of generating" in moro("eval run").err


def test_by_default_answers_give_way_to_the_training(asking, tiny_model, monkeypatch):
    monkeypatch.setattr("moro_core.recipes.answers._SECONDS_TO_SPARE", 0)
    monkeypatch.setattr("moro_core.recipes.answers._SHARE_OF_THE_TIME", 1e-9)
    settings = {"model.name": str(tiny_model), "training.learning_rate": 1e-9, "training.eval_steps": 1}
    run = asking.train(settings | {"evaluation.max_new_tokens": 128, "training.max_steps": 4})
    assert list(history(run)) == [0, 4] and run.log.count("lifts that limit") == 1
    assert all(len(each.answer) <= 8 and not each.stopped for each in history(run)[4])


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "rwkv"])
def test_prompts_of_several_lengths_get_the_answers_that_each_gets_alone(asking, family):
    folder = asking.folder / family
    base = (
        write_model(folder, kind="rwkv", attention_hidden_size=32) if family == "rwkv" else write_family(folder, family)
    )
    run = asking.train({"model.name": str(base), "training.max_steps": 1, "evaluation.prompts": 8})
    model = Plain(base)
    assert len({len(each.prompt) for each in history(run)[0]}) > 1
    for each in history(run)[0]:
        assert each.answer == model.answer(questions(80)[each.line - 1]["prompt"], tokens=10)[0]


@pytest.mark.parametrize("name", published_templates()[::9])
def test_a_new_prompt_is_what_the_template_gives_a_server(name):
    tokenizer = published_tokenizer(name)
    tokenizer.chat_template = re.sub(r"strftime_now\(.*?\)", '"today"', tokenizer.chat_template)
    prompt = Prompter(tokenizer, [], None).text([Turn("user", "Which plum?")])
    contents = ("Which plum?", [{"type": "text", "text": "Which plum?"}])
    switches = ({}, {"enable_thinking": False, "thinking": False})
    assert any(prompt == _served(tokenizer, content, each) for content in contents for each in switches)


def _served(tokenizer, content, switches):
    try:
        messages = [{"role": "user", "content": content}]
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **switches)
    except Exception:
        return None
