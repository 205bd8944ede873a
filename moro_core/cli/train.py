"""`moro train`"""

from collections.abc import Callable
from contextlib import closing

import typer

from moro_core.cli.printer import Printer
from moro_core.cli.shell import exit_at_once
from moro_core.cli.train_options import TrainOptions, with_train_options
from moro_core.launch.job import Job
from moro_core.launch.member import run_under_torchrun, torchruns_layout
from moro_core.launch.session import run_job
from moro_core.run.commands import StopFlag


@with_train_options
def train(options: TrainOptions) -> None:
    """Fine-tune a model, healing the run when it goes wrong. The same command resumes it."""
    raise typer.Exit(train_with_log_lines(options.prepare()))


def train_with_log_lines(make_job: Callable[[], Job]) -> int:
    stop = StopFlag()
    stop.take_signals()
    with closing(Printer()) as printer:
        if not (layout := torchruns_layout()):
            return run_job(make_job(), printer, stop)
        code = run_under_torchrun(make_job(), layout, printer, stop)
    return exit_at_once(code)
