"""Writing the last and the best model, which are never dropped for lack of space."""

import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from moro_core.device.errors import classify
from moro_core.files import remove_folder
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt
from moro_core.run.verdict import best_step
from moro_core.text import first_line
from moro_core.training.surroundings import Surroundings
from moro_core.training.timeline import Timeline
from moro_core.training.weights import move_towards

_LONGEST_WAIT_SECONDS = 10
_TRIES_OF_A_FAILING_DISK = 5


def write_models(
    write: Callable[[Path, int], None], run: RunDirectory, timeline: Timeline, around: Surroundings
) -> None:
    """Write `final/`, and `best/` if an earlier step validated better. That leaves the best weights in the model."""
    journal, last = around.journal, around.journal.state.step
    timeline.store.wait()
    _write_patiently(lambda: write(run.final, last), "final", run, timeline, around)
    timeline.save()  # in case its write had failed too
    timeline.store.wait()
    journal.inform(f"The model is in {run.final}")
    best = best_step(journal.state)
    if best is not None and best != last and (checkpoint := timeline.store.intact(best)):
        with journal.heartbeat.opaque():
            move_towards(timeline.learner, checkpoint, keep=0)
        _write_patiently(lambda: write(run.best, best), "best", run, timeline, around)
        journal.inform(f"The model of step {best}, whose held-out loss was the lowest, is in {run.best}")
    else:
        remove_folder(run.best)  # from before the run was made longer
    while journal.lacks_space:
        _wait(0.1, around)


def _write_patiently(
    write: Callable[[], None], name: str, run: RunDirectory, timeline: Timeline, around: Surroundings
) -> None:
    for attempt in count(1):
        try:
            with around.journal.heartbeat.opaque():
                write()
            return
        except Exception as error:  # each library has its own type for a failed write
            is_full, problem = classify(error) == "disk", first_line(error)
            if not is_full and not isinstance(error, OSError) and "I/O" not in problem:
                raise
        if not is_full and attempt >= _TRIES_OF_A_FAILING_DISK:
            raise Halt(f"Cannot write {run.path / name}: {problem}. Fix that, and run the same command again.")
        if attempt == 1:
            waiting = "Waiting for space on the disk" if is_full else "Trying again"
            around.journal.warn(f"The {name} model cannot be written to {run.path / name}: {problem}. {waiting}")
            timeline.store.make_room()
        _wait(min(attempt, _LONGEST_WAIT_SECONDS), around)


def _wait(seconds: float, around: Surroundings) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.1)
        around.pulse()
