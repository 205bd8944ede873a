"""Every flag of `moro train`, and the commands beside it."""

import json
import os
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest

from moro_core.cli.train_options import ModelSize, TrainOptions
from moro_core.config.resolve import UNNAMED_DATA, UNNAMED_MODEL
from moro_core.config.thresholds import save_thresholds
from tests.support.workshop import ENDLESS, assert_same_weights, texts


def test_config_and_auto_heal(shop, moro):
    run = shop.config({"healing.enabled": False})
    result = moro("train --config ./moro.yaml --auto-heal --inject nan@3 --inject oom@5")
    assert result.code == 0
    assert result.out.endswith("[SUCCESS] Full training finished with 0 data loss\n")
    assert {1, 5} <= run.levels
    assert "already finished" in moro("train").out


@pytest.mark.parametrize("drill", ["oom", "nan"])
def test_no_auto_heal_ends_the_run_at_the_fault(shop, moro, drill):
    run = shop.config()
    result = moro(f"train --no-auto-heal --inject {drill}@3")
    assert (result.code, run.finished["status"], run.levels, len(run.losses)) == (1, "crashed", set(), 2)
    assert "--auto-heal" in result.err


def test_no_auto_heal_only_warns_of_a_spike(shop, moro):
    shop.config()
    result = moro("train --no_auto_heal --inject spike@3")
    assert result.code == 0 and "Healing is off" in result.out


def test_model_data_run_dir_and_set_need_no_config(shop, moro, tiny_model):
    assert moro(f"train --model {tiny_model} --data data.jsonl --run-dir runs/x --set training.max_steps=2").code == 0
    assert len(shop.record("x").losses) == 2
    assert moro("train --run-dir runs/x --set training.max_steps=3").code == 0, "the run knows its own settings"
    assert len(shop.record("x").losses) == 3


def test_data_dir_takes_every_data_file(shop, moro):
    run = shop.config()
    (shop.folder / "data").mkdir()
    shutil.copy("data.jsonl", "data/a.jsonl")
    (shop.folder / "data/b.csv").write_text("prompt,completion\nfig?,fig\n")
    assert moro("train --data_dir data").code == 0
    assert run.events("ready")[0]["samples"] == 41


@pytest.mark.parametrize(("size", "parameters"), [("small", "135M"), ("medium", "360M"), ("large", "1.7B")])
def test_model_size(shop, size, parameters):
    job = TrainOptions(model_size=ModelSize(size), data_dir="data", vram="15").prepare()()
    assert job.settings.model.name == f"HuggingFaceTB/SmolLM2-{parameters}-Instruct"
    assert job.run.path == shop.folder / "runs" / f"SmolLM2-{parameters}-Instruct-data"


def test_vram_and_its_margin(shop, moro):
    run = shop.config()
    assert moro("train --vram 4 --vram_safety_margin 512").code == 0
    assert run.events("budget")[-1]["usable_mb"] == 4096 - 512


def test_vram_auto_and_device_replace_what_the_file_says(shop, moro):
    run = shop.config({"memory.vram_gb": 0.1, "training.device": "cuda:7"})
    assert moro("train --vram-auto --device cpu").code == 0
    budget = run.events("budget")[-1]
    assert budget["usable_mb"] == pytest.approx(budget["total_mb"] - budget["others_mb"] - 1024, abs=1)
    assert tomllib.loads(run.run.config.read_text())["training"]["device"] == "cpu"


def test_checkpoint_dir(shop, moro):
    run = shop.config()
    assert moro("train --checkpoint-dir saves --set training.max_steps=4").code == 0
    assert (shop.folder / "saves/step-000004").is_dir() and not run.checkpoints
    assert "--checkpoint-dir" in moro("train").err
    assert "Checkpoint 4 reloaded" in moro("train --checkpoint-dir saves").out


def test_resume_never_starts_again_and_keeps_the_earlier_run(shop, moro):
    run = shop.config()
    moro("train")
    shop.write(texts(8))
    assert moro("train --resume-from-checkpoint never").code == 0
    assert len(run.losses) == 2
    assert len(shop.record("run/earlier/001").losses) == 10
    assert shop.record("run/earlier/001").weights


