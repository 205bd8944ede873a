"""The built-in DPO and KTO: their mathematics against TRL's, on every level of the ladder, and their verdicts."""

import pytest

from moro_core.errors import ExitCode
from moro_core.model.language_model import LanguageModel
from tests.support.limits import train_within
from tests.support.models import write_family
from tests.support.preferences import ROWS, pairs, trained_by_trl
from tests.support.scripts import out_of_memory
from tests.support.workshop import assert_same_gradients, assert_same_training, assert_same_weights

AS_IN_TRL = {"training.max_steps": 20, "training.lr_scheduler": "constant", "training.warmup_ratio": 0}


@pytest.fixture(params=ROWS)
def preferring(request, shop, fluent_model):
    """A shop for each objective, with a model that has something to lose."""
    shop.write(ROWS[request.param](80))
    shop.settings |= {"model.name": str(fluent_model), "training.objective": request.param, "evaluation.prompts": 0}
    return shop


def fit_only(monkeypatch, rows):
    real = LanguageModel.log_probabilities
    monkeypatch.setattr(
        LanguageModel, "log_probabilities", lambda *given: out_of_memory() if len(given[1]) > rows else real(*given)
    )


@pytest.mark.parametrize("trained", ["a supervised run's adapter", "all weights"])
def test_twenty_steps_equal_those_of_trl_whole_and_split(preferring, trained, monkeypatch):
    settings = AS_IN_TRL | {"adapter.type": "none", "training.learning_rate": 2e-4}
    if trained != "all weights":
        supervised = preferring.train({"training.objective": "sft", "training.max_steps": 4}, "supervised")
        settings = AS_IN_TRL | {"adapter.start_from": str(supervised.path), "training.beta": 0.2}
    calm = preferring.train(settings)
    fit_only(monkeypatch, rows=1)
    split, by_trl = preferring.train(settings, "split"), trained_by_trl(preferring, calm)

    assert not calm.levels and split.levels == {1, 2} and calm.losses[-1] < 0.8 * calm.losses[0]
    for run in (calm, split):
        assert run.losses == pytest.approx(by_trl.losses, abs=1e-4)
        assert_same_weights(run, by_trl, tolerance=1e-4)
        margins = [each.get("rewards/margins") for each in by_trl.logs]
        assert run.column("step", "reward_margin") == pytest.approx(margins, abs=1e-3)
    if calm.state.objective == "kto":
        assert trained == "all weights" or any(each["kl"] > 0 for each in by_trl.logs), "or the KL term is not tested"
    else:  # in the first step all rewards are 0, which is a miss for TRL and half a hit here
        accuracies = [each["rewards/accuracies"] for each in by_trl.logs]
        assert calm.column("step", "reward_accuracy") == [0.5, *accuracies[1:]]


def test_a_pairs_prompt_goes_through_the_model_once(shop, monkeypatch):
    shop.write([{"prompt": "p" * 100, "chosen": "a" * 10, "rejected": "b" * 20}])
    real, sizes = LanguageModel._inputs, []
    monkeypatch.setattr(
        LanguageModel, "_inputs", lambda *given, **more: sizes.append(real(*given, **more)) or sizes[-1]
    )
    run = shop.train({"training.objective": "dpo", "training.max_steps": 1})
    [whole], [targets] = run.column("step", "tokens"), run.column("step", "target_tokens")
    assert targets == 11 + 21 and max(each.arguments["input_ids"].numel() for each in sizes) < whole - 100


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "mistral"])
def test_a_model_that_shares_no_prompt_trains_alike(shop, family, monkeypatch):
    shop.write(pairs(8))
    settings = {"model.name": str(write_family(shop.folder / family, family)), "training.objective": "dpo"}
    fast = shop.train(settings)
    fit_only(monkeypatch, rows=1)
    assert_same_gradients(shop.train(settings | {"training.fast_paths": False}, "plain"), fast)


def test_a_real_limit_takes_long_answers_up_the_ladder_with_the_same_gradient(preferring, wide_model):
    rows = ROWS[preferring.settings["training.objective"]]
    preferring.write([*rows(6), *rows(2, length=500)])
    preferring.settings["model.name"] = str(wide_model)
    limited, unlimited = train_within(preferring, 90), preferring.train()
    assert 3 in limited.levels and "0 data loss" in limited.log
    assert_same_gradients(limited, unlimited)


def test_the_windows_of_a_long_answer_are_judged_together(preferring, monkeypatch):
    settings = {"dataset.max_seq_length": 32, "training.max_steps": 3}
    whole = preferring.train(settings | {"training.batch_size": "auto", "training.gradient_accumulation_steps": 1})
    fit_only(monkeypatch, rows=1)
    assert_same_gradients(preferring.train(settings, "split"), whole)
    assert {entry["action"] for entry in whole.ledger} == {"window"} and len(whole.ledger) == 12


def test_a_resumed_run_keeps_its_reference_and_ends_bit_for_bit_alike(preferring):
    settings = {"training.max_steps": 12, "training.save_steps": 3, "healing.certify_after": 1}
    settings |= {"adapter.type": "none", "training.learning_rate": 1e-4, "dataset.validation_ratio": 0.1}
    unbroken = preferring.train(settings, "unbroken", inject=["nan@9"])
    preferring.train(settings, stop_after=5)
    with pytest.raises(Exception, match=r"training\.beta was 0\.1, and is now 0\.3"):
        preferring.train(settings | {"training.beta": 0.3})
    resumed = preferring.train(settings, inject=["nan@9"])
    assert resumed.events("rollback") and resumed.column("ready", "step") == [0, 5]
    assert_same_weights(resumed, unbroken)


def test_three_workers_train_as_one_does(threads, preferring):
    threads.configure({"training.max_steps": 12, "dataset.validation_ratio": 0.1})
    alone = preferring.train(threads.settings, "alone")
    threads.launch(3)
    assert threads.exit_codes() == {ExitCode.DONE}
    assert_same_training(threads.run, alone)
    for field in ("loss", "reward_accuracy", "reward_margin"):
        assert threads.run.column("validation", field) == pytest.approx(alone.column("validation", field), abs=1e-3)
