"""`moro launch` against real kills, freezes and damage."""

import os
import random
import shutil
import signal
import subprocess
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from moro_core.device.budget import Reading
from moro_core.device.ram import Ram
from moro_core.launch.process import Standby, wait_before
from moro_core.run.commands import Command, send
from tests.support import warm
from tests.support.warm import MORO
from tests.support.workshop import ENDLESS, QUICK_STEPS, assert_same_weights, text_of, texts, wait_until

RUN = QUICK_STEPS | {
    "training.max_steps": 240,
    "training.save_steps": 7,
    "adapter.dropout": 0.1,
    "cluster.heartbeat_timeout": 3,
}


def worker_at(run, step, after=0):
    """The process id of a worker later than the first `after`, once it has trained `step`."""

    def found():
        state = run.state
        return (
            len(run.events("ready")) > after and state.step >= step and state.state == "training" and state.started.pid
        )

    return wait_until(found)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def freeze_in_a_save(run, pid):
    while True:
        if any(run.run.checkpoints.glob(".step-??????.partial")):
            os.kill(pid, signal.SIGSTOP)
            wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_STOPPED)
            if any(run.run.checkpoints.glob(".step-??????.partial")):
                return
            os.kill(pid, signal.SIGCONT)
        assert not run.run.final.exists()


def test_kills_at_random_moments_and_in_mid_save_change_nothing(shop, start):
    unbroken, run, chance = shop.train(RUN, "unbroken"), shop.config(RUN), random.Random(3)
    supervisor = start("launch")
    for kills in range(4):
        pid = worker_at(run, chance.randint(1, 30) + 35 * kills, after=kills)
        if kills % 2:
            freeze_in_a_save(run, pid)
        else:
            time.sleep(chance.random() * 0.05)
        os.kill(pid, signal.SIGKILL)
    assert supervisor.wait() == 0
    assert run.column("restart", "cause") == ["crash"] * 4
    assert list(run.state.curve.losses) == unbroken.losses
    assert_same_weights(run, unbroken)
    assert not list(run.run.checkpoints.glob(".*"))


def test_a_frozen_worker_whose_newest_checkpoint_is_damaged_changes_nothing(shop, start):
    settings = RUN | {"training.max_steps": 120}
    unbroken, run = shop.train(settings, "unbroken"), shop.config(settings)
    supervisor = start("launch")
    pid = worker_at(run, 30)
    paused_at = run.command("pause")["step"]
    run.command("checkpoint")
    time.sleep(4)
    assert (run.state.state, run.events("restart")) == ("paused", []), "a pause is no hang"
    os.kill(pid, signal.SIGSTOP)
    with next(run.run.checkpoints.glob(f"step-{paused_at:06}/*.safetensors")).open("r+b") as tensors:
        tensors.seek(-4096, os.SEEK_END)
        tensors.write(bytes(4096))
    wait_until(lambda: len(run.events("ready")) == 2 and run.state.state == "paused")
    run.command("resume")
    assert supervisor.wait() == 0
    assert run.column("restart", "cause") == ["hang"]
    assert f"Checkpoint {paused_at} is damaged" in run.log
    assert "between_steps" in run.run.stacks.read_text().partition("Current thread")[2]
    assert_same_weights(run, unbroken)


def test_the_hang_and_crash_drills(shop, start):
    settings = RUN | {"training.max_steps": 20}
    unbroken, run = shop.train(settings, "unbroken"), shop.config(settings)
    assert (
        start("launch", "--inject", "crash@9", "--inject", "hang@17", "--resume-from-checkpoint", "never").wait() == 0
    )
    assert [(each["cause"], each["injected"]) for each in run.events("restart")] == [("crash", True), ("hang", True)]
    assert "Segmentation fault" in run.run.stacks.read_text()
    assert len(run.events("finished")) == 1
    assert [(each.step, each.kind) for each in run.state.story.incidents] == [(9, "crash"), (17, "hang")]
    assert_same_weights(run, unbroken)


def test_without_a_supervisor_a_hang_shows_as_one(shop, start):
    run = shop.config(RUN)
    trainer = start("train", "--inject", "hang@3")
    wait_until(lambda: run.state.state == "hung")
    trainer.kill()
    assert wait_until(lambda: run.state.state == "dead")


def test_restarts_without_progress_are_bounded(shop, start):
    run, killed = shop.config(ENDLESS), set()
    supervisor = start("launch", "--max-restarts", 2)
    while supervisor.poll() is None:
        for pid in set(run.column("started", "pid")) - killed:
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
        time.sleep(0.05)
    assert (supervisor.returncode, len(killed), run.finished["status"]) == (3, 3, "gave_up")
    assert run.column("restart", "wait_seconds") == [0.5, 1.0]
    assert wait_before(10) == wait_before(10**6) == 60


def standby_of(supervisor, run):
    """The supervisor's child that is not its worker."""
    children = {child.pid for child in psutil.Process(supervisor.pid).children()}
    return next(iter(children - {run.state.started.pid}), None)


