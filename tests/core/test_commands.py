"""Steering a real running trainer."""

import time

import pytest

from moro_core.errors import BadInput
from moro_core.run.commands import Command, send
from tests.support.workshop import ENDLESS, wait_until


def test_pause_holds_the_run_until_resume(shop):
    with shop.running() as run:
        paused_at = run.command("pause")["step"]
        assert run.command("pause")["message"] == "the run is already paused"
        time.sleep(0.3)
        assert (run.state.state, run.state.step) == ("paused", paused_at)
        assert run.command("resume")["status"] == "applied"
        wait_until(lambda: run.state.step > paused_at)
        assert run.command("resume")["status"] == "refused"


def test_checkpoint_is_answered_once_it_is_on_disk(shop):
    with shop.running({"training.save_steps": 10**6}) as run:
        assert run.command("checkpoint")["step"] == run.checkpoints[-1] > 0


def test_rollback_goes_to_certified_checkpoints_only_and_keeps_the_rate(shop):
    with shop.running({"training.save_steps": 10, "training.keep_checkpoints": 1000}) as run:
        wait_until(lambda: 20 in run.state.certified)
        run.command("pause")
        for wanted in ("7", "soon"):
            refusal = run.command("rollback", wanted)
            assert refusal["status"] == "refused" and "These are: 0, 10, 20" in refusal["message"]
        newest = run.state.certified[-1]
        assert run.command("rollback")["step"] == newest
        assert run.command("rollback", "10")["status"] == "applied"
        assert (run.state.step, run.state.state, run.checkpoints) == (10, "paused", [0, 10])
        run.command("resume")
        wait_until(lambda: len(run.events("step", step=13)) == 2)
    first, second = run.events("step", step=13)
    assert (first["loss"], first["lr"]) == (second["loss"], second["lr"])


def test_a_change_takes_effect_and_survives_a_resume_until_the_user_sets_another(shop):
    with shop.running() as run:
        answer = run.command("set", "training.learning_rate=5e-4", "healing.spike_factor=4")
        assert answer["changes"] == {"training.learning_rate": 5e-4, "healing.spike_factor": 4.0}
        wait_until(lambda: run.column("step", "lr")[-1] == 5e-4)
    with shop.running() as run:
        assert run.column("step", "lr")[-1] == 5e-4
    with shop.running({"training.learning_rate": 2e-3}) as run:
        assert (run.column("step", "lr")[-1], run.state.settings["healing.spike_factor"]) == (2e-3, 4)


def test_a_bad_change_is_refused_whole_with_the_reason(shop):
    with shop.running() as run:
        for arguments, reason in [
            (["healing.lr_backoff=0.5", "healing.spike_factr=4"], "Did you mean healing.spike_factor?"),
            (["healing.spike_factor=0.5"], "greater than 1"),
            (["adapter.r=4"], "cannot change during a run"),
            (["memory.safety_margin_mb=99999999"], "at rest"),
            (["healing"], "section.key=value"),
            ([], "section.key=value"),
        ]:
            answer = run.command("set", *arguments)
            assert answer["status"] == "refused" and reason in answer["message"]
        assert run.command("dance")["status"] == "refused"
        assert run.state.steered == {}


def test_stop_works_while_paused_and_saves(shop):
    with shop.running() as run:
        step = run.command("pause")["step"]
        assert run.command("stop")["status"] == "applied"
        wait_until(lambda: not run.run.has_trainer())
    assert (run.finished["status"], run.checkpoints[-1]) == ("stopped", step)
    with pytest.raises(BadInput, match="No trainer is running"):
        run.command("pause")


def test_every_command_of_a_burst_gets_one_answer(shop):
    commands = [Command(action) for action in ["pause", "checkpoint", "resume", "rollback"] * 10 + ["stop"]]
    with shop.running() as run:
        for command in commands:
            send(run.run, command)
        wait_until(lambda: not run.run.has_trainer())
    assert sorted(run.column("command", "id")) == sorted(command.id for command in commands)


def test_a_command_for_an_earlier_trainer_does_not_stop_the_next(shop):
    run = shop.train(ENDLESS, stop_after=1)
    with run.run.locked():
        send(run.run, Command("stop"))
    assert shop.train(ENDLESS, stop_after=3).finished["step"] == 3
    assert run.column("command", "status") == ["refused"]


def test_a_command_that_runs_out_of_memory_is_answered_too(shop, monkeypatch):
    def run_out(*_):
        raise RuntimeError("unable to mmap 1996344 bytes from file: Cannot allocate memory (12)")

    monkeypatch.setattr("moro_core.engine.state.read_tensors", run_out)
    with shop.running() as run:
        assert run.command("rollback")["message"].startswith("it was cut short")
    assert run.finished["restartable"]
