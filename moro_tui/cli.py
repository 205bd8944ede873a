"""The `moro-tui` command."""

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from moro_core.cli.shell import Run, new_app, run_app, run_argument, show_version
from moro_core.cli.train_options import TrainOptions, with_train_options
from moro_core.errors import BadInput, ExitCode
from moro_core.heap import here_to_stay
from moro_core.run.commands import StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.text import printable
from moro_tui.link import Link
from moro_tui.plain import follow, list_runs
from moro_tui.replay import Replay
from moro_tui.terminal import Terminal
from moro_tui.trainer_thread import TrainerThread

if TYPE_CHECKING:
    from moro_tui.app import MoroApp

_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at the default of 700, collections take a tenth of the start-up
app = new_app()
Ascii = Annotated[bool, typer.Option("--ascii", help="Draw without Unicode. Automatic outside a UTF-8 locale.")]


@app.callback(invoke_without_command=True)
@with_train_options
def train(
    options: TrainOptions,
    context: typer.Context,
    supervised: Annotated[bool, typer.Option("--supervised", help="Train in the background, and attach.")] = False,
    ascii_only: Ascii = False,
    version: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None:
    """Fine-tune a model in a background thread, and watch and steer it. With no config, list the runs."""
    context.obj = ascii_only
    if context.invoked_subcommand:
        return
    if options.names_nothing and not supervised:
        _watch(None, ascii_only)
    elif supervised:
        from moro_tui.handover import start_in_background  # the first frame waits for no import that it can do without

        start_in_background(job := options.prepare()())
        _watch(Link(job.run, owns_run=True), ascii_only)
    elif _has_terminal():
        raise typer.Exit(_train(TrainerThread(options.prepare()), ascii_only))
    else:
        from moro_core.cli.train import train_with_log_lines

        raise typer.Exit(train_with_log_lines(options.prepare()))


@app.command()
def attach(
    context: typer.Context,
    run: Annotated[str | None, run_argument("Default: the latest here.")] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Watch without steering.")] = False,
    ascii_only: Ascii = False,
    job: Annotated[int | None, typer.Option(hidden=True)] = None,
    leave: Annotated[bool, typer.Option("--leave", hidden=True)] = False,
) -> None:
    """Watch and steer any run, live or ended."""
    if job is not None:
        from moro_core.cli.launch import background_hints
        from moro_core.launch.background import detach
        from moro_tui.handover import inherited_job

        inherited = inherited_job(job)
        supervisor = detach(inherited)
        if leave or not _has_terminal():
            print(background_hints(inherited, supervisor))
            return
    directory = RunDirectory.find(run) if run else next(iter(RunDirectory.all_here()), None)
    if directory is None:
        raise BadInput("There is no run here. Name a run's directory, or start one with `moro-tui --demo`.")
    _watch(Link(directory, read_only=read_only, owns_run=job is not None), ascii_only or context.obj)


@app.command()
def replay(context: typer.Context, run: Run, ascii_only: Ascii = False) -> None:
    """Play a run back."""
    _watch(Replay(RunDirectory.find(run)), ascii_only or context.obj)


def _has_terminal() -> bool:
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


def _watch(link: Link | None, ascii_only: bool) -> None:
    if not _has_terminal():
        raise typer.Exit(follow(link.run) if link and link.run else list_runs())
    leave = StopFlag()
    leave.take_signals()
    shown = _show(link, ascii_only, leave)
    if link and link.owns_run and link.state.finished:
        raise typer.Exit(link.state.finished.exit_code)
    if link and link.owns_run and link.run and not link.state.ended and not link.stopping:
        with suppress(OSError):
            print(f"Training goes on. Come back with: moro-tui attach {link.run.path}")
    raise typer.Exit(shown.return_code or 0)


def _train(trainer: TrainerThread, ascii_only: bool) -> int:
    trainer.stop.take_signals()
    link = Link(trainer=trainer)
    shown = _show(link, ascii_only, StopFlag())
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if trainer.ident is None and not shown.return_code:  # the terminal went before the first frame
        trainer.start()
    if shown.return_code and trainer.is_alive():
        print("Training goes on. Ctrl-C saves and stops.", file=sys.stderr)
    while trainer.is_alive() and not trainer.is_hung():
        trainer.join(0.2)

    is_leaving = trainer.stop.hands_over
    after_fault = trainer.needs_a_new_process() and (is_leaving or not trainer.stop.reason)
    hands_over = after_fault or link.wants_resume or (is_leaving and trainer.exit_code == ExitCode.STOPPED)
    if hands_over and (job := trainer.job_to_hand_over(after_fault=after_fault)):
        from moro_tui.handover import replace_this_process

        replace_this_process(job, ascii_only=ascii_only, leaves=is_leaving)
    with suppress(OSError):
        if trainer.is_alive():
            print("The trainer hangs, and could not save. The same command resumes.", file=sys.stderr, flush=True)
        else:
            print(trainer.closing_line, file=sys.stderr if trainer.failed else sys.stdout, flush=True)
    if trainer.is_alive():
        os._exit(ExitCode.STOPPED)  # a normal exit would wait for the thread
    return trainer.exit_code


def _show(link: Link | None, ascii_only: bool, leave: StopFlag) -> "MoroApp":
    with here_to_stay():
        from moro_tui.app import MoroApp  # --help need not wait for Textual
        from moro_tui.filters import locale_has_unicode

    terminal = Terminal()
    with terminal.reserved():
        shown = MoroApp(link, terminal=terminal, leave=leave, ascii_only=ascii_only or not locale_has_unicode())
        shown.run()
    if shown.return_code and not terminal.is_gone:
        print(printable(f"{terminal.last_output()}[ERROR] The monitor has failed."), file=sys.stderr)
    return shown


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    run_app(app, "moro-tui")
