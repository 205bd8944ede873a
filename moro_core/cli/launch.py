"""`moro launch`, and the commands that it starts."""

import shlex
import shutil
import sys
import tempfile
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from moro_core.cli.printer import Printer
from moro_core.cli.shell import exit_at_once, runs_here
from moro_core.cli.train import train_with_log_lines
from moro_core.cli.train_options import TrainOptions, with_train_options
from moro_core.config.layout import Layout
from moro_core.errors import BadInput
from moro_core.heap import here_to_stay
from moro_core.launch.background import detach, detach_script
from moro_core.launch.job import Job
from moro_core.launch.member import run_member
from moro_core.launch.session import check_job
from moro_core.launch.supervisor import supervise
from moro_core.launch.waiting import check_ahead, check_the_order, others_waiting
from moro_core.run.commands import StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import stacks_on_request
from moro_core.text import printable


@with_train_options
def launch(
    options: TrainOptions,
    command: Annotated[
        list[str] | None,
        typer.Argument(metavar="-- COMMAND", help="Your own script, such as: -- python train.py", show_default=False),
    ] = None,
    background: Annotated[bool, typer.Option("--background", help="Detach from the terminal.")] = False,
    after: Annotated[
        str | None, typer.Option(metavar="RUN", help="Start when that run has ended.", autocompletion=runs_here)
    ] = None,
    nproc_per_node: Annotated[int, typer.Option(min=1, max=4096, metavar="N", help="Workers, one for each GPU.")] = 1,
    nnodes: Annotated[str, typer.Option(metavar="MIN:MAX", help="Machines, which share the run directory.")] = "1",
    rdzv_endpoint: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="An address of one of those machines.", show_default=False)
    ] = None,
    spares: Annotated[int, typer.Option(min=0, max=4096, metavar="N", help="Loaded workers that stand by.")] = 0,
    max_restarts: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Restarts without progress. Default: 10.", show_default=False)
    ] = None,
) -> None:
    """Train under a supervisor, on one GPU or many. It restarts a worker that dies or hangs."""
    layout = Layout.parse(nproc_per_node, nnodes, rdzv_endpoint, spares)
    if max_restarts is not None:
        options = replace(options, assignments=[*(options.assignments or ()), f"cluster.max_restarts={max_restarts}"])
    earlier = "" if after is None else str(RunDirectory.find(after).path.resolve())
    if command:
        if layout != Layout(1):
            raise BadInput("A script runs as one process. For several, launch torchrun: moro launch -- torchrun ...")
        _launch_a_script(replace(options.for_a_script(command), after=earlier), background)
        return
    job = replace(options.prepare()(), layout=None if layout == Layout(1) else layout, after=earlier)
    if job.after:
        check_the_order(job)
    with closing(Printer()) as printer:
        check_job(job, printer)
        if job.after:
            check_ahead(job)
            for other in others_waiting(job):
                both = f"{other.path} waits for that run too, so both will start at once"
                printer.say(printable(f"[WARN] {both}. To take turns, cancel this one, and queue it after that."))
    if not background:
        raise typer.Exit(_supervise(job))
    print(background_hints(job, detach(job)))


def _launch_a_script(job: Job, background: bool) -> None:
    if not shutil.which(job.script[0]):
        raise BadInput(f"{job.script[0]} is not a command. Write it as in a shell: moro launch -- python train.py")
    job = replace(job, launch=uuid.uuid4().hex[:12], links=tempfile.mkdtemp(prefix="moro-"))
    if job.after:
        print(printable(f"The script starts when {job.after} has ended. To cancel that, end its supervisor."))
    if not background:
        raise typer.Exit(_supervise(job))
    pid, run, output = detach_script(job)
    still_loads = f"Started in the background, under supervisor {pid}. The script's output will name its run directory."
    print(background_hints(replace(job, run=run), pid) if run else still_loads)
    print(printable(f"  Output: tail -f {shlex.quote(str(output))}"))


def background_hints(job: Job, pid: int) -> str:
    run = shlex.quote(str(job.run.path))
    doing, stop = (f"Queued after {job.after}", "Cancel:") if job.after else ("Training in the background", "Stop:  ")
    return printable(
        f"{doing}, under supervisor {pid}.\n"
        f"  Watch:  moro-tui attach {run}\n"
        f"  Log:    tail -f {shlex.quote(str(job.run.log))}\n"
        f"  {stop} moro ctl {run} stop"
    )


def supervisor() -> None:
    raise typer.Exit(_supervise(Job.decode(sys.stdin.buffer.read())))


def worker(standby: bool = False) -> None:
    if standby:
        with here_to_stay():
            from moro_core.launch.startup import import_ahead

            import_ahead()
    if not (given := sys.stdin.buffer.read()):  # the supervisor has gone
        return
    job = Job.decode(given)
    with stacks_on_request(job.run, and_on_a_crash=True):
        if not job.layout:
            raise typer.Exit(train_with_log_lines(lambda: job))
        stop = StopFlag()
        stop.take_signals()
        exit_at_once(run_member(job, job.layout, None, stop))


def store(run: Path, address: str, port: int, listener: int) -> None:
    with here_to_stay():
        from moro_core.distributed.rendezvous import serve_store

    serve_store(RunDirectory(run), address, port, listener)


def _supervise(job: Job) -> int:
    stop = StopFlag()
    stop.take_signals()
    with closing(Printer()) as printer:
        return supervise(job, printer, stop)
