"""`moro train`"""

import os
import sys
from collections.abc import Callable

import typer

from moro_core.cli.shell import stop_on_signals
from moro_core.cli.train_options import TrainOptions, with_train_options
from moro_core.errors import ExitCode
from moro_core.run import events
from moro_core.text import printable
from moro_core.training.inbox import StopFlag
from moro_core.training.job import Job
from moro_core.training.resume import AlreadyFinished
from moro_core.training.session import run_job


@with_train_options
def train(options: TrainOptions) -> None:
    """Fine-tune a model, healing the run when it goes wrong. The same command resumes it."""
    raise typer.Exit(train_with_log_lines(options.prepare()))


def train_with_log_lines(make_job: Callable[[], Job]) -> int:
    stop = StopFlag()
    stop_on_signals(stop)
    try:
        return run_job(make_job(), _print, stop).exit_code
    except AlreadyFinished as finished:
        print(f"[INFO] {printable(str(finished))}")
        return ExitCode.DONE


def _print(event: events.Event, line: str | None) -> None:
    if isinstance(event, events.Loading) and event.total and sys.stdout.isatty():
        print(f"{event.done / event.total:4.0%}", end="\r", flush=True)
    if not line:
        return
    failed = isinstance(event, events.Finished) and event.status in {"crashed", "gave_up"}
    stream = sys.stderr if failed else sys.stdout
    try:
        print(line, file=stream, flush=True)
    except OSError:  # nobody reads any more; train.log has every line
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
