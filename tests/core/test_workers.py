"""The decisions and the transfers among several workers. Whole runs are in test_leader.py and tests/e2e."""

import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from moro_core.config.layout import Layout
from moro_core.distributed import rendezvous, transport
from moro_core.errors import BadInput
from moro_core.healing.health import link_finding
from moro_core.healing.workers import Paces, deal, dissenters
from moro_core.run.events import Link


@given(st.lists(st.integers(1, 5000), max_size=40), st.integers(1, 9))
def test_each_sample_is_dealt_once_and_the_shares_differ_by_at_most_one_sample(lengths, workers):
    shares = deal(lengths, workers)
    assert sorted(position for share in shares for position in share) == list(range(len(lengths)))
    tokens = [sum(lengths[position] for position in share) for share in shares]
    assert max(tokens) - min(tokens) <= max(lengths, default=0)


@pytest.mark.parametrize(
    ("fingerprints", "kinds", "odd"),
    [("aaa", "xxx", []), ("aba", "xxx", [1]), ("ab", "xx", None), ("aabb", "xxxx", None), ("aabb", "xxyy", [])],
)
def test_weights_are_judged_by_the_majority_of_their_kind(fingerprints, kinds, odd):
    assert dissenters(fingerprints, kinds) == odd


def test_a_straggler_is_named_once_and_a_slow_step_not_at_all():
    paces = Paces()
    named = [paces.stragglers({"a": 1, "b": 9 if step % 7 == 0 else 1, "c": 2}) for step in range(100)]
    assert list(filter(None, named)) == [{"c": 2}]


@pytest.mark.parametrize(
    ("now", "said"), [({"drops": 7}, None), ({"retransmits": 400}, "sent 400 again"), ({"up": False}, "is down")]
)
def test_a_link_is_named_when_it_is_down_or_loses_many_packets(now, said):
    healthy = {"interface": "eth0", "up": True, "drops": 5, "retransmits": None}
    finding = link_finding(Link(**healthy | now), Link(**healthy))
    assert said in finding.message if said else finding is None


def test_the_minimum_is_the_fewest_workers_that_need_so_many_nodes():
    assert Layout.parse(8, "2:32", "[fd00::1]:7", 0) == Layout(8, 2, 32, host="fd00::1", port=7)
    assert (Layout(8, 2, 32).least_workers, Layout(4).least_workers) == (9, 1)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--nnodes", "3:2"], "such as 2:32"),
        (["--nnodes", "2"], "needs --rdzv-endpoint"),
        (["--nnodes", "2", "--rdzv-endpoint", "0.0.0.0:1"], "every interface"),
        (["--nnodes", "2", "--rdzv-endpoint", "127.0.0.1:99999"], "write HOST:PORT"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_before_anything_is_written(shop, moro, flags, said):
    run = shop.config()
    result = moro(f"launch {' '.join(flags)}")
    assert (result.code, said in result.err, run.path.exists()) == (2, True, False)


def test_one_worker_cannot_be_drained(shop):
    with shop.running() as run:
        assert "only one worker" in run.command("drain", "0")["message"]
        assert "by its rank" in run.command("drain", "first")["message"]


def test_tensors_beyond_the_bucket_and_long_messages_arrive_whole(monkeypatch):
    monkeypatch.setattr(transport, "BUCKET_FLOATS", 100)
    store, order = dist.HashStore(), bytes(range(256)) * 20

    def wait(is_done):
        while not is_done():
            time.sleep(0.001)

    def work(place):
        own = transport.Transport(place, 3, torch.device("cpu"), 1000, wait)
        own.connect(store, "127.0.0.1", "")
        tensors = [torch.arange(float(size)) * (place + 1) for size in (3, 450, 70)]
        state = [torch.full((900,), place, dtype=torch.uint8), torch.tensor(float(place))]
        notes = own.all_reduce(tensors, bytes([place]) * 200 * place)
        own.copy(state, 1, receives=place == 2)
        return own, own.broadcast(order * (place == 0)), notes, tensors, [each.max().item() for each in state]

    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(work, range(3)))
    for (own, heard, notes, tensors, state), source in zip(results, (0, 1, 1), strict=True):
        own.close()
        assert (heard, notes, state) == (order, [b"", b"\1" * 200, b"\2" * 400], [source] * 2)
        assert all(torch.equal(each, torch.arange(float(len(each))) * 6) for each in tensors)


def rendezvous_in(folder, name, workers, beat=lambda: None):
    members, worker = SimpleNamespace(is_alive=lambda _: True), SimpleNamespace(pid=1)
    own = {"layout": Layout(1, workers, workers), "name": name, "worker": worker, "beat": beat}
    return rendezvous.for_worker(SimpleNamespace(launch="launch", members=members, **own), str(folder), 30)


def test_the_rendezvous_on_one_machine_needs_no_port_and_never_inspects_the_stack(monkeypatch, tmp_path):
    monkeypatch.setattr("inspect.stack", pytest.fail)
    monkeypatch.setattr(dist, "TCPStore", pytest.fail)

    def come(name):
        store, number, size = (own := rendezvous_in(tmp_path, name, 2)).next_round(lambda: None)
        own._handler._stop_heartbeats()
        store.set(str(number), name)
        return number, size, store.get(str(1 - number)), store

    with ThreadPoolExecutor(2) as threads:
        assert [each[:3] for each in list(threads.map(come, "ab"))] == [(0, 2, b"b"), (1, 2, b"a")]


def test_a_worker_gives_signs_of_life_while_a_frozen_one_holds_the_rendezvous(tmp_path):
    with (tmp_path / "state").open("w") as frozen:
        fcntl.flock(frozen, fcntl.LOCK_EX)
        own = rendezvous_in(tmp_path, "a", 1, beat=frozen.close)
        assert own.next_round(lambda: None).size == 1 and frozen.closed
        own._handler._stop_heartbeats()


@pytest.mark.parametrize(
    ("gone", "named"), [("_NodeDesc", "_NodeDesc"), ("DynamicRendezvousHandler.__init__", "_shared_tcp_store_server")]
)
def test_a_torch_that_lacks_a_private_name_is_refused_with_a_way_out(monkeypatch, gone, named):
    rendezvous.require_torchelastic()
    if gone == named:
        monkeypatch.delattr(rendezvous.elastic, gone)
    else:
        monkeypatch.setattr(f"{rendezvous.elastic.__name__}.{gone}", lambda _: None)
    with pytest.raises(BadInput, match=f"torchelastic lacks {named}.*torchrun"):
        rendezvous.require_torchelastic()


def test_nccls_watchdog_is_kept_from_ending_the_survivors_and_later_workers(monkeypatch):
    def group(*_):
        return {name.removeprefix("TORCH_NCCL_") for name, value in os.environ.items() if value == "0"}

    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ENABLE_MONITORING": "1"})
    monkeypatch.setattr("torch.distributed.ProcessGroupNCCL", Mock(side_effect=group), raising=False)
    switched_off = {"ASYNC_ERROR_HANDLING", "DUMP_ON_TIMEOUT", "ENABLE_MONITORING", "WAIT_TIMEOUT_DUMP_MILSEC"}
    assert transport._nccl(None, 0, 2, "") == switched_off
