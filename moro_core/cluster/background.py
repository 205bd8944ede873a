"""Starting a supervisor that outlives the terminal."""

import subprocess
import sys
import time

import psutil

from moro_core.cluster.worker import hand_over
from moro_core.errors import BadInput
from moro_core.run.heartbeat import last_beat
from moro_core.run.members import Members
from moro_core.training.job import Job


def detach(job: Job) -> int:
    """Returns the supervisor's process id, once its worker has taken the run, or waits for other nodes."""
    run, before = job.run, last_beat(job.run)
    follows = job.layout is not None and (job.layout.most_nodes > 1 or run.has_members())
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        with run.output.open("ab") as output:
            said_before = output.tell()
            supervisor = subprocess.Popen(
                [sys.executable, "-m", "moro_core", "supervisor"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=output,
                start_new_session=True,
            )
    except OSError as error:
        raise BadInput(f"Cannot write to {run.path}: {error.strerror}. Choose another --run-dir.") from None
    hand_over(job, supervisor)
    while (beat := last_beat(run)) is None or (before and beat.pid == before.pid):
        if follows and {each.pid for each in Members(run).workers()} & _children_of(supervisor.pid):
            break
        if supervisor.poll() is not None:
            said = run.output.read_bytes()[said_before:].decode(errors="replace").strip().removeprefix("[ERROR] ")
            raise BadInput(said or f"The supervisor ended at once, with code {supervisor.returncode}.")
        time.sleep(0.05)
    return supervisor.pid


def _children_of(pid: int) -> set[int]:
    return {child.pid for child in psutil.Process(pid).children()}
