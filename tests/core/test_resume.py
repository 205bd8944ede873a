"""Stopping, going on, and the checkpoints between."""

import itertools
import json
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.store import Store
from moro_core.data.corpus import Corpus
from moro_core.engine import checkpointer
from moro_core.errors import AlreadyFinished, BadInput
from moro_core.launch.session import run_job
from moro_core.recipes import loading
from moro_core.run.heartbeat import last_beat
from tests.support.models import byte_tokenizer, write_model
from tests.support.workshop import ENDLESS, assert_same_weights, text_of, texts, wait_until


@pytest.mark.parametrize(
    "settings",
    [{"adapter.dropout": 0.1}, {"adapter.type": "none"}, {"training.precision": "fp16"}],
    ids=["lora-with-dropout", "all-weights", "fp16"],
)
def test_a_run_stopped_in_its_second_epoch_ends_bit_identical(any_shop, settings):
    any_shop.write(texts(38))
    any_shop.settings |= settings | {"training.epochs": 3}
    unbroken = any_shop.train(name="unbroken")
    stopped = any_shop.train(stop_after=14)
    assert (stopped.finished["status"], stopped.finished["exit_code"], stopped.checkpoints) == ("stopped", 75, [0, 14])
    resumed = any_shop.train()
    assert resumed.losses == unbroken.losses
    assert resumed.column("step", "ema") == unbroken.column("step", "ema")
    assert_same_weights(resumed, unbroken)
    assert "[RESUME] Checkpoint 14 reloaded" in resumed.log


@pytest.mark.parametrize("damage", ["truncated", "altered", "incomplete", "no manifest"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(shop, damage):
    shop.settings["training.save_steps"] = 3
    unbroken = shop.train(name="unbroken")
    folder = shop.train(stop_after=7).run.checkpoints / "step-000007"
    tensors = next(folder.glob("*.safetensors"))
    content = tensors.read_bytes()
    {
        "truncated": lambda: tensors.write_bytes(content[:-100]),
        "altered": lambda: tensors.write_bytes(content[:-4096] + b"\x01" * 4096),
        "incomplete": tensors.unlink,
        "no manifest": (folder / "manifest.json").unlink,
    }[damage]()
    resumed = shop.train()
    assert "Checkpoint 7 is damaged" in resumed.log
    assert resumed.column("ready", "step") == [0, 6]
    assert_same_weights(resumed, unbroken)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"adapter.r": 8}, "adapter.r went from 16 to 8"),
        ({"project.seed": 1}, "project.seed"),
        ({"training.batch_size": 3}, "training.batch_size"),
    ],
)
def test_a_change_of_the_mathematics_is_refused_by_name_and_touches_nothing(shop, change, named):
    run = shop.train(stop_after=3)
    before = run.run.events.read_bytes(), run.run.config.read_bytes()
    with pytest.raises(BadInput, match=named):
        shop.train(change)
    assert (run.run.events.read_bytes(), run.run.config.read_bytes()) == before


def test_other_data_and_another_model_are_refused(shop):
    shop.train(stop_after=3)
    other = shop.train({"model.name": str(write_model(shop.folder / "other", seed=1))})
    assert other.finished["exit_code"] == 2
    assert "the weights of model.name" in other.finished["message"]
    shop.write(texts(41))
    with pytest.raises(BadInput, match=r"has changed: data\.jsonl"):
        shop.train()


def test_another_split_of_the_same_batch_and_a_moved_run_resume(shop, tiny_model):
    unbroken = shop.train(name="unbroken")
    shutil.move(shop.train(stop_after=4).path, shop.record("moved").path)
    copy = shutil.copytree(tiny_model, shop.folder / "copy")
    change = {"training.batch_size": 1, "training.gradient_accumulation_steps": 4, "model.name": str(copy)}
    assert shop.train(change, "moved").losses == pytest.approx(unbroken.losses, abs=1e-5)


