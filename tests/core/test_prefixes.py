"""A beginning that rows share is computed once a step, with the gradient of whole rows."""

import json
import shutil
import weakref

import pytest
import torch

from moro_core.model.language_model import ComputedPrefix, LanguageModel
from moro_core.run.events import Oom
from tests.support.limits import train_within
from tests.support.models import write_model
from tests.support.workshop import assert_same_gradients, assert_same_weights, text_of

SLOW = {"training.fast_paths": False}


def chats(count=16, shared=120):
    """All have one system prompt, and every other row goes on in the same way."""
    system, documents = text_of(shared), [text_of(70, seed=1), "No."]
    return [
        {"system": system, "prompt": f"{documents[row % 2]} {row}", "completion": text_of(3 + row, row)}
        for row in range(count)
    ]


@pytest.fixture(scope="module")
def grouped_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "grouped", num_key_value_heads=1, initializer_range=0.1)


@pytest.fixture(autouse=True)
def _rows_that_begin_alike(shop, grouped_model):
    shop.write(chats())
    shop.settings |= {"model.name": str(grouped_model), "training.gradient_accumulation_steps": 4}
    shop.settings |= {"training.learning_rate": 1e-2, "training.warmup_ratio": 0}


@pytest.fixture
def computed(monkeypatch):
    """The length of each prefix that has been computed for a gradient, but for the probe's."""
    real, lengths = LanguageModel.compute_prefix, []

    def compute_prefix(model, row, length):
        if model.inner.training:
            lengths.append(length)
        return real(model, row, length)

    monkeypatch.setattr(LanguageModel, "compute_prefix", compute_prefix)
    return lengths


@pytest.mark.parametrize(
    "settings",
    [{}, {"adapter.type": "none", "training.batch_size": "auto"}, {"training.gradient_checkpointing": True}],
    ids=["lora", "all weights", "checkpointing"],
)
def test_nested_prefixes_run_once_a_step_with_the_gradient_and_validation_of_whole_rows(shop, computed, settings):
    shop.write(chats(24))
    shop.settings |= settings | {"dataset.validation_ratio": 0.34, "health.audit_share": 0, "training.max_steps": 2}
    fast, slow = shop.train(), shop.train(SLOW, "slow")
    assert sum(120 < length < 150 for length in computed) == 2 and sum(length > 190 for length in computed) == 2
    assert_same_gradients(fast, slow)
    assert fast.column("validation", "loss") == pytest.approx(slow.column("validation", "loss"), abs=1e-4)


@pytest.mark.parametrize("own_tokens", [0, 20, 600], ids=["equal rows", "short rows", "long rows"])
def test_targets_inside_a_prefix_count_once_for_each_row(shop, computed, own_tokens):
    shop.write([{"text": text_of(100) + text_of(own_tokens + 1, row)} for row in range(8)])
    shutil.copy("data.jsonl", "held-out.jsonl")
    shop.settings |= {"dataset.validation_source": "held-out.jsonl", "training.max_steps": 2, "adapter.type": "none"}
    fast, slow = shop.train(), shop.train(SLOW, "slow")
    assert computed
    assert_same_gradients(fast, slow)
    assert fast.column("validation", "loss") == pytest.approx(slow.column("validation", "loss"), abs=1e-4)


def test_rows_within_a_sliding_window_share_and_longer_ones_do_not(shop, computed):
    shop.settings["model.name"] = str(write_model(shop.folder / "window", kind="mistral", sliding_window=200))
    assert_same_gradients(shop.train(), shop.train(SLOW, "slow"))
    assert computed and max(computed) < 190


def test_a_recurrent_model_does_not_share(shop, computed):
    hybrid = write_model(shop.folder / "hybrid", kind="lfm2", layer_types=["conv", "full_attention"])
    shop.settings["model.name"] = str(hybrid)
    assert_same_gradients(shop.train(), shop.train(SLOW, "slow"))
    assert not computed


def test_a_prefix_whose_gradient_is_lost_fails_the_check(shop, computed, monkeypatch):
    monkeypatch.setattr(ComputedPrefix, "backward", lambda _: None)
    assert "A beginning that rows share is computed for each of them (its" in shop.train().log
    assert not computed


def test_an_audit_and_a_resume_change_no_bit_even_with_dropout(shop):
    shop.settings |= {"adapter.dropout": 0.2, "training.max_steps": 3}
    unbroken = shop.train({"health.audit_share": 0}, "unbroken")
    shop.train(stop_after=1)
    resumed = shop.train(inject=["corrupt@2"])
    assert resumed.column("corruption", "injected") == [True]
    assert_same_weights(resumed, unbroken)


def test_a_prefix_that_does_not_fit_is_freed_and_its_rows_run_whole_before_any_is_clamped(shop, monkeypatch):
    real, alive, alive_at_the_flush = ComputedPrefix.backward, weakref.WeakSet(), []

    def backward(prefix):
        alive.add(prefix)
        if prefix.length > 100:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        real(prefix)

    def look(event):
        if isinstance(event, Oom):
            alive_at_the_flush.append(len(alive))

    monkeypatch.setattr(ComputedPrefix, "backward", backward)
    healed = shop.train(on_event=look)
    assert healed.levels == {1, 2, 3} and "now run whole" in healed.log and not healed.ledger
    assert set(alive_at_the_flush) == {0}
    assert_same_gradients(healed, shop.train(SLOW, "slow"))


def test_a_prefix_too_long_for_memory_is_checkpointed_and_still_shared(any_shop, wide_model):
    any_shop.write(chats(4, shared=2200))
    any_shop.settings |= {"model.name": str(wide_model), "adapter.type": "none", "training.max_steps": 1}
    any_shop.settings["training.learning_rate"] = 1e-3
    limited = train_within(any_shop, 330)
    assert 3 in limited.levels and not limited.ledger and "now run whole" not in limited.log
    assert_same_gradients(limited, any_shop.train(SLOW))


def test_clamped_rows_share_their_first_window(shop, computed):
    shop.write([{"text": text_of(100) + text_of(90, row)} for row in range(8)])
    shop.settings["dataset.max_seq_length"] = 128
    assert_same_gradients(shop.train(), shop.train(SLOW, "slow"))
    assert computed


def test_each_worker_shares_among_its_own_rows(threads, shop, computed):
    threads.configure({"training.max_steps": 2, "training.gradient_accumulation_steps": 4})
    alone = shop.train(threads.settings | SLOW, "alone")
    threads.launch(2)
    assert threads.exit_codes() == {0} and len(computed) >= 4
    assert_same_gradients(threads.run, alone)


def test_a_plan_counts_a_prefix_once(shop, moro):
    shop.write([{"text": text_of(1000) + text_of(50, row)} for row in range(16)])
    shop.config({"training.batch_size": "auto", "training.device": "auto", "training.precision": "auto"})
    worst = json.loads(moro("plan --json --vram 16").out)["worst"]
    assert (worst["rows"], worst["length"]) == (16, 1051) and worst["tokens"] == pytest.approx(1000 + 16 * 51, abs=20)
