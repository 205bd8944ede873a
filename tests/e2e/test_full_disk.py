"""A small disk of the test's own really fills, and is then freed."""

import subprocess

import pytest

from tests.support import warm
from tests.support.disk import fill, free, small_disk
from tests.support.warm import MORO
from tests.support.workshop import QUICK_STEPS, Record, assert_same_weights, wait_until


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "disk", 12) as path:
        yield path


def test_a_run_whose_disk_fills_and_is_freed_finishes(shop, disk, start):
    settings = QUICK_STEPS | {"training.max_steps": 300, "training.save_steps": 20, "training.keep_checkpoints": 1}
    unbroken, run = shop.train(settings, "unbroken"), Record(disk / "run")
    shop.config(settings)
    supervisor = start("launch", "--run-dir", run.path)
    wait_until(lambda: len(run.losses) > 30)
    run.command("pause")
    run.command("checkpoint")
    good = run.checkpoints[-1]
    run.command("resume")

    def waits_for_space():
        fill(disk)  # again and again, since pruning gives some back
        return "Waiting for space" in run.log

    wait_until(waits_for_space)
    assert run.events("checkpoint", status="failed") and run.events("finding", kind="disk")
    assert run.checkpoints[-1] >= good and run.state.certified
    assert (run.state.step, run.state.ended) == (300, False)
    assert run.command("set", "healing.spike_factor=4")["status"] == "applied"
    free(disk)
    assert supervisor.wait() == 0
    assert (run.checkpoints[-1], run.events("restart")) == (300, [])
    assert_same_weights(run, unbroken)


def test_status_and_commands_work_when_not_even_the_journal_can_grow(shop, start):
    run = shop.config(QUICK_STEPS | {"training.max_steps": 10**6, "training.save_steps": 10**6})
    trainer = start("train")
    wait_until(lambda: len(run.losses) > 300)
    limit = ["prlimit", "--pid", str(trainer.pid)]
    subprocess.run([*limit, f"--fsize={run.run.events.stat().st_size}:unlimited"], check=True)
    wait_until(lambda: run.state.step > len(run.losses) + 20)
    assert warm.run(MORO, "ctl", run.path, "pause").stdout.startswith("Paused")
    assert run.state.state == "paused"
    subprocess.run([*limit, "--fsize=unlimited"], check=True)
    wait_until(lambda: run.events("command"))
    assert run.column("step", "step") == list(range(1, run.state.step + 1))
    assert "The journal cannot be written" in run.log


def test_pruning_on_a_full_disk_keeps_a_certified_checkpoint_that_is_intact(shop, disk, start):
    shop.config({"training.max_steps": 10**6, "training.save_steps": 10, "training.keep_checkpoints": 4})
    run = Record(disk / "run")
    start("train", "--run-dir", run.path)
    wait_until(lambda: len(run.losses) > 50)
    run.command("pause")
    run.command("checkpoint")
    *_, intact, damaged = run.state.certified
    (run.run.checkpoints / f"step-{damaged:06}" / "state.json").write_text("{}")
    run.command("set", "healing.certify_after=1000000")
    fill(disk)
    run.command("resume")
    wait_until(lambda: run.events("checkpoint", status="failed"))
    assert run.command("rollback")["message"].endswith(f"to checkpoint {intact}, learning rate unchanged")