def test_a_finished_run_is_left_alone_unless_it_is_made_longer(shop):
    run = shop.train()
    before = run.run.events.read_bytes()
    with pytest.raises(AlreadyFinished, match="already finished"):
        shop.train()
    with pytest.raises(BadInput, match=r"training\.learning_rate"):
        shop.train({"training.learning_rate": 0.5})
    assert run.run.events.read_bytes() == before
    assert shop.train({"training.max_steps": 13}, inject=["nan@12"]).column("step", "step") == [
        *range(1, 12),
        11,
        12,
        13,
    ]


def test_a_folder_of_the_users_is_not_taken_for_a_run(shop):
    shop.record().path.mkdir(parents=True)
    shop.record().run.config.write_text("# mine")
    with pytest.raises(BadInput, match="would be replaced"):
        shop.train()


def test_the_ledger_carries_over_a_stop_and_into_a_new_run(shop):
    shop.write([{"text": text_of(90, row)} for row in range(12)])
    shop.settings |= {"dataset.max_seq_length": 80, "healing.clamp": "truncate"}
    checkpoint = shop.train(stop_after=2).run.checkpoints / "step-000002"
    for run in (shop.train(name="branch", resume=str(checkpoint)), shop.train()):
        assert (run.finished["samples_clamped"], run.finished["tokens_dropped"], len(run.ledger)) == (12, 132, 12)


def test_pruning_keeps_the_last_certified_checkpoint_and_the_next_in_line(shop):
    run = shop.train({"training.save_steps": 1, "training.keep_checkpoints": 1, "training.max_steps": 20})
    on_disk = {}
    for event in run.events("checkpoint"):
        on_disk[event["step"]] = event["status"]
        assert "certified" in on_disk.values() or event["step"] == 0
    assert run.state.certified[-1] >= 10
    assert len(run.checkpoints) <= 3 and run.checkpoints[-1] == 20


def test_a_checkpoint_holds_only_safetensors_and_json(shop):
    names = {path.name for path in (shop.train().run.checkpoints / "step-000000").iterdir()}
    assert names == {"tensors-001.safetensors", "state.json", "manifest.json", "certified"}


def test_a_second_trainer_is_kept_out(shop):
    with shop.running(), pytest.raises(BadInput, match="another process"):
        shop.train()


def test_a_failing_listener_does_not_stop_the_trainer(shop):
    assert shop.train(on_event=lambda event: 1 / 0).finished["status"] == "done"


def test_a_resume_that_is_refused_for_its_model_moves_nothing(shop):
    run = shop.train({"training.save_steps": 2}, stop_after=5)
    before = run.checkpoints, run.run.config.read_bytes()
    other = {"model.name": str(write_model(shop.folder / "other", seed=1))}
    assert shop.train(other, resume=str(run.run.checkpoints / "step-000002")).finished["exit_code"] == 2
    assert (run.checkpoints, run.run.config.read_bytes()) == before


def test_a_checkpoint_folder_serves_one_run_even_if_its_directory_is_lost(shop):
    shop.settings["training.checkpoint_dir"] = "saves"
    with shop.running() as run, pytest.raises(BadInput, match="Another run is saving"):
        shop.train(name="other")
    with pytest.raises(BadInput, match="belong to"):
        shop.train(ENDLESS, name="other")
    step = run.finished["step"]
    shutil.rmtree(run.path)
    assert shop.train(ENDLESS, stop_after=step + 1).column("step", "step") == [step + 1]


def test_checkpoints_are_also_saved_by_time(shop):
    with shop.running({"training.save_steps": 10**6, "training.save_minutes": 0.002}) as run:
        assert wait_until(lambda: len(run.events("checkpoint", status="saved")) > 2)


