"""A folder with data and settings, and ways to train in it and read what happened."""

import gc
import json
import random
import threading
import time
from contextlib import contextmanager
from functools import cache

import pytest
import torch
import yaml
from safetensors.torch import load_file

from moro_core.config.resolve import resolve
from moro_core.config.sources import from_mapping
from moro_core.engine.drills import Drill
from moro_core.launch.job import Job
from moro_core.launch.session import run_job
from moro_core.model.language_model import LanguageModel
from moro_core.run.commands import Command, StopFlag, send
from moro_core.run.directory import RunDirectory
from moro_core.run.events import Step
from moro_core.run.reader import RunReader

WORDS = ["plum", "pear", "fig", "quince", "apple", "cherry", "lime", "date"]
ENDLESS = {"training.max_steps": 1_000_000, "training.lr_scheduler": "constant", "training.warmup_ratio": 0}

QUICK_STEPS = {"training.gradient_accumulation_steps": 1, "adapter.target_modules": ["v_proj"]}  # for hundreds of them


def text_of(length, seed=0):
    chance = random.Random(seed)
    return " ".join(chance.choices(WORDS, k=length))[: length - 1] + "."


def texts(count, length=24):
    return [{"text": text_of(length + row % 7, seed=row)} for row in range(count)]


def orders(count, seed=0):
    """The words of `texts` in a pattern, for a model that knows those to learn."""
    chance = random.Random(seed)
    return [{"text": "{} and {}, not {} or {}.".format(*chance.choices(WORDS, k=4))} for _ in range(count)]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while True:
        before = time.thread_time()
        if result := condition():
            return result
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02 + min(10 * (time.thread_time() - before), 0.2))  # the cores are for what is waited for


class Record:
    """A run directory, read the way a user's script would read it."""

    def __init__(self, path):
        self.path, self.run = path, RunDirectory(path)
        self._parse = cache(json.JSONDecoder(parse_constant=pytest.fail).decode)

    def events(self, kind=None, /, **fields):
        lines = self.run.events.read_text().split("\n")[:-1] if self.run.events.exists() else []
        wanted = fields | ({"type": kind} if kind else {})
        events = map(self._parse, lines)
        return [dict(event) for event in events if all(event.get(key) == value for key, value in wanted.items())]

    def column(self, kind, field):
        return [event[field] for event in self.events(kind)]

    @property
    def state(self):
        return RunReader(self.run).catch_up()

    @property
    def finished(self):
        return self.events("finished")[-1]

    @property
    def losses(self):
        return self.column("step", "loss")

    @property
    def levels(self):
        return set(self.column("heal", "level"))

    @property
    def ledger(self):
        entries = map(json.loads, self.run.ledger.read_text().splitlines())
        return [entry for entry in entries if entry["type"] == "sample"]

    @property
    def log(self):
        return self.run.log.read_text()

    @property
    def weights(self):
        return {name: each for path in self.run.final.glob("*.safetensors") for name, each in load_file(path).items()}

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in self.run.checkpoints.glob("step-*"))

    def command(self, action, *arguments):
        command = Command(action, list(arguments))
        send(self.run, command)
        return wait_until(lambda: self.events("command", id=command.id))[0]


def change_the_loss(monkeypatch, change):
    """`change` takes the model, the rows of a training micro-batch and their loss, and returns the loss to train on."""
    real = LanguageModel.losses

    def losses(model, rows):
        summed, by_row = real(model, rows)
        return change(model, rows, summed), by_row

    monkeypatch.setattr(LanguageModel, "losses", losses)


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(one.weights, other.weights, rtol=0, atol=tolerance)


def assert_same_training(one, other):
    assert one.finished["status"] == "done", one.log
    assert one.column("step", "step") == other.column("step", "step")
    assert one.losses == pytest.approx(other.losses, abs=1e-4), one.log


def assert_same_gradients(one, other):
    assert_same_training(one, other)
    assert one.column("step", "grad_norm") == pytest.approx(other.column("step", "grad_norm"), rel=1e-3)


class Workshop:
    def __init__(self, folder, model):
        self.folder = folder
        self.settings = {
            "model.name": str(model),
            "dataset.source": str(folder / "data.jsonl"),
            "dataset.validation_ratio": 0,
            "training.device": "cpu",
            "training.precision": "fp32",
            "training.batch_size": 2,
            "training.gradient_accumulation_steps": 2,
            "training.learning_rate": 1e-3,
            "evaluation.max_new_tokens": 8,
        }
        self.write(texts(40))

    def write(self, rows):
        (self.folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def config(self, settings=None):
        tree = {}
        for key, value in (self.settings | {"project.name": "run"} | (settings or {})).items():
            section, name = key.split(".")
            tree.setdefault(section, {})[name] = value
        (self.folder / "moro.yaml").write_text(yaml.safe_dump(tree))
        return self.record()

    def record(self, name="run"):
        return Record(self.folder / "runs" / name)

    def job(self, settings=None, name="run", inject=(), resume="auto"):
        gc.freeze()  # as before each test, since the end of a run thaws the heap
        resolved = resolve(from_mapping(self.settings | (settings or {}), "test"))
        return Job(resolved, self.record(name).run, resume, tuple(map(Drill.parse, inject)))

    def train(self, settings=None, name="run", *, stop_after=None, on_event=None, **options):
        stop = StopFlag()

        def listen(event, _line):
            if on_event:
                on_event(event)
            if isinstance(event, Step) and event.step == stop_after:
                stop.request("by the test")

        run_job(self.job(settings, name, **options), listen, stop)
        return self.record(name)

    @contextmanager
    def running(self, settings=None, **options):
        """A trainer in a thread that has taken its first step."""
        stop, record = StopFlag(), self.record()
        steps_before = len(record.events("step"))
        thread = threading.Thread(target=run_job, args=(self.job(ENDLESS | (settings or {}), **options), None, stop))
        thread.start()
        try:
            wait_until(lambda: len(record.events("step")) > steps_before or not thread.is_alive())
            yield record
        finally:
            stop.request("by the test")
            thread.join()