def test_resume_from_a_path(shop, moro):
    run = shop.config({"training.save_steps": 4})
    moro("train")
    assert (
        "Checkpoint 4 reloaded"
        in moro("train --run-dir runs/new --resume-from-checkpoint runs/run/checkpoints/step-000004").out
    )
    assert "Checkpoint 4 reloaded" in moro("train --resume-from-checkpoint runs/run/checkpoints/step-000004").out
    assert_same_weights(run, shop.record("new"))
    assert list(run.state.curve.steps) == list(range(1, 11))


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("train --set training.epoch=2", "Did you mean training.epochs?"),
        ("train --config nowhere.yaml", "nowhere.yaml"),
        ("train --data dta.jsonl", "Did you mean data.jsonl?"),
        ("train --model ./nothing", "no config.json"),
        ("train --model a --model-size small", "Keep one"),
        ("train --vram 8 --vram-auto", "Keep one"),
        ("train --vram lots", "--vram"),
        ("train --device gpu", "auto, cpu, mps or cuda:N"),
        ("train --inject nann@3", "Did you mean nan?"),
        ("train --inject oom", "KIND@STEP"),
        ("train --demo --data data.jsonl", "--demo"),
        ("train --resume-from-checkpoint newest", "no checkpoint there"),
        ("status nothing", "is not a run"),
        ("ctl nothing paws", "Did you mean pause?"),
    ],
)
def test_bad_input_exits_2_before_anything_loads(shop, moro, line, says):
    run = shop.config()
    result = moro(line)
    assert (result.code, run.events()) == (2, [])
    assert says in result.err


def test_ctl_and_status(shop, moro):
    with shop.running() as run:
        assert moro("ctl run pause").out.startswith("Paused after step")
        facts = json.loads(moro("status runs/run --json").out)
        assert (facts["state"], facts["step"], facts["workers"][0]["rank"]) == ("paused", len(run.losses), 0)
        refused = moro("ctl run set adapter.r=2")
        assert refused.code == 2 and "cannot change" in refused.err
        assert moro("ctl run stop").code == 0
    assert "stopped" in moro("status run").out
    assert json.loads(moro("status run --json").out)["workers"] == []


def test_a_new_flag_undoes_a_live_change(shop, moro):
    with shop.running() as run:
        run.command("set", "healing.enabled=false")
    step = run.finished["step"]
    shop.config(ENDLESS | {"training.max_steps": step + 2})
    assert moro(f"train --auto-heal --inject oom@{step + 1}").code == 0


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("st", "status"),
        ("status ", "run"),
        ("ctl run pa", "pause"),
        ("ctl run set healing.spike", "healing.spike_factor= healing.spike_floor="),
        ("train --vram-", "--vram-auto --vram-safety-margin"),
        ("launch --set training.le", "training.learning_rate= training.learning_rate=VALUE"),  # so no space follows
        ("train --inject n", "nan@ nan@STEP"),
        ("train --data ", ""),  # left to the shell, which offers files
    ],
)
def test_shell_completion(shop, moro, monkeypatch, typed, offered):
    (run := shop.record().run).control.mkdir(parents=True)
    run.events.touch()
    monkeypatch.setenv("_MORO_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", f"moro {typed}")
    monkeypatch.setenv("COMP_CWORD", str(typed.count(" ") + 1))
    assert moro("").out.split() == offered.split()


def test_a_run_that_is_resumed_by_its_directory_keeps_its_own_thresholds(shop):
    run = shop.train(stop_after=1, settings={"training.output_dir": str(shop.folder / "runs")})
    save_thresholds(str(shop.folder / "runs"), {"training.learning_rate": 0.5})
    assert TrainOptions(run_dir=run.path).settings()[0].learning_rate == 1e-3


def test_a_config_may_come_through_a_pipe(shop):
    shop.config()
    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as pipe:
        pipe.write((shop.folder / "moro.yaml").read_text())
        pipe.close()
        options = TrainOptions(config=Path(f"/dev/fd/{reading}"))
        assert options.gives("model.name") and options.settings()[0].training.batch_size == 2


def test_the_suggested_columns_can_be_pasted_whatever_their_names(shop, moro):
    shop.write([{"😀": "plum and pear"}])
    assignment = shlex.split(moro("data data.jsonl").err.rpartition("--set ")[2])
    assert TrainOptions(assignments=assignment).settings(UNNAMED_MODEL, UNNAMED_DATA)[0].dataset.columns.text == "😀"


def test_a_config_that_was_not_asked_for_is_named_with_a_way_around_its_columns(shop, moro):
    shop.config({"dataset.columns": {"text": "note"}})
    assert (refusal := moro("data")).code == 2
    assert "Settings from ./moro.yaml" in moro(f"data {refusal.err.rpartition('without it:')[2]}").out


def test_a_run_directory_with_nothing_to_resume_is_named(shop, moro):
    assert "no run to resume in nope" in moro("train --run-dir nope").err
