"""The built-in DPO and KTO: their mathematics against TRL's, on every level of the ladder, and their verdicts."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch

from moro_core.data.samples import Sample
from moro_core.errors import BadInput, ExitCode
from moro_core.model.inputs import Branch, Packer, shared_tokens
from moro_core.model.language_model import LanguageModel
from tests.support.limits import train_within
from tests.support.models import build_model, write_family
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

    assert "differs from the model's own" not in calm.log, "a fast path has failed its check"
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


def test_a_gpus_kernel_is_given_each_answer_with_the_prompt_that_it_borrows(monkeypatch):
    def kernel(query, key, value, query_bounds, key_bounds, most_queries, most_keys, scale, **_):
        assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
        rows = []
        for own, attended in zip(pairwise(query_bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
            parts = (
                each[slice(*at)].transpose(0, 1) for each, at in ((query, own), (key, attended), (value, attended))
            )
            queries, keys = own[1] - own[0], attended[1] - attended[0]
            mask = torch.ones(queries, keys).tril(keys - queries).bool()
            rows.append(torch.nn.functional.scaled_dot_product_attention(*parts, mask, scale=scale).transpose(0, 1))
        return torch.cat(rows)

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", kernel)
    texts = [
        np.array(ids, np.int32) for ids in ([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 7], [1, 2, 8, 9, 9], [1, 2, 8, 9, 5, 5])
    ]
    rows = [Sample(0, ids, np.arange(len(ids)) >= 4) for ids in texts]
    branches = [
        rows[0],
        *(Branch(0, row.ids, row.targets, shared_tokens(before, row)) for before, row in pairwise(rows)),
    ]
    model = LanguageModel(build_model(), torch.device("cpu"), torch.float32, lambda: None)
    plain = model.row_losses(rows)
    model.packer = Packer(model.inner, "in_one_kernel")
    torch.testing.assert_close(model.row_losses(branches), plain)
    assert [each.shared for each in branches[1:]] == [3, 2, 3]


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "mistral"])
def test_a_model_that_shares_no_prompt_trains_alike(shop, family, monkeypatch):
    shop.write(pairs(8))
    settings = {"model.name": str(write_family(shop.folder / family, family)), "training.objective": "dpo"}
    fast = shop.train(settings)
    fit_only(monkeypatch, rows=1)
    assert_same_gradients(shop.train(settings | {"training.fast_paths": False}, "plain"), fast)


def test_a_real_limit_takes_a_long_pair_up_the_ladder_with_the_same_gradient(any_shop, wide_model):
    any_shop.write([*pairs(4), *pairs(1, length=400)])
    any_shop.settings |= {"model.name": str(wide_model), "training.objective": "dpo"}
    limited, unlimited = train_within(any_shop, 90), any_shop.train()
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
    with pytest.raises(Exception, match=r"training\.beta went from 0\.1 to 0\.3"):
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


def test_the_verdict_the_log_and_the_evaluation_speak_of_rewards(preferring, moro):
    run = preferring.train({"training.max_steps": 20, "dataset.validation_ratio": 0.2})
    first, last = run.events("validation")[0], run.events("validation")[-1]
    assert (first["reward_accuracy"], first["reward_margin"], first["chosen_likelihood"]) == (0.5, 0, 1)
    assert last["reward_accuracy"] > 0.8 and run.finished["verdict"] == "improved" and "collapsing" not in run.log
    assert f"The held-out rows end at reward accuracy {last['reward_accuracy']:.0%}, margin" in run.log
    assert "| Reward accuracy 50%" in run.log

    result = json.loads(moro(f"eval {run.path} --step last --max-new-tokens 2 --limit 16 --json").out)
    assert (result["base"]["reward_accuracy"], result["base"]["reward_margin"]) == (0.5, 0)
    for name in ("reward_accuracy", "reward_margin"):
        assert result["tuned"][name] == pytest.approx(last[name], abs=1e-3)


def test_an_evaluation_takes_the_adapter_that_the_run_started_from_for_its_base(shop, fluent_model, moro):
    shop.write(pairs(40))
    shop.settings |= {"model.name": str(fluent_model), "training.max_steps": 6, "evaluation.prompts": 0}
    start = {"adapter.start_from": str(shop.train(name="supervised").path)}
    run = shop.train(start | {"training.objective": "dpo", "dataset.validation_ratio": 0.1})
    result = json.loads(moro(f"eval {run.path} --step last --max-new-tokens 2 --limit 4 --json").out)
    assert result["tuned"]["reward_margin"] == pytest.approx(run.column("validation", "reward_margin")[-1], abs=1e-3)


def test_a_collapse_of_the_chosen_answers_is_warned_of_and_ruin_is_rolled_back(shop, fluent_model):
    shop.write([each | {"chosen": each["rejected"][:-1] + "?"} for each in pairs(80)])
    shop.settings |= {"model.name": str(fluent_model), "training.objective": "dpo", "training.max_steps": 20}
    run = shop.train({"training.beta": 0.01, "training.learning_rate": 2e-3, "training.max_steps": 18})
    assert run.log.count("[WARN] The chosen answers' likelihood is collapsing while the loss falls") == 1
    assert "is collapsing" in run.log.split("[VERDICT]")[1] and not run.events("rollback")

    shop.write(pairs(80))
    rescued = shop.train({"training.learning_rate": 1.0}, "rescued")
    assert "is too high" in rescued.log and rescued.finished["status"] == "done"
    assert rescued.column("step", "chosen_likelihood")[-1] > 0.5


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"training.batch_size": 1, "training.gradient_accumulation_steps": 1}, "an effective batch of 1 will not do"),
        ({"dataset.train_on_prompt": True}, "no use for dataset.train_on_prompt"),
    ],
)
def test_settings_that_kto_cannot_follow_are_refused(shop, settings, says):
    with pytest.raises(BadInput, match=says):
        shop.job(settings | {"training.objective": "kto"})


def test_a_plan_counts_both_answers_and_the_prompt_once(shop, moro):
    shop.write([{"prompt": f"{row}" + "p" * 200, "chosen": "a" * 20, "rejected": "b" * 50} for row in range(4)])

    def tokens(objective):
        shop.config({"training.objective": objective, "training.batch_size": 1})
        return json.loads(moro("plan --json").out)["worst"]["tokens"]

    assert tokens("dpo") - tokens("sft") == 52
