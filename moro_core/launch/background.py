"""Starting a supervisor that outlives the terminal."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from moro_core.errors import BadInput
from moro_core.launch.job import Job
from moro_core.launch.process import MORO, hand_over
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import last_beat
from moro_core.run.members import Members
from moro_core.run.supervision import Supervision

_SECONDS_FOR_A_SCRIPT_TO_LOAD = 30


def detach(job: Job) -> int:
    """Start a supervisor, and return its process id once its worker has taken the run or waits for other nodes."""
    run, before = job.run, last_beat(job.run)
    follows = job.layout is not None and (job.layout.most_nodes > 1 or run.has_members())
    supervisor, said_before = _start(job, run.output)
    while (beat := last_beat(run)) is None or (before and beat.pid == before.pid):
        if follows and {each.pid for each in Members(run).workers()} & _children_of(supervisor.pid):
            break
        _raise_if_ended(supervisor, run.output, said_before)
        time.sleep(0.05)
    return supervisor.pid


def detach_script(job: Job) -> tuple[int, RunDirectory | None, Path]:
    """Start a script's supervisor. Return its process id, the run if that is opened soon, and the output's file."""
    output = job.run.output if job.run.path.is_absolute() else Path(f"moro-launch-{job.launch}.log").absolute()
    supervisor, said_before = _start(job, output)
    deadline = time.monotonic() + (0 if job.after else _SECONDS_FOR_A_SCRIPT_TO_LOAD)
    while not (run := Supervision(job.links).run) and time.monotonic() < deadline and supervisor.poll() != 0:
        _raise_if_ended(supervisor, output, said_before)
        time.sleep(0.05)
    if run and not run.output.exists():
        with suppress(OSError):
            output = output.rename(run.output)
    return supervisor.pid, run, output


def _start(job: Job, output: Path) -> tuple[subprocess.Popen[bytes], int]:
    """Start a supervisor in a session of its own, and return it with the size that `output` had before."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with output.open("ab") as file:
            said_before = file.tell()
            supervisor = subprocess.Popen(
                [*MORO, "supervisor"],
                stdin=subprocess.PIPE,
                stdout=file if job.script else subprocess.DEVNULL,
                stderr=file,
                start_new_session=True,
            )
    except OSError as error:
        raise BadInput(f"Cannot write to {output.parent}: {error.strerror}. Choose another --run-dir.") from None
    hand_over(job, supervisor)
    return supervisor, said_before


def _raise_if_ended(supervisor: subprocess.Popen[bytes], output: Path, said_before: int) -> None:
    if supervisor.poll() is not None:
        said = output.read_bytes()[said_before:].decode(errors="replace").strip().removeprefix("[ERROR] ")
        raise BadInput(said or f"The supervisor ended at once, with code {supervisor.returncode}.")


def _children_of(pid: int) -> set[int]:
    return {child.pid for child in psutil.Process(pid).children()}
