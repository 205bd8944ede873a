"""`moro compare`, and `moro launch --after`."""

import json
import threading
import time
from dataclasses import replace

import pytest

from moro_core.errors import BadInput
from moro_core.launch import waiting
from moro_core.run.commands import StopFlag
from tests.support.workshop import ENDLESS, wait_until


def test_runs_are_ranked_with_only_the_settings_that_differ(tuning, moro):
    tuning.settings["evaluation.prompts"] = 0
    tuning.train({"training.learning_rate": 1e-5}, "slow")
    tuning.train({"training.learning_rate": 1e-2}, "fast")
    report = json.loads(moro("compare slow fast --json").out)
    assert [(run["name"], run["verdict"]) for run in report["runs"]] == [("fast", "improved"), ("slow", "unchanged")]
    assert report["differences"] == {"training.learning_rate": {"fast": 1e-2, "slow": 1e-5}}
    assert not report["warnings"] and "fast has the lowest held-out loss: " in moro("compare slow fast").out

    tuning.train({"project.seed": 1}, "other", stop_after=1)
    printed = moro("compare slow fast other").out
    assert "held-out rows differ, so the losses do not compare: fast, slow / other" in printed
    assert "Not finished: other" in printed and "lowest" not in printed
    assert "two different runs" in moro("compare slow runs/slow").err


@pytest.fixture
def queue(shop, monkeypatch):
    """Has a job wait in a thread, as its supervisor would. The list gets what the wait returns."""
    monkeypatch.setattr(waiting, "_SECONDS_OF_A_HANDOVER", 0.4)
    threads = {}

    def add(name, after):
        job, ends = replace(shop.job(name=name), after=str(shop.record(after).path)), []
        stop = StopFlag()
        threads[stop] = threading.Thread(target=lambda: ends.append(waiting.wait_for_its_turn(job, None, stop)))
        threads[stop].start()
        wait_until(lambda: shop.record(name).events("queued"))
        return ends

    yield add
    for stop, thread in threads.items():
        stop.request()
        thread.join()


def test_a_run_that_leaves_the_queue_passes_its_place_on(shop, queue, moro):
    with shop.running() as first:
        first.command("pause")
        second, third = queue("second", after="run"), queue("third", after="second")
        assert json.loads(moro("status third --json").out)["state"] == "queued"
        assert "takes only stop" in moro("ctl third pause").err
        with pytest.raises(BadInput, match="would wait for itself"):
            waiting.check_the_order(replace(shop.job(), after=str(shop.record("third").path)))
        moro("ctl second stop")
        assert wait_until(lambda: second) == [75] and shop.record("second").state.state == "stopped"
        time.sleep(1.2)
        assert not third and waiting.awaited_by(shop.record("third").run) == str(first.path)
    assert wait_until(lambda: third) == [None]
    state = shop.train(name="third").state
    assert state.state == "done" and not state.story.incidents
    assert state.wall_seconds < state.finished.time - state.began + 0.01, "the wait is no loss of time"


def test_a_run_does_not_wait_for_itself_through_one_that_has_left_the_queue(shop, queue, moro):
    shop.settings |= ENDLESS
    with shop.running():
        queue("second", after="run")
        moro("ctl second stop")
    ends = queue("run", after="second")
    assert wait_until(lambda: ends) == [None]


def test_what_would_fail_after_the_wait_is_refused_at_once(shop, moro):
    shop.config()
    shop.train(name="first", stop_after=1)
    assert "not in the cache" in moro("launch --after first --model nobody/nothing").err
    assert "nearest begins on line 40" in moro("launch --after first --set dataset.exclude=data.jsonl:99").err
    assert not shop.record().path.exists()


def test_data_that_has_gone_during_the_wait_is_on_record(shop, queue):
    with shop.running():
        ends = queue("second", after="run")
        (shop.folder / "data.jsonl").unlink()
    assert wait_until(lambda: ends) == [2] and "data.jsonl" in shop.record("second").finished["message"]
