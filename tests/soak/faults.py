"""What a soak does to a run, all from outside.

Each fault is a generator. It yields while it waits, so that faults overlap, and returns whether it struck.
"""

import json
import resource
import signal
import subprocess
import time
from contextlib import closing, suppress

import psutil

from moro_core.checkpoints.folder import Checkpoint, Damaged
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.commands import Command, send
from tests.support.disk import fill, free
from tests.support.pty import Pty
from tests.support.warm import MORO

_SQUEEZE_BYTES, _LONGEST_SQUEEZE_SECONDS = 4 << 20, 5
_COMMANDS = (
    "pause",
    "resume",
    "checkpoint",
    "rollback",
    "rollback 7",
    "set healing.spike_factor=4",
    "set training.logging_steps=2",
    "set training.batch_size=1",
    "set nonsense",
    "drain 9",
    "dance",
)
_NO_RAM_IS_FREE = """
import time
from moro_core.device.budget import Reading
ram, until = device.guard.memory._ram, time.monotonic() + {seconds}
def read(*given):
    real = type(ram).read(ram, *given)
    return Reading(real.total_mb, real.total_mb - 1) if time.monotonic() < until else real
ram.read = read
"""
_FAIL_BELOW_A_RUNG = """
import time, torch
memory, rungs, until = device.guard.memory, recipe.checkpointing, time.monotonic() + 8
rungs._long_rows.fewest_tokens = 16  # so that short rows are cut into tiles and chunks too
def check():
    if time.monotonic() > until or rungs.mode == "{rung}" and rungs._model.training:
        vars(memory).pop("check", None)
    elif rungs._model.training and torch.is_grad_enabled():
        torch.empty(2**50)
memory.check = check
"""


def seconds(how_many):
    deadline = time.monotonic() + how_many
    while time.monotonic() < deadline:
        yield


def out_of_memory(soak, chance):
    """The kernel gives a worker less at each step, until its allocator has failed often enough to reach a level."""
    worker, level = (yield from soak.a_worker(chance, at_work=True)), chance.randint(1, 3)
    since, limit, step = len(soak.heard), worker.memory_info().data, None
    try:
        for _ in seconds(_LONGEST_SQUEEZE_SECONDS):
            if any(_has_climbed_to(level, event) for event in soak.heard[since:]):
                break
            if step != soak.state.step:
                step, limit = soak.state.step, min(limit, worker.memory_info().data) - _SQUEEZE_BYTES
                worker.rlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
            yield
    finally:
        worker.rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    yield from seconds(0.3)  # a follower tells of it when its share is done
    return any(isinstance(event, events.Oom) for event in soak.heard[since:])


def _has_climbed_to(level, event):
    if isinstance(event, events.Notice):
        return event.message.startswith("Waiting")  # before a clamp
    return isinstance(event, events.Heal) and not event.foreseen and event.level >= level


def kill(soak, chance):
    (yield from soak.a_worker(chance)).kill()
    return True


def freeze(soak, chance):
    """For a moment, or for good."""
    worker = yield from soak.a_worker(chance)
    worker.suspend()
    if chance.random() < 0.3:
        yield from seconds(chance.uniform(0.2, 2))
        worker.resume()
    return True


def damaged_checkpoint(soak, chance):
    """The newest, and every other time a crash follows that would resume from it."""
    while True:
        *older, newest = Checkpoint.all_in(soak.run.checkpoints) or [None]
        if any(each.certified and _is_intact(each) for each in older) and _is_intact(newest):
            break  # with none to go back to, a rollback is right to give up
        yield from seconds(0.1)
    with suppress(OSError):  # it was pruned, or the disk is full
        damage(chance.choice(sorted(path for path in newest.path.iterdir() if path.stat().st_size)), chance)
        if chance.random() < 0.5:
            yield from kill(soak, chance)
        return True
    return False


def damage(path, chance):
    size = path.stat().st_size
    with path.open("r+b") as file:
        match chance.choice(["cut", "overwrite", "delete"]):
            case "cut":
                file.truncate(chance.randrange(size - 1))
            case "overwrite":
                file.seek(chance.randrange(size - 8))
                file.write(chance.randbytes(8))
            case "delete":
                path.unlink()


def _is_intact(checkpoint):
    with suppress(Damaged):
        return bool(checkpoint.verified())
    return False


def full_disk(soak, chance):
    try:
        for _ in seconds(chance.uniform(1, 6)):
            fill(soak.disk)  # again and again, since pruning gives some back
            yield
    finally:
        free(soak.disk)
    return True


