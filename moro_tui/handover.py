"""Giving a run to a supervisor in the background."""

import faulthandler
import os
import signal
import socket
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from moro_core.cli.train_options import TrainOptions
from moro_core.config.layout import Layout
from moro_core.config.template import as_yaml
from moro_core.errors import BadInput
from moro_core.launch.background import detach
from moro_core.launch.job import Job
from moro_core.launch.session import check_job
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader

_KILL_TIMEOUT_SECONDS = 30


def replace_this_process(job: Job, *, ascii_only: bool, leaves: bool) -> NoReturn:
    """Replace this process, which alone ends a hung thread, and frees the run's lock and the GPU for a new worker."""
    if job.restarted:
        with suppress(OSError), job.run.stacks.open("a") as stacks:
            faulthandler.dump_traceback(stacks)
    descriptor = os.memfd_create("job", 0)  # not on a disk, since it holds secrets
    os.pwrite(descriptor, job.encode(), 0)
    arguments = ["attach", str(job.run.path), "--job", str(descriptor)]
    if ascii_only:
        arguments.append("--ascii")
    if leaves:
        arguments.append("--leave")
    os.execv(sys.executable, [sys.executable, "-m", "moro_tui", *arguments])


def inherited_job(descriptor: int) -> Job:
    with os.fdopen(descriptor, "rb") as file:
        return Job.decode(file.read())


def resume_in_background(run: RunDirectory, exclude: Collection[str] = ()) -> None:
    """Resume a run under a supervisor, with its own settings. A trainer that hangs is killed first."""
    state = RunReader(run).catch_up()
    if state.script:
        raise BadInput(f"{state.script} trains this run. Start that again to resume it.")
    assignments = [f"dataset.exclude={as_yaml(sorted({*state.excluded_rows, *exclude}))}"] if exclude else []
    job = TrainOptions(run_dir=run.path, assignments=assignments).prepare()()
    host, pid = state.writer
    if state.state == "hung" and state.started:
        if host != socket.gethostname():
            raise BadInput(f"The trainer runs on {host}. Resume the run there.")
        try:
            os.kill(pid, signal.SIGKILL)
        except OSError as error:
            raise BadInput(f"Cannot kill the trainer, process {pid}: {error.strerror}.") from None
        if state.started.supervisor_pid:
            return  # it starts the next
        deadline = time.monotonic() + _KILL_TIMEOUT_SECONDS
        while run.has_trainer() and time.monotonic() < deadline:
            time.sleep(0.1)
    if layout := state.layout:
        if layout["most_nodes"] > 1:
            raise BadInput("The run was on several machines. Launch it again on each of them.")
        job = replace(job, layout=Layout(layout["per_node"], spares=layout["spares"]))
    start_in_background(job)


def start_in_background(job: Job) -> None:
    check_job(job)
    detach(job)
