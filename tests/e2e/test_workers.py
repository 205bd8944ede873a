"""Several workers on one machine, against real kills, freezes and limits. Each run must match that of one process."""

import json
import os
import shutil
import signal

import psutil
import pytest

from tests.support import warm
from tests.support.warm import MORO
from tests.support.workshop import Record, assert_same_training, assert_same_weights, text_of, texts, wait_until

DIE_BEFORE_THE_RECORD = """
import os, time
from moro_core.distributed.leader import Leader
commit = Leader.commit
Leader.commit = lambda *given: (commit(*given), time.sleep(0.2), os.kill(os.getpid(), 9))
"""
DIE_IN_THE_COPY = """
import os
from moro_core.distributed.transport import Transport
Transport.copy = lambda *_, **__: os.kill(os.getpid(), 9)
"""


def test_a_run_moves_between_worker_counts_and_ends_with_the_same_model(cluster, shop):
    shop.write([*texts(40), {"text": 7}, *texts(3, length=90)])
    settings = {"training.max_steps": 40, "training.lr_scheduler": "cosine", "dataset.validation_ratio": 0.2}
    cluster.configure(settings | {"training.eval_steps": 10, "training.save_steps": 10, "dataset.max_seq_length": 64})
    alone = shop.train(cluster.settings, "alone", inject=["nan@22"])
    run = shop.train(cluster.settings, stop_after=10)

    node = cluster.launch("--nproc-per-node", 3, "--inject", "nan@22", "--inject", "oom@15")
    assert node.wait() == 0, cluster.output(node)
    assert_same_training(run, alone)
    assert_same_weights(run, alone, tolerance=1e-4)
    assert set(run.column("step", "world_size")[10:]) == {3}
    assert run.state.validations[-1].loss == pytest.approx(alone.state.validations[-1].loss, abs=1e-4)
    assert run.state.data_loss.summary() == alone.state.data_loss.summary()
    assert (run.events("worker_lost"), run.state.workers) == ([], [])
    assert cluster.output(node).splitlines()[-1] in run.log
    assert cluster.output(node).count("Step 40/40") == 1


def test_a_worker_heals_its_own_shortage_of_memory_for_longer_than_the_timeout(cluster, shop, wide_model):
    shop.write([{"text": text_of(120, seed)} for seed in range(24)])
    sizes = {"training.batch_size": 8, "training.gradient_accumulation_steps": 1, "training.micro_batch_tokens": 2000}
    cluster.configure(sizes | {"model.name": str(wide_model), "training.fast_paths": False})
    cluster.configure({"cluster.collective_timeout": 2})
    cluster.launch("--nproc-per-node", 2)
    cluster.trains_with(2, steps=1)
    [follower], pids = cluster.followers, cluster.pids
    with cluster.paused():
        cluster.meddle(follower, "device.guard.memory.flush()")
        slow_flush = "m = device.guard.memory; f = m.flush; import time; "
        cluster.meddle(follower, slow_flush + "m.flush = lambda: (time.sleep(3), setattr(m, 'flush', f), f())[2]")
        cluster.meddle(follower, TIGHTEN.format(mb=60))
    cluster.until(lambda: cluster.run.events("heal", level=2))
    cluster.trains_with(2, steps=2)
    assert {pids[rank] for rank in cluster.run.column("oom", "rank")} == {follower}
    assert (cluster.pids, len(cluster.run.events("regrouped"))) == (pids, 1)
    assert "] Worker 1: Level 2" in cluster.run.log
    cluster.stop_and_compare()


TIGHTEN = """
from moro_core.device.host import resident_mb
memory = device.guard.memory
limit_mb, cap = resident_mb() + {mb}, memory._cap
memory._cap = lambda usable_mb: cap(min(usable_mb, limit_mb))
"""


