"""Writing the final model, which is never dropped for lack of space."""

import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from moro_core.device.errors import classify
from moro_core.run.faults import Halt
from moro_core.text import first_line
from moro_core.training.surroundings import Surroundings
from moro_core.training.timeline import Timeline

_LONGEST_WAIT_SECONDS = 10
_TRIES_OF_A_FAILING_DISK = 5


def export_patiently(write: Callable[[Path], None], final: Path, timeline: Timeline, around: Surroundings) -> None:
    journal = around.journal
    timeline.store.wait()
    for attempt in count(1):
        try:
            with journal.heartbeat.opaque():
                write(final)
            break
        except Exception as error:  # each library has its own type for a failed write
            is_full, problem = classify(error) == "disk", first_line(error)
            if not is_full and not isinstance(error, OSError) and "I/O" not in problem:
                raise
        if not is_full and attempt >= _TRIES_OF_A_FAILING_DISK:
            raise Halt(f"Cannot write {final}: {problem}. Fix that, and run the same command again.")
        if attempt == 1:
            waiting = "Waiting for space on the disk" if is_full else "Trying again"
            journal.warn(f"The final model cannot be written to {final}: {problem}. {waiting}")
            timeline.store.make_room()
        _wait(min(attempt, _LONGEST_WAIT_SECONDS), around)
    timeline.save()  # in case its write had failed too
    timeline.store.wait()
    journal.inform(f"The model is in {final}")
    while journal.lacks_space:
        _wait(0.1, around)


def _wait(seconds: float, around: Surroundings) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(0.1)
        around.pulse()
