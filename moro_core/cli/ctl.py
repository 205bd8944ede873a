"""`moro ctl`"""

import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from moro_core.cli.shell import Run, first_halves
from moro_core.config.changes import LIVE_KEYS
from moro_core.errors import BadInput, ExitCode
from moro_core.run import events
from moro_core.run.commands import ACTIONS, Command, send
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import last_beat
from moro_core.run.reader import RunReader
from moro_core.text import did_you_mean, printable

_POLL_SECONDS = 0.05
_SECONDS_TO_READ_THE_MAILBOX = 60
_SAY_WAITING_AFTER_SECONDS = 3


def _keys_to_set(context: typer.Context, incomplete: str) -> list[str]:
    return first_halves(LIVE_KEYS, incomplete, "=", "VALUE") if context.params.get("action") == "set" else []


def ctl(
    run: Run,
    action: Annotated[str, typer.Argument(help=f"One of: {', '.join(ACTIONS)}.", autocompletion=lambda: ACTIONS)],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            help="rollback: a step. set: KEY=VALUE. exclude: FILE:LINE. drain: a rank.", autocompletion=_keys_to_set
        ),
    ] = None,
    roll_back: Annotated[
        bool, typer.Option("--roll-back", help="With exclude: also go back to before the rows were first trained.")
    ] = False,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for the answer.")] = 600,
) -> None:
    """Send a command to a running trainer, and print its answer."""
    if action not in ACTIONS:
        raise BadInput(f"{action} is not a command.{did_you_mean(action, ACTIONS)} They are: {', '.join(ACTIONS)}.")
    if action not in {"set", "exclude"} and (extra := (arguments or [])[1 if action in {"rollback", "drain"} else 0 :]):
        raise BadInput(f"{action} does not take {extra[0]}. Leave it out.")
    if roll_back and action != "exclude":
        raise BadInput("--roll-back goes with exclude. To roll back alone: moro ctl RUN rollback [STEP]")
    if any("://" in each or (action != "exclude" and each.lstrip().startswith("notify")) for each in arguments or ()):
        raise BadInput("notify.urls cannot change during a run, and a URL is never sent through the run directory.")
    reader, command = RunReader(RunDirectory.find(run)), Command(action, arguments or [])
    if action == "exclude":
        command.arguments = list(map(_as_the_trainer_finds_it, command.arguments))
        command.back_to = (
            _agreed_target(reader.run, command.arguments) if roll_back and reader.run.has_trainer() else None
        )
    reader.skip_history()
    send(reader.run, command)
    answer = _await_answer(reader, command, timeout)
    if answer.status == "refused":
        raise BadInput(f"Refused {action}: {answer.message}")
    print(printable(answer.message))


def _as_the_trainer_finds_it(place: str) -> str:
    """Make a path through folders absolute if it exists here, since the trainer may work in another directory."""
    folder, name = os.path.split(place)
    return str(Path(folder).resolve() / name) if folder and Path(folder).is_dir() else place


def _agreed_target(run: RunDirectory, places: list[str]) -> int | None:
    """Show the price of going back to before some rows were trained. On a terminal, ask whether to pay it."""
    from moro_core.data.places import trained_samples_at
    from moro_core.run.rollbacks import before_they_were_trained, price_of_a_rollback
    from moro_core.run.sample_losses import read_records, sources_of

    records = read_records(run, 1, (state := RunReader(run).catch_up()).step)
    samples = trained_samples_at(places, records, sources_of(run).files)
    if (target := before_they_were_trained(run, state, records, samples)) is None:
        print("No step has trained them, so there is nothing to roll back.", file=sys.stderr)
        return None
    print(price_of_a_rollback(state, target), file=sys.stderr)
    if sys.stdin and sys.stdin.isatty():
        typer.confirm("Exclude and roll back?", abort=True, err=True)
    return target


def _await_answer(reader: RunReader, command: Command, timeout: float) -> events.Answer:
    began, said_so = time.monotonic(), False
    deadline, writer = began + timeout, beat.pid if (beat := last_beat(reader.run)) else None
    while (now := time.monotonic()) < deadline:
        alive = reader.run.has_trainer()
        for event in reader.new_events():
            if isinstance(event, events.Answer) and event.id == command.id:
                return event
            if isinstance(event, events.Restart):
                deadline = min(deadline, time.monotonic() + event.wait_seconds + _SECONDS_TO_READ_THE_MAILBOX)
            if isinstance(event, events.WorkerLost) and event.pid == writer:
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_READ_THE_MAILBOX)
        backlog = beat.backlog if (beat := last_beat(reader.run)) else None
        if backlog and backlog.answer and backlog.answer.id == command.id:
            return backlog.answer
        if not alive:
            raise BadInput(f"The trainer ended before it answered. See `moro status {reader.run.path}`.")
        if now - began > _SAY_WAITING_AFTER_SECONDS and not said_so:
            print("Waiting for the trainer to finish what it is doing...", file=sys.stderr)
            said_so = True
        time.sleep(_POLL_SECONDS)
    print("No answer came. Unless the trainer died with the command, its answer will be in train.log.", file=sys.stderr)
    raise typer.Exit(ExitCode.CRASH)
