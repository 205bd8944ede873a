"""Families of model, quantized bases, 8-bit optimizers, and what is said of a model that cannot be trained."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
from safetensors.torch import load_file

from tests.support.models import FAMILIES, write_family, write_model
from tests.support.plain_loop import ALL_WEIGHTS, plain_losses, text_rows
from tests.support.workshop import assert_same_training, assert_same_weights, texts

LEAN = [
    {"model.quantization": "nf4", "training.optimizer": "paged_adamw_8bit"},
    {"model.quantization": "int8"},
    {"training.optimizer": "adamw_8bit", "adapter.type": "none"},
]


@pytest.fixture(scope="module")
def roomy_model(tmp_path_factory):
    """With matrices large enough for bitsandbytes to keep their moments in 8 bits."""
    return write_model(tmp_path_factory.mktemp("models") / "roomy", hidden_size=64, intermediate_size=256)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_trains_as_in_a_plain_loop_and_heals_with_lora(shop, family):
    folder = write_family(shop.folder / family, family)
    shop.settings |= {"model.name": str(folder), "training.max_steps": 4}
    assert shop.train(ALL_WEIGHTS, "all").losses == pytest.approx(
        plain_losses(folder, text_rows(texts(40)), 4, 4), abs=1e-4
    )
    healed = shop.train({"training.gradient_checkpointing": True}, "healed", inject=["oom@2"])
    assert_same_training(healed, shop.train())
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(healed.run.final)
    assert any(weight.any() for name, weight in loaded.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("settings", LEAN, ids=["nf4-paged", "int8", "8-bit-adam"])
def test_bitsandbytes_learns_like_full_precision_and_rolls_back_and_resumes_exactly(any_shop, roomy_model, settings):
    any_shop.settings |= {"model.name": str(roomy_model), "training.save_steps": 2, "healing.certify_after": 1}
    any_shop.settings |= {"healing.lr_backoff": 1, "dataset.validation_ratio": 0.05, "training.eval_steps": 3}
    full = any_shop.train({"adapter.type": settings.get("adapter.type", "lora")}, "full")
    unbroken = any_shop.train(settings, "unbroken")
    assert unbroken.losses == pytest.approx(full.losses, abs=0.1)
    assert unbroken.losses != full.losses and unbroken.losses[-1] < unbroken.losses[0] - 0.1

    any_shop.train(settings, stop_after=7, inject=["nan@6"])
    disturbed = any_shop.train(settings)
    assert disturbed.column("rollback", "to_step") == [4]
    assert_same_weights(disturbed, unbroken)
    saved = load_file(disturbed.run.checkpoints / "step-000010" / "tensors-001.safetensors")
    assert any(each.dtype == torch.uint8 for each in saved.values()) == ("training.optimizer" in settings)


@pytest.mark.parametrize("quantization", ["none", "nf4"])
@pytest.mark.parametrize(("bias", "trained"), [("none", set()), ("lora_only", {"c_fc"}), ("all", {"c_fc", "ln_1"})])
def test_adapter_bias_says_which_biases_are_trained(shop, bias, trained, quantization):
    shop.settings |= {"model.name": str(write_family(shop.folder / "gpt2", "gpt2")), "training.max_steps": 2}
    weights = shop.train({"adapter.bias": bias, "model.quantization": quantization}).weights
    moved = [name for name, weight in weights.items() if name.endswith("bias") and weight.any()]
    assert {layer for layer in ("c_fc", "ln_1") if any(layer in name for name in moved)} == trained


def test_code_that_comes_with_a_model_runs_only_when_asked_for(shop):
    folder = write_model(shop.folder / "custom")
    (folder / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(shop.folder / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "own", "auto_map": classes}))
    shop.settings |= {"model.name": str(folder), "training.max_steps": 1}
    refused = shop.train().finished
    assert (refused["exit_code"], (shop.folder / "ran").exists()) == (2, False)
    assert "set model.trust_remote_code" in refused["message"]

    shop.config({"model.trust_remote_code": True})
    environment = os.environ | {"HF_MODULES_CACHE": str(shop.folder / "modules")}
    subprocess.run([sys.executable, "-m", "moro_core", "train"], env=environment, check=True, capture_output=True)
    assert (shop.folder / "ran").exists()


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_looked_for(shop):
    folder = write_model(shop.folder / "huge")
    (folder / "model.safetensors").unlink()
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 2**16, "intermediate_size": 2**22}))
    finished = shop.train({"model.name": str(folder)}).finished
    assert finished["exit_code"] == 2
    assert "before its first step" in finished["message"] and "nf4" in finished["message"]


def test_tensorboard_shows_the_steps_that_were_kept(shop):
    settings = {"training.report_to": ["tensorboard"], "dataset.validation_ratio": 0.1}
    shop.train(settings, stop_after=6, inject=["nan@4"])
    run = shop.train(settings)
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = reader.EventAccumulator(str(run.run.tensorboard)).Reload()
    assert [point.step for point in board.Scalars("train/loss")] == list(range(1, 10))
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(run.losses[3:])
    assert board.Scalars("eval/loss")[-1].value == pytest.approx(run.column("validation", "loss")[-1])
