"""Opening a script's run, and putting its end on record."""

import atexit
import faulthandler
import fcntl
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import torch

from moro_core.checkpoints.folder import Identity
from moro_core.config.settings import Settings
from moro_core.device.choice import open_memory
from moro_core.errors import BadInput, ExitCode
from moro_core.integrations.console import show
from moro_core.integrations.options import Options
from moro_core.integrations.script import Script
from moro_core.integrations.script_job import job_of, runs_ended, with_its_start
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.heartbeat import STACKS_SIGNAL
from moro_core.run.journal import Journal, open_journal
from moro_core.run.reader import recorded_state
from moro_core.run.supervision import Supervision
from moro_core.text import printable
from moro_core.training.budget_watch import BudgetWatch
from moro_core.training.drills import Drills
from moro_core.training.ending import record_the_end
from moro_core.training.health_watch import HealthWatch
from moro_core.training.inbox import StopFlag
from moro_core.training.job import Job
from moro_core.training.resume import Start
from moro_core.training.session import Session
from moro_core.training.surroundings import Surroundings


@contextmanager
def opened(
    script: Script, identity: Identity, options: Options, resumes: bool | None
) -> Iterator[tuple[Session, Start, Surroundings]]:
    """A stop, or a failure that moro can explain, ends the script with moro's exit code."""
    supervision = Supervision.of_this_process()
    with ExitStack() as held:
        try:
            session, start = _begin(job_of(script, options, supervision), identity, resumes, supervision, held)
        except BadInput as problem:
            print(f"[ERROR] {printable(str(problem))}", file=sys.stderr)
            raise SystemExit(ExitCode.BAD_INPUT.value) from None
        job, journal = session.job, session.journal
        try:
            around = held.enter_context(
                surroundings(script.device, job.settings, journal, [job.run.path], script.precision)
            )
            with closing(session.inbox), around.health.watching():
                yield session, start, around
        except GeneratorExit:
            journal.finish("stopped", ExitCode.STOPPED, f"The script left its loop after step {journal.state.step}.")
            runs_ended[job.run.path] += 1
            atexit.register(_finish_unless_the_script_failed, job, journal.state.finished)
            raise
        except (StopRequested, Halt, BadInput) as error:
            code = record_the_end(error, job, journal)
            raise (KeyboardInterrupt if str(error) == "by SIGINT" else SystemExit(int(code))) from None
        except BaseException as error:
            record_the_end(error if isinstance(error, Exception) else StopRequested("by the script"), job, journal)
            raise
        journal.finish("done", ExitCode.DONE)
        runs_ended[job.run.path] += 1


def _finish_unless_the_script_failed(job: Job, left: events.Finished | None) -> None:
    """A generator cannot tell a `break` from an error. The end of the process can."""
    if hasattr(sys, "last_value") or not job.run.events.exists():
        return
    with suppress(BadInput, OSError), ExitStack() as held:
        _lock(job.run, held)
        if (state := recorded_state(job.run)).finished == left:
            held.enter_context(open_journal(job.run, state, job.settings, None)).finish("done", ExitCode.DONE)


def _lock(run: RunDirectory, held: ExitStack) -> None:
    if (supervision := Supervision.of_this_process()) and supervision.held == str(run.path):
        held.enter_context(run.followed())
    else:
        held.callback(fcntl.flock, held.enter_context(run.locked()), fcntl.LOCK_UN)  # a loader's workers inherit it


@contextmanager
def surroundings(
    device: torch.device, settings: Settings, journal: Journal, folders: list[Path], precision: str
) -> Iterator[Surroundings]:
    with closing(open_memory(device, settings.memory)) as memory:
        budget, health = BudgetWatch(memory, journal), HealthWatch(memory, folders, settings.health, journal)
        budget.refresh()
        memory.lift()
        around = Surroundings(settings, journal, budget, health, Drills(journal), precision, journal.pulse)
        around.memory_advice = "raise vram_gb, lower safety_margin_mb"
        yield around


def _begin(
    job: Job, identity: Identity, resumes: bool | None, supervision: Supervision | None, held: ExitStack
) -> tuple[Session, Start]:
    run = job.run
    if run.config.exists() and not run.events.exists():
        raise BadInput(f"{run.path} is not a run, and its {run.config.name} would be replaced. Choose another folder.")
    _lock(run, held)
    past, identity.reading = recorded_state(run), {"run of its process": runs_ended[run.path] + 1}
    job = with_its_start(job, identity, past, resumes)
    session = held.enter_context(closing(Session(job, identity, show, StopFlag())))
    start = session.begin(past)
    if supervision:
        with suppress(OSError):
            faulthandler.register(STACKS_SIGNAL, held.enter_context(run.stacks.open("a")))
            held.callback(faulthandler.unregister, STACKS_SIGNAL)
        session.journal.heartbeat.beat(at_once=True)
        supervision.announce(run)
        held.callback(supervision.withdraw)

        def announce_a_move(event: events.Event, _line: str | None) -> None:
            if isinstance(event, events.Notice) and (known := supervision.run) and known.path != run.path:
                supervision.announce(run)

        session.journal.listeners.append(announce_a_move)
    return session, start
