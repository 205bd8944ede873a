"""Taking the run directory for a script, and recording how the script ends."""

import atexit
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from msgspec.structs import replace
from tqdm import tqdm

from moro_core.checkpoints.identity import Identity
from moro_core.device.choice import open_memory
from moro_core.errors import BadInput, ExitCode
from moro_core.integrations.options import Options, job_of, runs_ended, with_its_start
from moro_core.integrations.script import Script
from moro_core.launch.job import Job
from moro_core.launch.resume import Start
from moro_core.launch.session import Session, holding
from moro_core.launch.startup import Device, watching
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.heartbeat import WorkerStatus, stacks_on_request
from moro_core.run.journal import open_journal
from moro_core.run.reader import recorded_state
from moro_core.run.supervision import Supervision
from moro_core.text import printable


@contextmanager
def opened(
    script: Script, identity: Identity, options: Options, resumes: bool | None, status: WorkerStatus | None = None
) -> Iterator[tuple[Session, Start, Device]]:
    """Take a script's run, and record how it ends. A stop, or a failure that moro can explain, exits the script."""
    supervision = Supervision.of_this_process()
    with ExitStack() as held:
        try:
            session, start = _begin(job_of(script, options, supervision), identity, resumes, supervision, status, held)
        except BadInput as problem:
            print(f"[ERROR] {printable(str(problem))}", file=sys.stderr)
            raise SystemExit(ExitCode.BAD_INPUT.value) from None
        job, journal = session.job, session.journal
        try:
            with closing(session.inbox), watching(open_memory(script.device, job.settings.memory), session) as device:
                device.guard.memory.lift()
                yield session, start, device
        except GeneratorExit:
            journal.finish("stopped", ExitCode.STOPPED, f"The script left its loop after step {journal.state.step}.")
            runs_ended[job.run.path] += 1
            atexit.register(_finish_unless_the_script_failed, job, journal.state.finished)
            raise
        except (StopRequested, Halt, BadInput) as error:
            code = session.finish(error)
            is_ctrl_c = isinstance(error, StopRequested) and session.inbox.stop.signal == signal.SIGINT
            raise (KeyboardInterrupt if is_ctrl_c else SystemExit(int(code))) from None
        except BaseException as error:
            session.finish(error if isinstance(error, Exception) else StopRequested("by the script"))
            raise
        journal.finish("done", ExitCode.DONE)
        runs_ended[job.run.path] += 1


def show(event: events.Event, line: str | None) -> None:
    """Print a run's log lines, except the routine ones, for which the script has its own."""
    is_routine = isinstance(event, events.Step) or getattr(event, "status", "") in {"saved", "certified"}
    if line and not is_routine:
        tqdm.write(line, file=sys.stderr)


def _begin(
    job: Job,
    identity: Identity,
    resumes: bool | None,
    supervision: Supervision | None,
    status: WorkerStatus | None,
    held: ExitStack,
) -> tuple[Session, Start]:
    run = job.run
    if run.config.exists() and not run.events.exists():
        raise BadInput(f"{run.path} is not a run, and its {run.config.name} would be replaced. Choose another folder.")
    held.enter_context(holding(run, for_a_supervisor=_is_held_by_a_supervisor(run)))
    past = recorded_state(run)
    identity = replace(identity, reading={"run of its process": runs_ended[run.path] + 1})
    job = with_its_start(job, identity, past, resumes)
    session = held.enter_context(closing(Session(job, identity, show, status=status)))
    start = session.begin(past)
    if supervision:
        held.enter_context(stacks_on_request(run, and_on_a_crash=False))
        session.journal.heartbeat.beat(at_once=True)
        supervision.announce(run)
        held.callback(supervision.withdraw)

        def announce_a_move(event: events.Event, _line: str | None) -> None:
            if isinstance(event, events.Notice) and (known := supervision.run) and known.path != run.path:
                supervision.announce(run)

        session.journal.subscribe(announce_a_move)
    return session, start


def _is_held_by_a_supervisor(run: RunDirectory) -> bool:
    supervision = Supervision.of_this_process()
    return supervision is not None and supervision.held == str(run.path)


def _finish_unless_the_script_failed(job: Job, left: events.Finished | None) -> None:
    """Record a run as done that its script has left by `break`. Only the process's end tells that from an error."""
    if hasattr(sys, "last_value") or not job.run.events.exists():
        return
    with suppress(BadInput, OSError), holding(job.run, for_a_supervisor=_is_held_by_a_supervisor(job.run)):
        if (state := recorded_state(job.run)).finished == left:
            with open_journal(job.run, state, job.settings, None) as journal:
                journal.finish("done", ExitCode.DONE)