def test_saves_grow_more_frequent_when_the_trainer_keeps_dying(shop, monkeypatch):
    seconds = itertools.count()  # a second for each look at the clock, and none between the failures
    monkeypatch.setattr(checkpointer, "time", SimpleNamespace(monotonic=lambda: next(seconds), time=lambda: 0.0))
    monkeypatch.setattr(checkpointer, "_SHORTEST_INTERVAL_SECONDS", 0)
    run, saves = shop.record(), []
    for stop_after in (4, 8, 12):
        before = len(run.events("checkpoint", status="saved"))
        shop.train(ENDLESS, stop_after=stop_after)
        saves.append(len(run.events("checkpoint", status="saved")) - before)
        *lines, _finished = run.run.events.read_text().splitlines(keepends=True)
        run.run.events.write_text("".join(lines))  # as if it had been killed
    assert len(run.state.failures) == 2
    assert saves == [2, 4, 4]
    certified = [each["step"] for each in run.events("checkpoint", status="certified")]
    assert set(certified) <= {0, 4, 8}  # those in between cost no check


def test_a_save_that_outlasts_the_interval_is_not_followed_by_a_save_after_every_step(shop, monkeypatch):
    real, clock = Store.save, SimpleNamespace(now=0.0)

    def slow_save(*given):
        real(*given)
        clock.now += 600

    monkeypatch.setattr(Store, "save", slow_save)
    monkeypatch.setattr("moro_core.engine.checkpointer.time", SimpleNamespace(monotonic=lambda: clock.now))
    assert [each["step"] for each in shop.train().events("checkpoint", status="saved")] == [0, 10]


def test_another_way_of_reading_the_same_file_is_refused(shop):
    shop.write([{"question": "ripe?", "answer": f"No. {row}", "system": "Be brief."} for row in range(20)])
    shop.train(stop_after=2)
    assert "other tokens" in shop.train({"dataset.ignore_columns": ["system"]}).finished["message"]


@pytest.mark.parametrize("ignored", [[], ["system"]])
def test_a_checkpoint_without_a_fingerprint_of_its_tokens_is_compared_with_the_record(shop, ignored):
    shop.write([{"question": "ripe?", "answer": f"No. {row}", "system": "Be brief."} for row in range(20)])
    folder = shop.train(stop_after=2).run.checkpoints / "step-000002"
    state = json.loads((folder / "state.json").read_text())
    for key in ("tokens", "reader", "reading"):
        del state["identity"][key]
    (folder / "manifest.json").unlink()
    Checkpoint(folder).seal(json.dumps(state).encode())
    run = shop.train({"dataset.ignore_columns": ignored})
    assert run.finished["status"] == "done"
    assert ("reads the data differently" in run.log) == bool(ignored)


def test_a_writer_thread_that_never_starts_would_count_as_a_hang(shop, monkeypatch):
    start, patience = threading.Thread.start, []

    def note_the_patience(thread):
        if thread.name.startswith("moro-checkpoints"):
            patience.append(last_beat(shop.record().run).timeout)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", note_the_patience)
    shop.train({"training.max_steps": 1})
    assert patience == [30]


@pytest.mark.parametrize("changed", ["tokenizer", "moro"])
def test_after_an_upgrade_other_tokens_are_refused_only_if_the_tokenizer_has_changed(shop, monkeypatch, changed):
    model = write_model(shop.folder / "model")
    shop.settings["model.name"] = str(model)
    shop.train(stop_after=2)
    monkeypatch.setattr(loading, "reader_version", lambda: "a later one")
    if changed == "moro":
        monkeypatch.setattr(Corpus, "fingerprint", "other tokens")
        assert shop.train().finished["status"] == "done"
        return
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<s>"
    tokenizer.save_pretrained(model)
    assert "tokenizer or chat template has changed" in shop.train().finished["message"]


def test_appended_rows_stop_a_resume_by_hand_and_no_restart_by_a_supervisor(shop):
    unbroken = shop.train(name="unbroken")
    shop.train(stop_after=4)
    shop.write(texts(50))
    with pytest.raises(BadInput, match="has changed"):
        shop.train()
    run_job(replace(shop.job(), supervised=True, restarted=True))
    assert_same_weights(shop.record(), unbroken)
