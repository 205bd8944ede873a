"""Today's public interface, one line for each name. `python -m tests.releases.interface` adds new ones to the list."""

import inspect
from dataclasses import fields
from pathlib import Path
from typing import get_args

import msgspec
import typer

import moro_core
from moro_core.cli.app import app
from moro_core.config.settings import known_keys
from moro_core.config.sources import SECTIONS
from moro_core.engine.drills import KINDS
from moro_core.errors import ExitCode
from moro_core.integrations.options import HealingOptions
from moro_core.run import events
from moro_core.run.commands import ACTIONS
from moro_core.run.state import Activity
from moro_tui import actions
from moro_tui import cli as tui_cli

RELEASED = Path(__file__).with_name("interface.txt")


def released():
    return set(RELEASED.read_text().splitlines())


def current():
    return {
        *_python(),
        *_command_line("moro", typer.main.get_command(app)),
        *_command_line("moro-tui", typer.main.get_command(tui_cli.app)),
        *(f"ctl {action}" for action in ACTIONS),
        *(f"drill {kind}" for kind in KINDS),
        *(f"exit {code.name} {code.value}" for code in ExitCode if code not in {ExitCode.RESTART, ExitCode.RETIRED}),
        *(f"key {name}" for name in actions.BY_NAME),
        *(f"setting {key}" for key in known_keys() if key not in SECTIONS),
        *_parts("state", msgspec.inspect.type_info(Activity)),
        *(line for kind in map(msgspec.inspect.type_info, get_args(events.AnyEvent)) for line in _event(kind)),
    }


def _python():
    for name in moro_core.__all__:
        yield f"python {name}"
        if inspect.isclass(value := getattr(moro_core, name)):
            yield from (f"python {name} {field.name}" for field in fields(value))
        elif callable(value):
            for place, each in enumerate(inspect.signature(value).parameters.values(), 1):
                names = HealingOptions.__annotations__ if each.kind == each.VAR_KEYWORD else [each.name]
                position = f"#{place} " * (each.kind == each.POSITIONAL_OR_KEYWORD)
                yield from (f"python {name} {position}{argument}" for argument in names)


def _command_line(words, command):
    yield f"command {words}"
    for each in command.params:
        if each.param_type_name == "option" and not each.hidden:
            yield from (f"flag {words} {flag}" for flag in (*each.opts, *each.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _command_line(f"{words} {name}", inner)


def _event(kind):
    yield f"event {kind.tag}"
    yield from _parts(f"event {kind.tag}", kind)


def _parts(path, kind):
    match kind:
        case msgspec.inspect.StructType():
            for field in kind.fields:
                yield f"{path} {field.name}"
                yield from _parts(f"{path} {field.name}", field.type)
        case msgspec.inspect.LiteralType():
            yield from (f"{path} = {value}" for value in kind.values)
        case msgspec.inspect.UnionType():
            yield from (line for each in kind.types for line in _parts(path, each))
        case msgspec.inspect.ListType():
            yield from _parts(path, kind.item_type)


if __name__ == "__main__":
    RELEASED.write_text("".join(f"{line}\n" for line in sorted(released() | current())))
