"""How both commands behave in a shell: their flags, their errors and their signals."""

import json
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import msgspec
import typer

from moro_core.errors import AlreadyFinished, BadInput, ExitCode
from moro_core.run.directory import RunDirectory
from moro_core.text import printable
from moro_core.version import __version__

if TYPE_CHECKING:
    from rich.console import Console


def runs_here() -> list[str]:
    return [run.path.name if run.path.parent == Path("runs") else str(run.path) for run in RunDirectory.all_here()]


def first_halves(names: Iterable[str], typed: str, joint: str, second_half: str) -> list[str]:
    """Return completions for a word such as KEY=VALUE.

    A shell ends a lone match with a space, so that one gets a second.
    """
    matches = [name + joint for name in names if name.startswith(typed)]
    return [*matches, matches[0] + second_half] if len(matches) == 1 else matches


def run_argument(more: str = "") -> Any:
    return typer.Argument(help=f"The run's directory, or its name under ./runs. {more}", autocompletion=runs_here)


Run = Annotated[str, run_argument()]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def new_app(**options: Any) -> typer.Typer:
    context = {"help_option_names": ["-h", "--help"], "token_normalize_func": lambda name: name.replace("_", "-")}
    return typer.Typer(rich_markup_mode=None, pretty_exceptions_enable=False, context_settings=context, **options)


def run_app(app: typer.Typer, name: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")  # a terminal that is not UTF-8 must not cost a line
    try:
        app(prog_name=name)
    except AlreadyFinished as finished:
        print(f"[INFO] {printable(str(finished))}")
        sys.exit(ExitCode.DONE)
    except BadInput as problem:
        print(f"[ERROR] {printable(str(problem))}", file=sys.stderr)
        sys.exit(ExitCode.BAD_INPUT)


def exit_at_once(code: int) -> NoReturn:
    """Exit without cleaning up, since torch would wait for transfers to workers that are gone."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


def print_json(report: object) -> None:
    print(json.dumps(msgspec.to_builtins(report)))


def report_console() -> "Console":
    """Return a console that prints text as it is, and leaves long lines to the terminal."""
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


def show_version(wanted: bool) -> None:
    if wanted:
        print(f"moro {__version__}")
        raise typer.Exit
