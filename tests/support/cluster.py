"""A run of several real workers, and the ways in which a test disturbs it."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from moro_core.run.members import Members
from tests.support import warm
from tests.support.warm import MORO
from tests.support.workshop import ENDLESS, wait_until

SETTINGS = ENDLESS | {
    "training.gradient_accumulation_steps": 3,
    "training.learning_rate": 2e-4,
    "training.save_steps": 25,
    "memory.safety_margin_mb": 0,
}


class Cluster:
    def __init__(self, shop, *, cold=False):
        self.shop, self.run, self.settings = shop, shop.record(), SETTINGS
        self._start = subprocess.Popen if cold else warm.Process
        self.nodes = []

    def configure(self, settings):
        self.settings = self.settings | settings

    def launch(self, *flags, through=(), command=(MORO, "launch")):
        if not self.nodes:
            self.shop.config(self.settings)
        path = filter(None, [str(Path(__file__).with_name("meddling")), os.environ.get("PYTHONPATH")])
        meddling = {"PYTHONPATH": os.pathsep.join(path), "MEDDLING": str(self.shop.folder)}
        with (self.shop.folder / f"node-{len(self.nodes)}.log").open("w") as log:
            arguments, environment = [*through, *command, *map(str, flags)], os.environ | meddling
            self.nodes.append(self._start(arguments, stdout=log, stderr=log, env=environment))
        return self.nodes[-1]

    def output(self, node):
        return (self.shop.folder / f"node-{self.nodes.index(node)}.log").read_text()

    def end(self):
        for node in self.nodes:
            children = psutil.Process(node.pid).children() if node.poll() is None else []
            node.kill()
            node.wait()
            for child in children:
                if child.is_running():
                    child.kill()
        for folder in self.store_folders():  # a supervisor that is killed leaves its own behind
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def workers(self):
        return Members(self.run.run).workers()

    @property
    def pids(self):
        return {each.rank: each.pid for each in self.workers if each.rank is not None}

    @property
    def leader(self):
        return next(each.pid for each in self.workers if each.leads)

    @property
    def followers(self):
        return [each.pid for each in self.workers if each.rank is not None and not each.leads]

    def store_folders(self):
        return [folder for node in self.nodes for folder in Path("/dev/shm").glob(f"moro-*-{node.pid}-*")]

    def until(self, condition):
        def holds():
            assert any(node.poll() is None for node in self.nodes), list(map(self.output, self.nodes))
            return condition()

        return wait_until(holds, seconds=120)

    def trains_with(self, world_size, steps=5):
        before = len(self.run.events("step"))
        self.until(lambda: self.run.column("step", "world_size")[before:][-steps:] == [world_size] * steps)

    def waits_for(self, *, training, spares=0):
        """In a pause, so that the run stays short."""
        with self.paused():
            states = sorted(["training"] * training + ["spare"] * spares)
            self.until(lambda: sorted(each.state for each in self.workers) == states)
        self.trains_with(training)

    def begins_with(self, *, training, spares=0):
        self.until(lambda: self.run.events("step"))
        self.waits_for(training=training, spares=spares)

    @contextmanager
    def paused(self):
        assert self.run.command("pause")["status"] == "applied"
        yield
        assert self.run.command("resume")["status"] == "applied"

    def kill(self, pid, how=signal.SIGKILL):
        os.kill(pid, how)
        self.until(lambda: self.run.events("worker_lost", pid=pid))

    def meddle(self, pid, code):
        order = self.shop.folder / f"meddle-{pid}.py"
        order.write_text(code)
        os.kill(pid, signal.SIGRTMIN)
        self.until(lambda: not order.exists())

    def assert_no_step_was_redone(self):
        steps = self.run.column("step", "step")
        assert steps == list(range(1, len(steps) + 1))

    def stop_and_compare(self):
        self.run.command("stop")
        assert {node.wait() for node in self.nodes if node.returncode is None} == {75}
        assert self.run.column("finished", "status") == ["stopped"]
        wait_until(lambda: not self.run.run.has_trainer())
        self.compare()

    def compare(self):
        losses = list(self.run.state.curve.losses)
        alone = self.shop.train(self.settings, "alone", stop_after=len(losses))
        assert losses == pytest.approx(alone.losses, abs=1e-4)
        return alone
