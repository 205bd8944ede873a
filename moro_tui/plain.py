"""What `moro-tui` prints when it has no terminal to draw on."""

import time

from moro_core.errors import ExitCode
from moro_core.run.directory import RunDirectory
from moro_core.run.loglines import log_line
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.text import printable


def follow(run: RunDirectory) -> int:
    """Print the run's log lines, from its start until it ends."""
    reader, state = RunReader(run), RunState()
    while True:
        alive = run.has_trainer()
        for event in (event for chunk in reader.new_chunks() for event in chunk):
            state.apply(event)
            if line := log_line(event, state):
                print(line, flush=True)
        if not alive:
            return state.finished.exit_code if state.finished else ExitCode.CRASH
        time.sleep(0.2)


def list_runs() -> int:
    for run in (runs := RunDirectory.all_here()):
        state = RunReader(run).catch_up()
        print(printable(f"{run.path}\t{state.state}\t{state.step}/{state.total_steps}"))
    if not runs:
        print("There is no run here. Start one with --config FILE, or try --demo.")
    return ExitCode.DONE
