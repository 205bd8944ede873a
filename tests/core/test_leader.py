"""How a leader and its followers train together, in threads. Each run must match that of one worker."""

import time

import pytest
import torch

from moro_core.errors import ExitCode
from moro_core.healing.ladder import Ladder
from moro_core.run.faults import Leaving
from tests.support.workshop import assert_same_training, assert_same_weights, texts


def flip_a_bit(threads, rank):
    with threads.paused():
        weights = threads.loaded[threads.pids[rank]].recipe.state.weights
        next(iter(weights.values())).data.view(torch.int32).view(-1)[0] ^= 1 << 22


@pytest.mark.parametrize("workers", [2, 5], ids=["two", "more than a step has samples"])
def test_any_number_of_workers_heals_to_the_model_of_one(threads, shop, workers):
    shop.write([*texts(40), {"text": 7}, *texts(3, length=90)])
    threads.configure({"training.max_steps": 24, "training.gradient_accumulation_steps": 2, "training.save_steps": 5})
    threads.configure({"dataset.validation_ratio": 0.2, "dataset.max_seq_length": 64})
    alone, run = shop.train(threads.settings, "alone", inject=["nan@17"]), threads.run
    threads.launch(workers, inject=["oom@9", "nan@17"])
    assert threads.exit_codes() == {ExitCode.DONE}
    assert_same_training(run, alone)
    assert_same_weights(run, alone, tolerance=1e-4)
    assert set(run.column("step", "world_size")) == {workers}
    assert run.state.validations[-1].loss == pytest.approx(alone.state.validations[-1].loss, abs=1e-4)
    assert run.state.data_loss.summary() == alone.state.data_loss.summary()


def test_drains_and_a_worn_gpu_cost_no_step(threads):
    threads.launch(3, spares=1)
    threads.begins_with(training=3, spares=1)
    pids, run = threads.pids, threads.run
    assert "These do train: 0, 1, 2" in run.command("drain", "7")["message"]
    assert "leaves after step" in run.command("drain", "0")["message"]
    threads.until(lambda: threads.pids.get(0) not in (None, pids[0]))
    threads.trains_with(3)

    threads.loaded[pids[2]].device.health.complaint = "it keeps getting too hot"
    threads.trains_with(2)
    assert run.command("drain", "0")["status"] == "applied"
    threads.trains_with(1)
    assert "only worker" in run.command("drain", "1")["message"]

    assert threads.pids == {1: pids[1]}
    assert run.column("worker_lost", "cause") == ["drained"] * 3
    assert "Worker 2: Drained, because it keeps getting too hot" in run.log
    threads.assert_no_step_was_redone()
    threads.stop_and_compare()


def test_wrong_weights_are_repaired_then_evicted_and_without_a_majority_rolled_back(threads):
    threads.launch(3)
    threads.begins_with(training=3)
    run = threads.run
    for rank, workers_left in ((0, 3), (2, 3), (2, 2)):
        flip_a_bit(threads, rank)
        threads.trains_with(workers_left)
    assert [each["rank"] for each in run.events("finding", kind="weights")] == [0, 2, 2]
    assert [(each["rank"], each["cause"]) for each in run.events("worker_lost")] == [(2, "evicted")]
    threads.assert_no_step_was_redone()

    flip_a_bit(threads, 1)
    threads.until(lambda: run.events("rollback", cause="mismatch", lr_scale=1))
    threads.trains_with(2)
    threads.stop_and_compare()


def test_a_slow_worker_is_named(threads):
    threads.launch(2)
    threads.begins_with(training=2)
    task = threads.loaded[threads.pids[1]].recipe.task
    usual = task.forward_backward
    task.forward_backward = lambda *arguments: time.sleep(0.06) or usual(*arguments)
    threads.until(lambda: threads.run.events("finding", kind="straggler"))
    assert [each["rank"] for each in threads.run.events("finding", kind="straggler")] == [1]


def test_a_leader_that_cannot_fit_its_share_leaves_it_to_one_that_has_had_no_sample(threads, monkeypatch):
    monkeypatch.setattr(Ladder, "waits", lambda *_: ())
    one_sample = {"training.batch_size": 1, "training.gradient_accumulation_steps": 1}
    threads.configure(one_sample | {"training.precision": "fp16"})
    threads.launch(2)
    threads.begins_with(training=2)
    leader = threads.leader
    threads.loaded[leader].recipe.task.forward_backward = lambda *_: torch.empty(2**50)
    threads.trains_with(1)
    [lost] = threads.run.events("worker_lost")
    assert (lost["pid"], "does not fit" in lost["message"]) == (leader, True)
    threads.assert_no_step_was_redone()


def test_two_workers_rescue_a_run_as_one_does(threads, tuning):
    threads.configure({"training.learning_rate": 2.0, "training.max_steps": 40})
    alone, run = tuning.train(threads.settings, "alone"), threads.run
    threads.launch(2)
    assert threads.exit_codes() == {ExitCode.DONE}
    assert run.column("rollback", "lr_scale") == alone.column("rollback", "lr_scale") != []
    assert run.losses[-1] == pytest.approx(alone.losses[-1], abs=0.02)


def test_a_follower_whose_validation_does_not_fit_stays(threads, monkeypatch):
    monkeypatch.setattr(Ladder, "waits", lambda *_: ())
    threads.configure({"dataset.validation_ratio": 0.2, "training.eval_steps": 10})
    threads.launch(2)
    threads.begins_with(training=2)
    threads.loaded[threads.followers[0]].recipe.task.evaluate = lambda *_: torch.empty(2**50)
    threads.until(
        lambda: "does not fit in memory, and is left out" in threads.run.log or threads.run.events("worker_lost")
    )
    assert not threads.run.events("worker_lost")
    threads.trains_with(2)


def test_each_worker_draws_its_own_dropout(threads):
    threads.configure({"adapter.dropout": 0.5})
    threads.launch(2)
    threads.begins_with(training=2)
    seeds = {}
    with threads.paused():
        for pid, worker in threads.loaded.items():
            task, seeds[pid] = worker.recipe.task, {}

            def note_the_seed(step, *others, usual=task.begin_attempt, own=seeds[pid], lock=threads.one_at_a_time):
                with lock:  # the threads have one generator
                    usual(step, *others)
                    own[step] = torch.initial_seed()

            task.begin_attempt = note_the_seed
    threads.trains_with(2)
    with threads.paused():
        drawn = [seed for own in seeds.values() for seed in own.values()]
    assert len(set(drawn)) == len(drawn) >= 8


def test_a_validation_that_the_leader_does_not_finish_is_made_by_its_successor(threads):
    threads.configure({"dataset.validation_ratio": 0.2, "training.eval_steps": 10})
    threads.launch(2)
    threads.begins_with(training=2)

    def write_no_answers(*_):
        raise Leaving("It is gone.")

    threads.loaded[threads.leader].recipe.write_answers.__self__._answers = write_no_answers
    threads.trains_with(1, steps=12)
    validated = threads.run.column("validation", "step")
    assert validated == list(range(0, 10 * len(validated), 10))
    assert threads.run.events("worker_lost")[0]["step"] in validated
