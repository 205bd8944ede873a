"""Several nodes, each a supervisor of its own, and torchrun."""

import socket
import subprocess
import sys

import psutil
import pytest

from tests.support import warm
from tests.support.namespaces import ip, one_machine, two_machines
from tests.support.warm import MORO

BLOCK_ALL_BUT_THE_STORE = "rule add to 10.9.0.1 ipproto tcp sport 32768-60999 dport 30000-60999 prohibit"


def free_endpoint():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def pids_on(node):
    return {child.pid for child in psutil.Process(node.pid).children()}


def test_nodes_join_wait_as_spares_and_outlive_the_first(cluster):
    cluster.configure({"cluster.recovery": "elastic"})
    flags = ("--nnodes", "1:2", "--rdzv-endpoint", free_endpoint())
    first = cluster.launch(*flags)
    cluster.begins_with(training=1)
    other = warm.run(MORO, "launch", *flags, "--nproc-per-node", 2)
    assert (other.returncode, "a node joins with the same" in other.stderr) == (2, True)
    second = cluster.launch(*flags, "--resume-from-checkpoint", "never")
    cluster.waits_for(training=2)
    third = cluster.launch(*flags)
    cluster.waits_for(training=2, spares=1)

    leader = cluster.leader
    first.kill()
    first.wait()
    cluster.until(lambda: cluster.run.events("worker_lost", pid=leader))
    cluster.trains_with(2)
    second.terminate()
    assert second.wait() == 75
    cluster.trains_with(1)
    cluster.assert_no_step_was_redone()

    third.terminate()
    assert third.wait() == 75
    assert cluster.run.column("finished", "status") == ["stopped"]
    assert cluster.run.checkpoints[-1] == cluster.run.finished["step"]
    cluster.compare()


def test_a_lost_store_falls_back_to_a_restart(cluster):
    endpoint = free_endpoint()
    node = cluster.launch("--nproc-per-node", 2, "--rdzv-endpoint", endpoint)
    cluster.begins_with(training=2)
    for child in psutil.Process(node.pid).children():
        if endpoint in {f"{each.laddr.ip}:{each.laddr.port}" for each in child.net_connections()}:
            child.kill()
    cluster.until(lambda: len(cluster.run.events("ready")) == 2)
    cluster.waits_for(training=2)
    cluster.assert_no_step_was_redone()
    cluster.stop_and_compare()


def test_a_leader_that_is_cut_off_never_writes_beside_its_successor(cluster):
    cluster.configure({"cluster.heartbeat_timeout": 4})
    flags = ("--nnodes", "1:2", "--rdzv-endpoint", "10.9.0.1:29400")
    with two_machines() as (first, second):
        near = cluster.launch(*flags, through=first)
        cluster.begins_with(training=1)
        far = cluster.launch(*flags, through=second)
        cluster.waits_for(training=2)
        cluster.kill(cluster.leader)
        cluster.waits_for(training=2)
        cut_off = cluster.leader
        assert cut_off in pids_on(far)
        listeners = subprocess.check_output([*first, "cat", "/proc/net/tcp", "/proc/net/tcp6"], text=True).splitlines()
        assert {line.split()[1][:8] for line in listeners if line.split()[3] == "0A"} == {"0100090A"}

        ip(second, "link set wire down")
        cluster.until(lambda: cluster.run.events("worker_lost", pid=cut_off))
        cluster.trains_with(1)
        assert cluster.leader in pids_on(near)
        ip(second, "link set wire up")
        cluster.waits_for(training=2)

        times = cluster.run.column("step", "time")
        assert times == sorted(times)
        state = cluster.run.state  # read once, since the run goes on
        assert len(state.curve.steps) == state.step
        cluster.stop_and_compare()


def test_the_self_test_names_a_link_that_does_not_work(cluster):
    flags = ("--nnodes", "2", "--rdzv-endpoint", "10.9.0.1:29400", "--max-restarts", 0)
    with two_machines() as (first, second):
        ip(second, BLOCK_ALL_BUT_THE_STORE)
        nodes = [cluster.launch(*flags, through=machine) for machine in (first, second)]
        assert [node.wait() for node in nodes] == [3, 3]
    assert all(part in cluster.run.finished["message"] for part in ("10.9.0.1)", "10.9.0.2)", "cannot reach"))


@pytest.mark.parametrize(
    "settings", [{}, {"cluster.sharding": "full", "adapter.type": "none"}], ids=["whole", "sharded"]
)
def test_torchrun_trains_the_same_and_restarts(cluster, shop, settings):
    cluster.configure(settings | {"training.max_steps": 40, "training.save_steps": 10})
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    with one_machine() as machine:  # torchrun's own store listens on every interface
        command = [*torchrun, "--master-addr=127.0.0.1", "-m", "moro_core", "train"]
        agent = cluster.launch("--inject", "crash@25", through=machine, command=command)
        assert agent.wait() == 0, cluster.output(agent)
    assert set(cluster.run.column("step", "world_size")) == {2}
    assert cluster.run.column("ready", "step") == [0, 20]
    assert cluster.output(agent).count("Step 40/40") == 1
    cluster.compare()


def test_torchrun_does_not_undo_a_stop(cluster):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    with one_machine() as machine:
        agent = cluster.launch(
            through=machine, command=[*torchrun, "--master-addr=127.0.0.1", "-m", "moro_core", "train"]
        )
        cluster.until(lambda: cluster.run.events("step"))
        cluster.run.command("stop")
        agent.wait()
    assert (len(cluster.run.events("started")), cluster.run.column("finished", "status")) == (1, ["stopped"])


def test_a_newcomer_with_a_dead_link_leaves_the_run_alone(cluster):
    flags = ("--nnodes", "1:2", "--rdzv-endpoint", "10.9.0.1:29400")
    with two_machines() as (first, second):
        ip(second, BLOCK_ALL_BUT_THE_STORE)
        cluster.launch(*flags, through=first)
        cluster.begins_with(training=1)
        newcomer = cluster.launch(*flags, through=second)
        assert (newcomer.wait(), "cannot reach" in cluster.output(newcomer)) == (3, True)
        cluster.trains_with(1)
        assert len(cluster.run.events("started")) == 1
