"""The corpus: its cache, its split, its order, and what `moro data` says of it."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moro_core.data.corpus import SampleOrder
from moro_core.data.samples import Sample
from moro_core.data.tokens import Encoder
from tests.support.models import byte_tokenizer
from tests.support.reading import chat, jsonl, read
from tests.support.workshop import texts

ROWS = jsonl(chat(("user", "ripe?"), ("assistant", "yes")))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_tokens_are_made_once_for_each_data_and_template(tmp_path, cache, monkeypatch):
    real, calls = Encoder.encode, []
    monkeypatch.setattr(Encoder, "encode", lambda *arguments: calls.append(1) or real(*arguments))
    assert read(tmp_path, ROWS).samples == read(tmp_path, ROWS).samples
    assert len(calls) == 1
    assert read(tmp_path, ROWS.replace("yes", "nay")).learned() == ["nay<|im_end|>"]
    assert read(tmp_path, ROWS, tokenizer=byte_tokenizer(None)).marked().startswith("User:")


@pytest.mark.parametrize("part", ["tokens", "rows", "summary.json", "survey.json"])
def test_a_damaged_cache_is_made_again(tmp_path, cache, part):
    expected = read(tmp_path, ROWS).samples
    [file] = cache.rglob(part)
    file.write_bytes(file.read_bytes()[::-1])
    assert read(tmp_path, ROWS).samples == expected


def test_a_cache_that_cannot_be_written_costs_only_a_remark(tmp_path, cache):
    cache.write_text("not a folder")
    found = read(tmp_path, ROWS)
    assert found.learned() == ["yes<|im_end|>"]
    assert "held in RAM" in found.remarks


def test_no_validation_sample_is_trained_even_as_a_twin(tmp_path):
    found = read(tmp_path, jsonl(*({"text": f"row {min(row, 20)}"} for row in range(40))), validation_ratio=0.25)
    corpus = found.corpus
    assert (len(corpus.validation), len(corpus.training)) == (10, 30)
    assert set(map(found.marked, corpus.validation)).isdisjoint(map(found.marked, corpus.training))


def test_a_validation_split_that_duplicates_have_shrunk_is_reported(tmp_path):
    assert "0 rows are held out" in read(tmp_path, ROWS * 4, validation_ratio=0.5).remarks


def test_validation_comes_at_the_start_at_intervals_and_at_the_end(shop):
    run = shop.train({"dataset.validation_ratio": 0.1, "training.eval_steps": 4})
    assert run.column("validation", "step") == [0, 4, 8, 9]


def test_skips_are_in_the_ledger_once_however_often_the_run_resumes(shop):
    shop.write([*texts(40), {"text": ""}])
    shop.train(stop_after=2)
    run = shop.train()
    assert ([entry["line"] for entry in run.ledger], run.finished["samples_skipped"]) == ([41], 1)


def test_the_data_command_reports_what_a_run_then_trains(shop, moro):
    pairs = [{"question": f"fig {row}?", "answer": "a" * row} for row in range(21)]
    shop.write([*pairs, pairs[-1]])
    run = shop.config()
    found = json.loads(moro("data --json").out)
    assert (found["samples"], found["skipped"], found["duplicates"]) == (21, 1, 1)
    assert sum(bar["samples"] for bar in found["histogram"]) == 21
    moro("train")
    assert found["target_tokens"] == sum(run.column("step", "target_tokens"))
    assert found["lengths"]["p95"] == run.column("ready", "clamp_length")[0]
    shown = moro("data --sample 3").out
    for words in ("question/answer", "line 1: answer is empty", "<- p95", "assistant\n⟦aaa<|im_end|>⟧"):
        assert words in shown


def test_the_data_command_needs_no_model_and_shows_control_codes_as_text(shop, moro):
    shop.write([{"prompt": "[/bold]\x1b[2J", "completion": "fig"}])
    assert "[/bold]\\x1b[2J\n⟦fig<|end|>⟧" in moro("data data.jsonl").out


def test_dropped_duplicates_are_in_the_ledger(shop):
    shop.write([{"text": "fig"}, {"text": "plum"}, {"text": "fig"}])
    run = shop.train({"dataset.deduplicate": True})
    assert [(entry["line"], entry["action"]) for entry in run.ledger] == [(3, "skip")]


@given(st.integers(1, 60), st.integers(1, 20), st.integers(0, 3))
def test_each_epoch_trains_every_sample_once(samples, batch, epoch):
    order = SampleOrder({1: np.arange(samples)}, 42, batch)
    steps = range(epoch * order.steps_per_epoch + 1, (epoch + 1) * order.steps_per_epoch + 1)
    assert sorted(index for step in steps for index in order.at(step)) == list(range(samples))


@given(st.lists(st.booleans(), min_size=1, max_size=120), st.integers(2, 50))
def test_windows_train_every_target_once(targets, length):
    sample = Sample(0, np.arange(len(targets) + 1, dtype=np.int32), np.array([False, *targets]))
    windows = sample.clamped(length, "window")
    assert [token for window in windows for token in window.ids[window.targets]] == list(sample.ids[sample.targets])
    assert all(len(window) <= length and not window.targets[0] for window in windows)
    seen = {token for window in windows for token in window.ids}
    assert len(sample) <= length or sample.tokens_dropped(length, "window") == len(sample) - len(seen)


def test_the_head_of_a_long_prompt_that_no_window_shows_is_counted(shop):
    shop.write([{"prompt": "x" * 300, "completion": "y"}])
    run = shop.train({"dataset.max_seq_length": 50})
    assert run.finished["tokens_dropped"] == run.ledger[0]["tokens"] - 50 > 250