def test_replace_keeps_the_survivors_and_every_finished_step(cluster):
    cluster.configure({"cluster.heartbeat_timeout": 4})
    cluster.launch("--nproc-per-node", 2, "--spares", 1)
    cluster.begins_with(training=2, spares=1)
    supervisor = psutil.Process(cluster.nodes[0].pid)
    sockets = [(each.pid, socket) for each in [supervisor, *supervisor.children()] for socket in each.net_connections()]
    listeners = {(pid, socket.laddr.ip) for pid, socket in sockets if socket.status == psutil.CONN_LISTEN}
    assert listeners == {(pid, "127.0.0.1") for pid in cluster.pids.values()}, "gloo's own, and none of a store"
    cluster.run.command("set", "healing.spike_factor=7")

    def lose(victim, how):
        survivors = {each.pid for each in cluster.workers} - {victim}
        how(victim)
        cluster.until(lambda: cluster.run.events("worker_lost", pid=victim))
        cluster.trains_with(2)
        assert set(cluster.pids.values()) == survivors
        cluster.waits_for(training=2, spares=1)

    lose(cluster.pids[1], cluster.kill)
    lose(cluster.pids[0], cluster.kill)
    lose(cluster.leader, lambda pid: cluster.meddle(pid, DIE_BEFORE_THE_RECORD))
    lose(cluster.leader, lambda pid: os.kill(pid, signal.SIGSTOP))

    assert cluster.run.column("worker_lost", "cause") == ["crash", "crash", "crash", "hang"]
    assert cluster.run.state.settings["healing.spike_factor"] == 7
    status = json.loads(warm.run(MORO, "status", "run", "--json").stdout)
    assert {each["rank"]: each["pid"] for each in status["workers"]} == cluster.pids
    assert len(status["spares"]) == 1
    cluster.assert_no_step_was_redone()
    cluster.stop_and_compare()


def test_the_survivors_of_a_sharded_run_go_back_to_the_newest_checkpoint_in_their_own_processes(cluster):
    cluster.configure({"cluster.sharding": "full", "adapter.type": "none", "training.save_steps": 4})
    cluster.launch("--nproc-per-node", 2, "--spares", 1)
    cluster.begins_with(training=2, spares=1)
    survivors = {each.pid for each in cluster.workers}
    for starts, victim in enumerate((lambda: cluster.followers[0], lambda: cluster.leader), 2):
        survivors.discard(lost := victim())
        cluster.kill(lost)
        cluster.until(lambda starts=starts: len(cluster.run.events("ready")) >= starts)
        cluster.trains_with(2)
        assert survivors <= set(cluster.pids.values())
    assert all(step and not step % 4 for step in cluster.run.column("ready", "step")[1:3])
    assert set(cluster.run.column("ready", "shards")) == {2}
    cluster.nodes[0].terminate()
    assert cluster.nodes[0].wait() == 75
    assert cluster.run.checkpoints[-1] == cluster.run.state.step
    cluster.compare()


def test_restart_starts_all_again_from_the_newest_checkpoint(cluster):
    cluster.configure({"cluster.recovery": "restart"})
    cluster.launch("--nproc-per-node", 2, "--resume-from-checkpoint", "never")
    cluster.begins_with(training=2)
    for starts, victim in enumerate((lambda: cluster.followers[0], lambda: cluster.leader), 2):
        before, lost = set(cluster.pids.values()), victim()
        cluster.kill(lost)
        cluster.until(lambda starts=starts: len(cluster.run.events("ready")) == starts)
        cluster.trains_with(2)
        assert before.isdisjoint(cluster.pids.values())
    assert len(cluster.run.events("worker_lost")) == 2
    assert cluster.run.column("ready", "step")[1] > 0
    cluster.stop_and_compare()


def test_elastic_shrinks_and_survives_a_second_death_during_the_recovery(cluster):
    cluster.configure({"cluster.recovery": "elastic", "cluster.heartbeat_timeout": 4})
    cluster.launch("--nproc-per-node", 4)
    cluster.begins_with(training=4)
    pids = cluster.pids
    cluster.kill(pids[3], signal.SIGSTOP)
    cluster.trains_with(3)
    os.kill(pids[0], signal.SIGKILL)
    cluster.until(lambda: any(each.state == "joining" for each in cluster.workers))
    cluster.kill(pids[1])
    cluster.trains_with(1)
    assert cluster.pids == {2: pids[2]}
    assert sorted(cluster.run.column("worker_lost", "rank")) == [0, 1, 3]
    cluster.assert_no_step_was_redone()
    cluster.stop_and_compare()


