"""One supervised run that meets random faults, and the checks of how it ended.

The seed fixes the faults and the steps at which they are due. Where in a step each strikes is up to the machine.
"""

import os
import random
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

import psutil
import torch

from moro_core.run import events
from moro_core.run.heartbeat import STACKS_SIGNAL
from moro_core.run.members import Members
from moro_core.run.reader import RunReader
from tests.soak import faults
from tests.support import warm
from tests.support.cluster import Cluster
from tests.support.disk import small_disk
from tests.support.models import byte_tokenizer, trained_model, write_model
from tests.support.preferences import pairs
from tests.support.workshop import Record, Workshop, text_of

ROWS, BATCH, STEPS_FOR_A_FAULT = 118, 6, 20
STEPS_OF_AN_EPOCH = -(-ROWS // BATCH)
_POISON, _POISONED_ROWS = "~", (17, 71)
_LONGEST_STANDSTILL_SECONDS = 180
_ROUNDING = 2e-5


class Form(NamedTuple):
    workers: int
    settings: dict
    is_harmless: bool = True  # or its faults change the result, which then differs from a calm run's


FORMS = {
    # At 2e-4 this model amplifies rounding: two calm runs that differ only in their split drift 1e-3 apart.
    "same-losses": Form(1, {"training.learning_rate": 2e-5}),
    "everything": Form(3, {"training.learning_rate": 2e-4}, is_harmless=False),
    "preference": Form(1, {"training.learning_rate": 2e-6, "training.objective": "dpo"}),
    "sharded": Form(2, {"training.learning_rate": 2e-6, "adapter.type": "none", "cluster.sharding": "full"}),
}


class Soak:
    def __init__(self, folder, seed, count, form="same-losses", *, cold=False):
        self._chance, self._form = random.Random(seed), FORMS[form]
        self._everything = everything = not self._form.is_harmless
        self.shop = Workshop(folder, _write_model(folder / "model", is_poisoned=everything))
        self._texts = [text_of(self._chance.randint(20, 90), row) for row in range(ROWS)]
        for row in _POISONED_ROWS if everything else ():
            self._texts[row] += _POISON
        self.shop.write(pairs(ROWS, 20) if form == "preference" else ({"text": text} for text in self._texts))
        self.lines_to_exclude = range(3, ROWS, 10)
        self.epochs = -(-(count + 4) * STEPS_FOR_A_FAULT // STEPS_OF_AN_EPOCH)
        self._plan = self._draw(count)
        self.heard, self.answers, self.meddled_with, self.struck = [], Counter(), set(), Counter()
        self._cluster, self.applied = Cluster(self.shop, cold=cold), set()
        self._cluster.settings = self.settings = self._form.settings | {
            "training.epochs": self.epochs,
            "training.batch_size": BATCH,
            "training.gradient_accumulation_steps": 1,
            "training.save_steps": 10,
            "training.keep_checkpoints": 5,
            "healing.lr_backoff": 0.98,
            "memory.safety_margin_mb": 0,
            "cluster.heartbeat_timeout": 4,
        }

    def __enter__(self):
        with ExitStack() as held:
            self.disk = held.enter_context(small_disk(self.shop.folder / "disk", 64))
            held.callback(self._cluster.end)
            self._held = held.pop_all()
        warm.run(warm.MORO, "--version")  # the first takes long, and would hold up all faults until they came at once
        self.record = Record(self.disk / "run")
        self.run, self._reader = self.record.run, RunReader(self.record.run)
        return self

    def __exit__(self, *_):
        self._held.close()

    @property
    def state(self):
        return self._reader.state

    def rage(self):
        """Until the run has ended."""
        self._supervisor = self._cluster.launch("--run-dir", self.run.path, *self._flags())
        under_way, furthest, moved_at = {}, 0, time.monotonic()
        while self._supervisor.poll() is None:
            self._listen()
            if self.state.step > furthest:
                furthest, moved_at = self.state.step, time.monotonic()
            assert time.monotonic() - moved_at < _LONGEST_STANDSTILL_SECONDS, self._ending + self._stacks()
            for due in [each for each in self._plan if each[0] <= furthest < self.state.total_steps]:
                if (fault := due[1]) not in under_way:
                    self._plan.remove(due)
                    under_way[fault] = fault(self, random.Random(due[2]))
            under_way = {fault: course for fault, course in under_way.items() if self._goes_on(fault, course)}
            time.sleep(0.02)
        for course in under_way.values():
            with suppress(psutil.NoSuchProcess), closing(course):
                pass
        self._listen()
        self.struck.update(kind for kind, _ in self.state.drills_fired)

    def a_worker(self, chance, *, at_work=False):
        """Waits for one. Unless it is to be `at_work`, it may still be loading."""
        while True:
            ready = {each.pid for each in self.state.workers if each.state == "training"} or {self.state.writer[1]}
            known = {each.pid for each in Members(self.run).workers()} | {self.state.writer[1]}
            workers = [each for each in psutil.Process(self._supervisor.pid).children() if each.pid in known]
            if at_work:
                workers = [each for each in workers if each.pid in ready and self.state.state == "training"]
            if workers:
                return chance.choice(workers)
            yield

    def check(self):
        """Returns the largest difference from a calm run's losses, where they are to be the same."""
        record, state = self.record, self.record.state
        assert (self._supervisor.returncode, record.column("finished", "status")) == (0, ["done"]), self._ending
        assert list(state.curve.steps) == list(range(1, self.epochs * STEPS_OF_AN_EPOCH + 1))
        assert max(self.answers.values(), default=1) == 1
        assert all(weight.isfinite().all() for weight in record.weights.values())
        if self._everything:
            self._account_for_every_sample()
            return None
        assert not state.data_loss.entries, self._ending
        calm = self.shop.train(self._cluster.settings, "calm").state.curve
        assert state.curve.tokens == calm.tokens
        assert _target_tokens(record) == _target_tokens(self.shop.record("calm"))
        difference = max(abs(one - other) for one, other in zip(state.curve.losses, calm.losses, strict=True))
        assert difference < _ROUNDING, f"a loss is {difference:.1e} from the calm run's"
        return difference

    def _account_for_every_sample(self):
        """In each epoch, the targets that were trained and those of the ledger's skips are all that the data has."""
        targets = _target_tokens(self.record)
        state = self.record.state
        skips = [entry for entry in state.data_loss.entries if entry.action == "skip" and entry.tokens_dropped]
        in_the_ledger = {(each["step"], each["line"]) for each in self.record.ledger}
        for skip in skips:
            assert skip.line in self.lines_to_exclude if skip.is_excluded else _POISON in self._texts[skip.line - 1]
            assert (skip.step, skip.line) in in_the_ledger
            targets[skip.step] += len(self._texts[skip.line - 1])
        for epoch in range(self.epochs):
            steps = range(epoch * STEPS_OF_AN_EPOCH + 1, (epoch + 1) * STEPS_OF_AN_EPOCH + 1)
            assert sum(targets[step] for step in steps) == sum(map(len, self._texts)), f"epoch {epoch + 1}"
        lines = {row + 1 for row in _POISONED_ROWS} | {each.line for each in state.exclusions.values()}
        assert self.record.finished["samples_skipped"] == len(lines)

    def _draw(self, count):
        """The step, the fault and its own seed. The first faults are one of each kind."""
        weights = faults.ALL if self._everything else faults.HARMLESS_TO_THE_RESULT
        kinds = [*weights, *self._chance.choices(list(weights), list(weights.values()), k=count)][:count]
        steps = self._chance.sample(range(STEPS_FOR_A_FAULT, (count + 1) * STEPS_FOR_A_FAULT), count)
        return sorted((step, kind, self._chance.random()) for step, kind in zip(steps, kinds, strict=True))

    def _flags(self):
        workers = ["--nproc-per-node", self._form.workers]
        if not self._everything:
            return workers
        steps = range(2 * STEPS_FOR_A_FAULT, (self.epochs - 1) * STEPS_OF_AN_EPOCH, 5 * STEPS_FOR_A_FAULT)
        drills = [f"{('nan', 'spike')[n % 2]}@{step + self._chance.randrange(20)}" for n, step in enumerate(steps)]
        return [*workers, *(f"--inject={drill}" for drill in drills)]

    def _listen(self):
        for event in self._reader.new_events():
            self.heard.append(event)
            if isinstance(event, events.Answer):
                self.answers[event.id] += 1
                if event.status == "applied":
                    self.applied.add(event.id)

    def _goes_on(self, fault, course):
        try:
            next(course)
        except StopIteration as end:
            self.struck[fault.__name__] += end.value
        except psutil.NoSuchProcess:  # another fault got there first
            pass
        else:
            return True
        return False

    def _stacks(self):
        for worker in Members(self.run).workers():
            os.kill(worker.pid, STACKS_SIGNAL)
            time.sleep(0.5)
        return self.run.stacks.read_text()[-20000:]

    @property
    def _ending(self):
        return self._cluster.output(self._supervisor)[-6000:]


def _target_tokens(record):
    """By step, as each was last trained."""
    return Counter({each["step"]: each["target_tokens"] for each in record.events("step")})


def _write_model(folder, *, is_poisoned):
    """Wide enough that a step needs megabytes. With poison, one character makes a row's loss NaN."""
    shape = {"intermediate_size": 1024, "num_hidden_layers": 3}
    if not is_poisoned:
        return write_model(folder, **shape)
    model = trained_model([text_of(60, row) for row in range(200)], **shape)  # so that a high learning rate does harm
    model.get_input_embeddings().weight.data[byte_tokenizer().encode(_POISON)] = torch.nan
    return write_model(folder, model)
