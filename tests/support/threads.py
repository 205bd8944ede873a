"""Several workers as threads of the test, with their rendezvous and their collective operations in memory.

The leader, the followers and the run directory are the real ones. Threads cannot be killed or frozen, so tests of that
use `Cluster` and real processes.
"""

import os
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import torch.distributed as dist

from moro_core.config.layout import Layout
from moro_core.distributed import rendezvous
from moro_core.distributed.rendezvous import Attendance, Round
from moro_core.distributed.transport import Transport
from moro_core.launch import startup
from moro_core.launch.member import run_member
from moro_core.run.commands import StopFlag
from moro_core.run.members import Members
from tests.support.cluster import Cluster


class Threads(Cluster):
    """Each worker's `recipe` and `device` are in `loaded`, by its pid, for a test to damage."""

    def __init__(self, shop, monkeypatch):
        super().__init__(shop)
        self.loaded, self._stop, self._held = {}, StopFlag(), ExitStack()
        rounds, load, self.one_at_a_time = _Rounds(), startup.load_recipe, threading.Lock()
        sent = defaultdict(dict)

        @contextmanager
        def load_recipe(*arguments):
            with ExitStack() as held:
                with self.one_at_a_time:  # transformers patches torch while it loads
                    device, recipe = held.enter_context(load(*arguments))
                self.loaded[os.getpid()] = SimpleNamespace(device=device, recipe=recipe)
                yield device, recipe

        def connect(transport, store, *_):
            backend = _InMemoryBackend(sent[store.get("round")], transport._position, transport._size)
            transport._for_messages = transport._for_tensors = backend

        monkeypatch.setattr(os, "getpid", threading.get_native_id)
        monkeypatch.setattr(startup, "load_recipe", load_recipe)
        monkeypatch.setattr(rendezvous, "for_worker", lambda membership, *_: _InMemoryRendezvous(rounds, membership))
        monkeypatch.setattr(Transport, "connect", connect)

    def launch(self, workers, *, spares=0, inject=()):
        layout = Layout(workers, spares=spares)
        job = self.shop.job(self.settings, inject=inject)
        launch = self._held.enter_context(Members(job.run).node(layout.flags))
        for slot in range(layout.processes):
            own = replace(self.shop.job(self.settings, inject=inject), layout=layout, launch=launch.id, supervised=True)
            own = replace(own, name=Members.new_name(), slot=slot, is_spare=slot >= workers)
            self.nodes.append(_Worker(own, self._stop))

    def output(self, node):
        return node.returncode

    def exit_codes(self):
        return {node.wait() for node in self.nodes}

    def end(self):
        self._stop.request("by the test")
        with self._held:
            self.exit_codes()

    def stop_and_compare(self):
        self.run.command("stop")
        self.end()
        assert self.run.column("finished", "status") == ["stopped"]
        self.compare()


class _Worker(threading.Thread):
    def __init__(self, job, stop):
        super().__init__(daemon=True)
        self._job, self._flag, self.returncode = job, stop, None
        self.start()

    def run(self):
        self.returncode = run_member(self._job, self._job.layout, None, self._flag)

    def poll(self):
        return None if self.is_alive() else self.returncode or 0

    def wait(self):
        self.join(90)
        assert not self.is_alive()
        return self.returncode


class _Rounds:
    def __init__(self):
        self.lock, self.numbers = threading.Lock(), count()
        self.waiting, self.members, self.store = [], [], None


class _InMemoryRendezvous:
    """A round is formed as soon as every living worker that has a rank has come."""

    def __init__(self, rounds, membership):
        self._rounds, self._name, self._members = rounds, membership.name, membership.members
        self._store = None

    def next_round(self, meanwhile):
        rounds = self._rounds
        with rounds.lock:
            rounds.waiting.append(self._name)
        while True:
            with rounds.lock:
                ranked = {each.name for each in self._members.living() if each.status.worker.rank is not None}
                if self._name in ranked and ranked <= set(rounds.waiting):
                    rounds.members, rounds.waiting, rounds.store = sorted(ranked), [], dist.HashStore()
                    rounds.store.set("round", str(next(rounds.numbers)))
                if self._name not in rounds.waiting:
                    self._store = rounds.store
                    return Round(rounds.store, rounds.members.index(self._name), len(rounds.members))
            meanwhile()
            time.sleep(0.005)

    def attendance(self):
        rounds = self._rounds
        with rounds.lock:
            has_left = any(name in rounds.waiting or not self._members.is_alive(name) for name in rounds.members)
            return Attendance(self._store is rounds.store and not has_left, bool(rounds.waiting))


class _InMemoryBackend:
    """What `Transport` uses of a backend of torch.distributed. `sent` is shared by the workers of one round."""

    def __init__(self, sent, position, size):
        self._sent, self._position, self._size, self._operations = sent, position, size, count()

    def broadcast(self, tensor, source):
        return self._work(tensor, [source])

    def allreduce(self, tensors):
        return self._work(tensors[0], range(self._size))

    def abort(self):
        """The others notice at the rendezvous."""

    def _work(self, tensor, senders):
        parts = self._sent.setdefault(next(self._operations), {})
        if self._position in senders:
            parts[self._position] = tensor.clone()
        return SimpleNamespace(
            is_completed=lambda: len(parts) == len(senders),
            wait=lambda: tensor.copy_(sum(parts[each] for each in senders)),
        )