def test_a_source_that_dies_while_it_hands_over_its_state_leaves_a_checkpoint_to_go_on_from(cluster):
    cluster.launch("--nproc-per-node", 2, "--spares", 1)
    cluster.begins_with(training=2, spares=1)
    leader = cluster.leader
    cluster.meddle(leader, DIE_IN_THE_COPY)
    cluster.kill(cluster.followers[0])
    cluster.until(lambda: cluster.run.events("worker_lost", pid=leader))
    cluster.waits_for(training=2, spares=1)
    assert len(cluster.run.events("ready")) == 2
    cluster.stop_and_compare()


def test_a_worker_that_keeps_dying_ends_the_run_with_its_reason(cluster):
    node = cluster.launch("--nproc-per-node", 2, "--max-restarts", 0)
    cluster.begins_with(training=2)
    cluster.kill(cluster.followers[0])
    cluster.trains_with(1)
    os.kill(cluster.leader, signal.SIGKILL)
    assert node.wait() == 3
    assert "No worker is left" in cluster.run.finished["message"]
    assert "signal 9" in cluster.run.finished["message"]


def test_a_drained_worker_stays_away_and_a_signal_to_the_supervisor_stops_all_with_a_checkpoint(cluster):
    node = cluster.launch("--nproc-per-node", 3)
    cluster.begins_with(training=3)
    [store] = cluster.store_folders()
    assert store.stat().st_mode & 0o077 == 0
    assert "leaves after step" in warm.run(MORO, "ctl", "run", "drain", 0).stdout
    cluster.until(lambda: "starts no worker in the place" in cluster.output(node))
    cluster.trains_with(2)
    second = warm.run(MORO, "launch", "--nproc-per-node", 2)
    assert (second.returncode, "being trained by another process" in second.stderr) == (2, True)
    node.terminate()
    assert node.wait() == 75
    assert cluster.run.checkpoints[-1] == cluster.run.finished["step"]
    assert cluster.run.column("worker_lost", "cause") == ["drained"] and not store.exists()


def test_the_store_of_a_killed_supervisor_goes_with_the_next_launch(cluster):
    first = cluster.launch("--nproc-per-node", 2)
    [stale] = cluster.until(cluster.store_folders)
    first.kill()
    first.wait()
    wait_until(lambda: not cluster.run.run.has_trainer())
    cluster.launch("--nproc-per-node", 2)
    cluster.until(lambda: not stale.exists())


@pytest.mark.gpu
def test_two_gpus_survive_the_loss_of_their_leader(cluster):
    import torch

    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    cluster.configure({"training.device": "cuda:0", "training.deterministic": True})
    cluster.launch("--nproc-per-node", 2)
    cluster.begins_with(training=2)
    cluster.kill(cluster.leader)
    cluster.waits_for(training=2)
    cluster.assert_no_step_was_redone()
    cluster.stop_and_compare()


def test_workers_follow_a_directory_that_moves(cluster, shop):
    node, moved = cluster.launch("--nproc-per-node", 2), shop.record("moved")
    cluster.begins_with(training=2)
    cluster.run.path.rename(moved.path)
    assert moved.command("rollback")["status"] == "applied"
    before = len(moved.events("step"))
    cluster.until(lambda: len(moved.events("step")) > before + 5)
    moved.command("stop")
    assert node.wait() == 75, cluster.output(node)
    assert moved.column("step", "world_size")[-1] == 2 and not cluster.run.path.exists()


@pytest.mark.parametrize("flags", [[], ["--nproc-per-node", 2]], ids=["one", "two"])
def test_a_launch_whose_directory_is_deleted_saves_beside_it_and_ends(cluster, shop, flags):
    node = cluster.launch(*flags)
    cluster.until(lambda: len(cluster.run.events("step")) > 3)
    cluster.run.command("pause")
    shutil.rmtree(cluster.run.path)
    assert node.wait() == 1, cluster.output(node)
    [saved] = map(Record, shop.folder.glob("runs/*"))
    assert saved.path.name.startswith("run-recovered-") and saved.checkpoints == [saved.finished["step"]]