def viewer(soak, chance):
    """A monitor that is quit, loses its terminal, stalls or is killed; and `moro status` beside it."""
    with (
        closing(Pty("attach", soak.run.path)) as terminal,
        subprocess.Popen([MORO, "status", soak.run.path, "--json"], stdout=subprocess.PIPE) as status,
    ):
        while "Heal log" not in terminal.text:
            assert terminal.process.poll() is None, terminal.text
            terminal.read(0)
            yield
        match chance.choice(["quit", "hang up", "stall", "kill"]):
            case "quit":
                terminal.press("q")
            case "hang up":
                terminal.hang_up()
            case "stall":
                yield from seconds(2)
            case "kill":
                terminal.process.kill()
        yield from seconds(0.5)
        report = status.stdout.read()
        assert b"Traceback" not in terminal.output, terminal.text
        assert json.loads(report)["state"] not in {"dead", "crashed", "gave_up"}, report
    return True


def commands(soak, chance):
    """Sent at once. None changes the mathematics, and some are to be refused."""
    burst = [chance.choice(_COMMANDS).split() for _ in range(chance.randint(3, 20))]
    for action, *arguments in burst:
        _send(soak, Command(action, arguments))
    while True:  # a worker that ends takes the commands that it has read with it, and the run comes back paused
        _send(soak, resume := Command("resume"))
        for _ in seconds(5):
            if resume.id in soak.answers and not soak.state.paused_by_command and soak.state.state == "training":
                return True
            yield


def _send(soak, command):
    with suppress(BadInput):  # the run has just ended
        send(soak.run, command)


def nan_in_the_weights(soak, chance):
    """Of one worker, and only once in its life: the second time it would be evicted for good, as it should."""
    worker = yield from soak.a_worker(chance, at_work=True)
    if worker.pid in soak.meddled_with:
        return False
    soak.meddled_with.add(worker.pid)
    return (yield from _meddle(soak, worker, "next(iter(recipe.state.weights.values())).data.fill_(float('nan'))"))


def hungry_neighbour(soak, chance):
    """One worker is told for a while that other processes hold all RAM. A real one would starve the whole machine."""
    worker, since, lasts = (yield from soak.a_worker(chance, at_work=True)), len(soak.heard), chance.uniform(2, 6)
    yield from _meddle(soak, worker, _NO_RAM_IS_FREE.format(seconds=lasts))
    yield from seconds(lasts + 1)
    return any(getattr(event, "kind", None) == "neighbour" for event in soak.heard[since:])


def exact_rung(soak, chance):
    """One worker's allocator fails in every pass until it has climbed to a rung, on which the step then runs."""
    worker, since = (yield from soak.a_worker(chance, at_work=True)), len(soak.heard)
    rung = chance.choice(["offload", "tiles", "chunks"])
    yield from _meddle(soak, worker, _FAIL_BELOW_A_RUNG.format(rung=rung))
    for _ in seconds(_LONGEST_SQUEEZE_SECONDS * 2):
        if any(isinstance(event, events.Heal) and event.rung == rung for event in soak.heard[since:]):
            return True
        yield
    return False


def _meddle(soak, worker, code):
    order = soak.shop.folder / f"meddle-{worker.pid}.py"
    while order.exists() and worker.status() != psutil.STATUS_ZOMBIE:  # another fault's
        yield
    order.write_text(code)
    worker.send_signal(signal.SIGRTMIN)
    while order.exists():
        if worker.status() == psutil.STATUS_ZOMBIE:
            return False
        yield
    return True


def high_learning_rate(soak, chance):
    """It is set during the run, and set back once the run has rolled back for it."""
    since, usual = len(soak.heard), soak.settings["training.learning_rate"]
    yield from _until_answered(soak, "set", f"training.learning_rate={chance.choice([0.3, 1, 10])}")
    for _ in seconds(30):
        if has_rolled_back := any(map(_is_a_real_rollback, soak.heard[since:])):
            break
        yield
    yield from _until_answered(soak, "set", f"training.learning_rate={usual}")
    return has_rolled_back


def _is_a_real_rollback(event):
    return isinstance(event, events.Rollback) and event.cause in {"spike", "nan"} and not event.injected


def exclusion(soak, chance):
    line = chance.choice(soak.lines_to_exclude)
    yield from _until_answered(soak, "exclude", f"data.jsonl:{line}")
    return True


def _until_answered(soak, action, *arguments):
    while True:
        _send(soak, command := Command(action, list(arguments)))
        for _ in seconds(5):
            if command.id in soak.applied:
                return
            yield


# How often each is drawn.
HARMLESS_TO_THE_RESULT = {
    out_of_memory: 6,
    kill: 3,
    freeze: 2,
    damaged_checkpoint: 2,
    full_disk: 2,
    viewer: 2,
    commands: 3,
    hungry_neighbour: 1,
    exact_rung: 2,
}
ALL = {nan_in_the_weights: 1} | HARMLESS_TO_THE_RESULT | {high_learning_rate: 2, exclusion: 1}
