"""Waiting out another process that holds the memory. Only the machine's report of its free RAM is faked."""

import os
import threading
from types import SimpleNamespace

import psutil
import pytest

from moro_core.device.neighbours import largest_holders
from moro_core.device.ram import Ram
from moro_core.run import events
from moro_core.run.notifier import _news
from moro_tui.headline import headline
from tests.support.workshop import assert_same_training, wait_until


@pytest.fixture
def neighbour(monkeypatch):
    """It holds all free RAM for the threads in `squeezes`."""
    neighbour, real = SimpleNamespace(squeezes=set()), psutil.virtual_memory

    def virtual_memory():
        return real()._replace(available=2**20) if threading.get_native_id() in neighbour.squeezes else real()

    monkeypatch.setattr(psutil, "virtual_memory", virtual_memory)
    monkeypatch.setattr(Ram, "_limits", lambda _: ())
    return neighbour


def arriving_after(step, neighbour):
    def on_event(event):
        if isinstance(event, events.Step) and event.step == step:
            neighbour.squeezes.add(threading.get_native_id())

    return on_event


def test_the_run_tries_the_rungs_saves_says_why_it_waits_and_goes_on_unchanged(shop, neighbour):
    clean, run = shop.train(name="clean"), shop.record()
    trainer = threading.Thread(target=shop.train, kwargs={"on_event": arriving_after(3, neighbour)})
    trainer.start()
    try:
        wait_until(lambda: run.events("checkpoint", step=3, status="saved"))
        state = run.state
    finally:
        neighbour.squeezes.clear()
        trainer.join()
    assert "Step 4 waits for memory" in headline(state).verdict and "Other processes hold" in state.findings[-1].message
    assert _news(state.findings[-1]) == ("is waiting for memory", "warning")
    assert [heal["rung"] for heal in run.events("heal", level=3)] == ["checkpointing", "offload", "tiles", "chunks"]
    assert_same_training(run, clean)
    assert run.log.endswith("0 data loss\n") and len(run.events("finding", kind="neighbour")) == 1
    assert run.events("step")[3]["rung"] is None


def test_at_the_limit_the_run_gives_up_saved_and_has_clamped_nothing(shop, neighbour):
    run = shop.train({"healing.max_wait_minutes": 0.005}, on_event=arriving_after(3, neighbour))
    assert (run.finished["status"], run.checkpoints, run.levels) == ("gave_up", [0, 3], {1, 2, 3})
    assert "healing.max_wait_minutes" in run.finished["message"]


def test_the_leader_saves_and_tells_of_a_follower_that_waits(threads, neighbour):
    threads.configure({"memory.safety_margin_mb": 1024})
    threads.launch(2)
    wait_until(lambda: threads.run.events("step"))
    leader = threads.run.state.writer[1]
    neighbour.squeezes |= set(threads.loaded) - {leader}
    try:
        [finding] = wait_until(lambda: threads.run.events("finding", kind="neighbour"))
        step = threads.run.state.step
        wait_until(lambda: step in threads.run.checkpoints)
    finally:
        neighbour.squeezes.clear()
    wait_until(lambda: threads.run.state.step > step)
    threads.stop_and_compare()
    assert finding["rank"] is not None and not threads.run.events("worker_lost")


def test_the_largest_holders_are_named_as_far_as_they_can_be_seen():
    parent = psutil.Process().parent()
    named = largest_holders({os.getpid(): 9000, parent.pid: 2048, 2**22 + 1: 4096, 1: 3, 2: None})
    assert (
        named == f"pid {2**22 + 1} holds 4.0 GB, {parent.name()} (pid {parent.pid}, {parent.username()}) holds 2.0 GB"
    )
