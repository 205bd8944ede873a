"""Validation, the best model, early stopping, and the verdict that a run ends with."""

import json

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file

from moro_core.errors import AlreadyFinished, BadInput
from moro_core.run import events
from moro_core.run.state import RunState
from moro_core.run.verdict import judge
from tests.support.models import byte_tokenizer
from tests.support.workshop import assert_same_weights, orders, texts

OVERFITTING = {"training.learning_rate": 1e-2, "dataset.validation_ratio": 0.5, "training.max_steps": 60}


def plain_loss(folder, rows):
    model, tokenizer = peft.AutoPeftModelForCausalLM.from_pretrained(folder), byte_tokenizer()
    inputs = [torch.tensor([tokenizer.encode(row["text"] + tokenizer.eos_token)]) for row in rows]
    summed = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in inputs)
    return summed / sum(ids.numel() - 1 for ids in inputs)


def hold_out(shop, rows, name="held_out.jsonl"):
    (shop.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    shop.settings["dataset.validation_source"] = str(shop.folder / name)


@pytest.fixture
def overfitting(tuning):
    tuning.write(orders(4))
    hold_out(tuning, orders(16, seed=1))
    tuning.settings |= OVERFITTING | {"training.keep_checkpoints": 1}
    return tuning


def test_a_short_run_has_a_curve_and_its_verdict_is_everywhere(tuning, moro):
    run = tuning.train()
    assert run.column("validation", "step") == [0, 8, 16, 24, 30]
    first, *_, last = run.column("validation", "loss")
    figures = f"The held-out loss fell from {first:.3f} to {last:.3f}. The model to use is in final/."
    verdict, closing = run.log.splitlines()[-2:]
    assert verdict.endswith(f"[VERDICT] improved: {figures}")
    assert closing.endswith("[SUCCESS] Full training finished with 0 data loss")
    assert figures in moro("status run").out and figures in (run.run.final / "README.md").read_text()
    status = json.loads(moro("status run --json").out)
    assert status["verdict"] == "improved"
    assert status["validation"] == {"start": first, "best": last, "best_step": 30, "last": last}
    assert not run.run.best.exists()


def test_an_overfitted_run_hands_over_its_best_model(overfitting, moro):
    run = overfitting.train()
    figures, rows = json.loads(moro("status run --json").out)["validation"], orders(16, seed=1)
    assert (run.finished["verdict"], run.finished["exit_code"], run.events("rollback")) == ("overfit", 0, [])
    assert plain_loss(run.run.best, rows) == pytest.approx(figures["best"], abs=1e-4)
    assert plain_loss(run.run.final, rows) == pytest.approx(figures["last"], abs=1e-4)
    assert f"The model to use is in best/, from step {figures['best_step']}." in run.log
    assert figures["best_step"] in run.checkpoints
    for step, loss in (("best", "best"), (figures["best_step"], "best"), ("last", "last")):
        assert moro(f"export run to-{step} --step {step}").code == 0
        assert plain_loss(overfitting.folder / f"to-{step}", rows) == pytest.approx(figures[loss], abs=1e-4)
    assert "unfinished" not in (overfitting.folder / "to-best/README.md").read_text()
    assert f"It has: {figures['best_step']}, " in moro("export run nowhere --step 7").err
    assert "give best, last, or a step's number" in moro("export run nowhere --step first").err


def test_the_best_checkpoint_of_an_unfinished_run_is_exported_and_outlasts_a_resume(overfitting, moro):
    unbroken = overfitting.train(name="unbroken")
    overfitting.train(stop_after=50)
    assert moro("export run early --step best").code == 0
    for folder in (overfitting.folder / "early", overfitting.train().run.best):
        weights = (load_file(each / "adapter_model.safetensors") for each in (folder, unbroken.run.best))
        torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_early_stopping_ends_the_run_until_it_is_given_more_patience(overfitting):
    patience = {"training.early_stopping_patience": 2, "training.eval_steps": 3}
    run = overfitting.train(patience)
    best = min(run.events("validation"), key=lambda each: each["loss"])["step"]
    assert (run.finished["status"], run.finished["step"]) == ("done", best + 6)
    assert "Stopping early" in run.log and run.run.best.is_dir()
    with pytest.raises(AlreadyFinished, match="early_stopping_patience"):
        overfitting.train(patience)
    assert_same_weights(overfitting.train(), overfitting.train(name="unbroken"))


def test_a_run_that_cannot_learn_is_warned_of_first_and_ends_unchanged(tuning):
    run = tuning.train({"training.learning_rate": 1e-7})
    assert run.log.index("will learn next to nothing") < run.log.index("Step 1/")
    assert (run.finished["verdict"], run.finished["exit_code"]) == ("unchanged", 0)


@pytest.mark.parametrize(("rows", "verdict"), [(7, "unmeasured"), (8, "improved")])
def test_a_verdict_needs_eight_rows(tuning, rows, verdict):
    hold_out(tuning, orders(rows, seed=1))
    run = tuning.train()
    assert (run.finished["verdict"], run.state.ready.samples, run.state.ready.validation_samples) == (
        verdict,
        200,
        rows,
    )


def test_a_validation_file_is_never_trained_and_its_faults_are_named(tuning):
    (tuning.folder / "all").mkdir()
    (tuning.folder / "data.jsonl").rename(tuning.folder / "all/train.jsonl")
    hold_out(tuning, [*orders(9, seed=1), orders(1)[0]], "all/valid.jsonl")
    run = tuning.train({"dataset.source": str(tuning.folder / "all"), "training.max_steps": 1})
    assert (run.state.ready.samples, run.state.ready.validation_samples) == (200, 10)
    assert "valid.jsonl is in dataset.validation_source" in run.log and "trained like the rest" not in run.log
    assert "The training data also holds" in run.log
    with pytest.raises(BadInput, match="validation_source went from set to not set"):
        tuning.train({"dataset.source": str(tuning.folder / "all"), "dataset.validation_source": None})
    with pytest.raises(BadInput, match="nothing is left to train on"):
        tuning.train({"dataset.source": tuning.settings["dataset.validation_source"]}, "same")
    hold_out(tuning, [])
    empty = tuning.train({"dataset.source": str(tuning.folder / "all")}, "empty")
    assert "held_out.jsonl: dataset.validation_source has no usable row" in empty.finished["message"]


@pytest.mark.parametrize(("rows", "held_out"), [(91, 9), (500, 30), (3000, 60)])
def test_init_writes_enough_steps_and_holds_out_enough_rows(shop, moro, tiny_model, rows, held_out):
    shop.write(texts(rows))
    assert moro(f"init data.jsonl --model {tiny_model}").code == 0
    assert json.loads(moro("data --json").out)["validation_samples"] == held_out
    assert 80 <= json.loads(moro("plan --json").out)["steps"] <= 200
    moro(f"init data.jsonl --model {tiny_model} --output given.yaml --set training.epochs=1")
    assert yaml.safe_load((shop.folder / "given.yaml").read_text())["training"]["epochs"] == 1


@pytest.mark.parametrize(
    ("curve", "verdict"),
    [
        ([[2.0] * 8, [1.0] * 8, [1.01] * 8], "improved"),
        ([[2.0] * 8, [1.0] * 8, [2.0] * 8], "overfit"),
        ([[2.0] * 8, [2.5] * 8], "overfit"),
        ([[2.0] * 8, [1.99] * 8], "unchanged"),
        ([[2.0] * 8, [1.6, 2.3] * 4], "unchanged"),
        ([[2.0] * 8, [1.95] * 8], "improved"),
    ],
)
def test_a_change_counts_only_beyond_its_noise(curve, verdict):
    state = RunState()
    for step, folds in enumerate(curve):
        state.apply(events.Validation(step=step, loss=sum(folds) / 8, rows=8, folds=folds))
    assert judge(state).name == verdict
    state.apply(events.Validation(step=9, loss=None, rows=8))
    assert judge(state).name == "unmeasured"