def test_a_standby_takes_over_from_a_killed_worker_and_ends_with_the_run(shop, start):
    run = shop.config(ENDLESS)
    supervisor = start("launch")
    first = worker_at(run, 1)
    if psutil.virtual_memory().available < 5 * 2**30:
        pytest.skip("needs the RAM for a standby")
    standby = wait_until(lambda: standby_of(supervisor, run))
    assert f'"pid": {standby}' not in warm.run(MORO, "status", "run", "--json").stdout
    os.kill(first, signal.SIGKILL)
    assert worker_at(run, 1, after=1) == standby
    next_standby = wait_until(lambda: standby_of(supervisor, run))
    supervisor.terminate()
    assert (supervisor.wait(), is_gone(next_standby)) == (75, True)


def test_a_standby_is_kept_only_while_ram_is_plentiful(monkeypatch):
    clock, standby, started = count(step=100), Standby(), []
    monkeypatch.setattr("moro_core.launch.process.time.monotonic", lambda: next(clock))

    def start_one(*_):
        started.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        return started[-1]

    def living_with(free_mb):
        monkeypatch.setattr(Ram, "read", lambda *_, **__: Reading(total_mb=16_000, others_mb=16_000 - free_mb))
        standby.keep_ready(SimpleNamespace(start=start_one))
        return sum(each.poll() is None for each in started)

    assert list(map(living_with, (3000, 5000, 3000, 1000, 5000))) == [0, 1, 1, 0, 1]
    standby.give_up()
    assert living_with(9000) == 0


def test_bad_input_is_not_retried(shop, start):
    run = shop.config({"adapter.target_modules": ["nothing"]})
    assert start("launch").wait() == 2
    assert (len(run.events("started")), run.events("restart")) == (1, [])


def test_no_worker_outlives_its_supervisor_even_a_frozen_one(shop, start):
    run = shop.config(ENDLESS)
    supervisor = start("launch")
    pid = worker_at(run, 1)
    os.kill(pid, signal.SIGSTOP)
    supervisor.kill()
    wait_until(lambda: is_gone(pid))
    assert wait_until(lambda: run.state.state == "dead")


def test_background_gives_the_shell_back_and_a_signal_stops_it_with_a_checkpoint(shop):
    run = shop.config(ENDLESS)
    launch = [MORO, "launch", "--background"]
    result = subprocess.run(launch, capture_output=True, text=True, timeout=60)
    supervisor = wait_until(lambda: run.state.started).supervisor_pid
    try:
        assert f"moro-tui attach {run.path}" in result.stdout and f"tail -f {run.run.log}" in result.stdout
        assert os.getsid(supervisor) == supervisor
        assert "another process" in warm.run(*launch).stderr
        worker_at(run, 3)
    finally:
        os.kill(supervisor, signal.SIGTERM)
    wait_until(lambda: is_gone(supervisor))
    assert (run.finished["status"], run.checkpoints[-1]) == ("stopped", len(run.losses))


@pytest.fixture
def small_machine():
    """A control group of the test's own, inside the one that it runs in."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    group = Path(f"/sys/fs/cgroup/memory{own.get('memory', '/none')}") / f"moro-test-{os.getpid()}"
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs a version 1 control group for memory that this user may divide")
    try:
        (group / "memory.limit_in_bytes").write_text(str(1000 * 2**20))
        (group / "memory.swappiness").write_text("0")
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()


def test_after_the_kernel_kills_for_memory_the_next_worker_is_more_careful(shop, small_machine, wide_model):
    shop.write([*texts(7), {"text": text_of(2400)}])
    settings = {"training.batch_size": 8, "training.gradient_accumulation_steps": 1, "memory.safety_margin_mb": 128}
    run = shop.config(settings | {"model.name": str(wide_model), "training.fast_paths": False})
    assert subprocess.run([MORO, "launch"], preexec_fn=small_machine, capture_output=True).returncode == 0
    first = run.events("restart")[0]
    assert (first["cause"], first["piece"]["rows"]) == ("memory", 8)
    later = run.column("restart", "piece")[1:]
    assert all(piece["learning"] and piece["rows"] < 8 for piece in later), "one kill teaches evaluation and training"
    assert run.events("heal", foreseen=True) and run.log.endswith("0 data loss\n")


def test_a_restart_keeps_a_command_and_the_cached_data_and_a_refused_restart_says_why(shop, start, tiny_model):
    model = shutil.copytree(tiny_model, shop.folder / "model")
    run = shop.config(ENDLESS | {"model.name": str(model)})
    supervisor = start("launch")
    os.kill(pid := worker_at(run, 1), signal.SIGSTOP)
    send(run.run, command := Command("checkpoint"))
    os.kill(pid, signal.SIGKILL)
    pid = worker_at(run, 1, after=1)
    assert run.events("command", id=command.id, status="applied")
    shop.write(texts(41))
    os.kill(pid, signal.SIGKILL)
    pid = worker_at(run, 1, after=2)
    shutil.rmtree(model)
    os.kill(pid, signal.SIGKILL)
    assert supervisor.wait() == 2
    assert "The restart failed: model.name" in run.finished["message"]
