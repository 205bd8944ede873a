"""Runs that the first release began with files, layers or targets that moro would no longer choose.

Each was stopped after step 3 of 6, and is never written again. `ending.json` holds the losses that its release gave.
"""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.workshop import Record

CASES = [
    "gemma4",  # its tower is adapted
    "gpt_oss",  # its experts are not adapted, and the header of an answer is not trained
    "saved_splits",  # its test rows are trained
    "other_rows",  # one row that it skips can be read now, and one that it trains is skipped
]


@pytest.fixture(params=CASES)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("corrected") / request.param, tmp_path / request.param))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return Record(Path("run").absolute())


def stored_weights(run):
    saved = load_file(run.run.checkpoints / "step-000003" / "tensors-001.safetensors")
    return {name[7:].replace(".default", ""): each for name, each in saved.items() if name.startswith("weight/")}


@pytest.mark.parametrize("run", CASES[:3], indirect=True)
def test_it_goes_on_with_its_own_rows_and_layers_and_says_if_its_targets_have_changed(run, moro):
    adapted, has_other_targets = stored_weights(run).keys(), run.path.parent.name == "gpt_oss"
    for steps in (6, 7):  # the second time from a checkpoint of this release
        assert moro(f"train --config moro.yaml --run-dir run --set training.max_steps={steps}").code == 0
        assert run.weights.keys() == adapted
    assert run.column("ready", "step") == [0, 3, 6] and len(set(run.column("ready", "samples"))) == 1
    assert run.log.count("reads the data differently") == has_other_targets
    then = json.loads((run.path / "ending.json").read_text())["losses"]
    assert (run.losses[:6] == pytest.approx(then, abs=1e-5)) != has_other_targets


@pytest.mark.parametrize("run", CASES[3:], indirect=True)
def test_a_row_that_is_read_differently_now_moves_no_other_row(run, moro):
    for steps in (6, 7):
        assert moro(f"train --config moro.yaml --run-dir run --set training.max_steps={steps}").code == 0
    then = json.loads((run.path / "ending.json").read_text())["target_tokens"]
    missing = [was - now for was, now in zip(then, run.column("step", "target_tokens"), strict=False)]
    assert sorted(missing) == [0, 0, 0, 0, 0, len("Not this.") + 1]
    assert set(run.column("ready", "validation_samples")) == {4} and run.finished["samples_skipped"] == 2


def test_its_adapter_is_exported_as_it_was_stored_and_merges(run, moro):
    assert moro("export run adapter --model model").code == moro("export run merged --model model --merge").code == 0
    torch.testing.assert_close(load_file("adapter/adapter_model.safetensors"), stored_weights(run), rtol=0, atol=0)
    load, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(40, 60)[None]
    adapted = peft.PeftModel.from_pretrained(load("model"), "adapter")
    torch.testing.assert_close(load("merged")(ids).logits, adapted(input_ids=ids).logits, rtol=0, atol=1e-5)
