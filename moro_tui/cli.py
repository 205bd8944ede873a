"""The `moro-tui` command."""

import signal
import sys
from typing import Annotated

import typer

from moro_core.cli.shell import new_app, run_app, show_version, stop_on_signals
from moro_core.cli.train import train_with_log_lines
from moro_core.cli.train_options import TrainOptions, with_train_options
from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_tui.link import Link
from moro_tui.trainer_thread import TrainerThread

app = new_app()


@app.callback(invoke_without_command=True)
@with_train_options
def train(
    options: TrainOptions,
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None:
    """Fine-tune a model in a background thread, and watch and steer it on the full screen."""
    if context.invoked_subcommand:
        return
    make_job = options.prepare()
    if not _has_terminal():
        raise typer.Exit(train_with_log_lines(make_job))
    trainer = TrainerThread(make_job)
    stop_on_signals(trainer.stop)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        _show(Link(trainer=trainer))
    finally:
        if trainer.is_alive() and not trainer.stop.reason:
            print("The monitor has failed, but training goes on. Ctrl-C saves and stops.", file=sys.stderr)
        if trainer.is_alive():
            trainer.join()
    print(trainer.closing_line, file=sys.stderr if trainer.failed else sys.stdout)
    raise typer.Exit(trainer.exit_code)


@app.command()
def attach(run: Annotated[str, typer.Argument(help="The run's directory, or its name under ./runs.")]) -> None:
    """Watch and steer a run that another process trains, or look at one that has ended."""
    link = Link(run=RunDirectory.find(run))
    if not _has_terminal():
        raise BadInput(f"The monitor needs a terminal. Try `moro status {run}`.")
    _show(link)


def _has_terminal() -> bool:
    return sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()


def _show(link: Link) -> None:
    from moro_tui.app import MoroApp  # --help need not wait for Textual

    MoroApp(link).run()


def main() -> None:
    run_app(app, "moro-tui")
