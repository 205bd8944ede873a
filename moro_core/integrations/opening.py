"""Opening a script's run, and putting its end on record."""

import atexit
import faulthandler
import fcntl
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from moro_core.checkpoints.folder import Identity
from moro_core.config.resolve import validate
from moro_core.config.settings import Settings
from moro_core.config.sources import Given, from_mapping
from moro_core.config.thresholds import saved_thresholds
from moro_core.device.choice import open_memory
from moro_core.errors import BadInput, ExitCode
from moro_core.integrations.options import Options
from moro_core.integrations.script import Script
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.heartbeat import STACKS_SIGNAL
from moro_core.run.journal import Journal, open_journal
from moro_core.run.notifier import open_services
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.supervision import Supervision
from moro_core.text import printable
from moro_core.training.budget_watch import BudgetWatch
from moro_core.training.drills import Drill, Drills
from moro_core.training.ending import record_the_end
from moro_core.training.health_watch import HealthWatch
from moro_core.training.inbox import StopFlag
from moro_core.training.job import Job
from moro_core.training.resume import Start, plan_start
from moro_core.training.session import Session
from moro_core.training.surroundings import Surroundings

_runs_ended = Counter[Path]()  # by this process. The next in the same folder is another run, as in cross-validation.


def identity_of(script: Script) -> Identity:
    identity = script.identity()
    identity.settings["its number among the script's runs"] = _runs_ended[_folder_of(script)] + 1
    return identity


@contextmanager
def opened(
    script: Script, identity: Identity, options: Options, resumes: bool | None
) -> Iterator[tuple[Session, Start, Surroundings]]:
    """`resumes` is None for: if the run is unfinished, and the same. A stop, or a failure that moro can explain, ends
    the script with moro's exit code."""
    supervision = Supervision.of_this_process()
    with ExitStack() as held:
        try:
            session, start = _begin(_job(script, options, supervision), identity, resumes, supervision, held)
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
            _runs_ended[job.run.path] += 1
            atexit.register(_finish_unless_the_script_failed, job, journal.state.finished)
            raise
        except (StopRequested, Halt, BadInput) as error:
            code = record_the_end(error, job, journal)
            raise (KeyboardInterrupt if str(error) == "by SIGINT" else SystemExit(int(code))) from None
        except BaseException as error:
            record_the_end(error if isinstance(error, Exception) else StopRequested("by the script"), job, journal)
            raise
        journal.finish("done", ExitCode.DONE)
        _runs_ended[job.run.path] += 1


def _finish_unless_the_script_failed(job: Job, left: events.Finished | None) -> None:
    """A generator cannot tell a `break` from an error. The end of the process can."""
    if hasattr(sys, "last_value") or not job.run.events.exists():
        return
    with suppress(BadInput, OSError), ExitStack() as held:
        _lock(job.run, held)
        if (state := recorded_state(job.run)).finished == left:
            held.enter_context(open_journal(job.run, state, job.settings, None)).finish("done", ExitCode.DONE)


def _lock(run: RunDirectory, held: ExitStack) -> None:
    if not (supervision := Supervision.of_this_process()) or supervision.held != str(run.path):
        held.callback(fcntl.flock, held.enter_context(run.locked()), fcntl.LOCK_UN)  # a loader's workers inherit it


def _folder_of(script: Script) -> Path:
    supervision = Supervision.of_this_process()
    return Path((supervision and supervision.run_dir) or script.folder).expanduser().resolve()


@contextmanager
def surroundings(
    device: Any, settings: Settings, journal: Journal, folders: list[Path], precision: str
) -> Iterator[Surroundings]:
    with closing(open_memory(device, settings.memory)) as memory:
        budget, health = BudgetWatch(memory, journal), HealthWatch(memory, folders, settings.health, journal)
        budget.refresh()
        memory.lift()
        around = Surroundings(settings, journal, budget, health, Drills(journal), precision, journal.pulse)
        around.memory_advice = "raise vram_gb, lower safety_margin_mb"
        yield around


def settings_of(*given: Given) -> Settings:
    """No audits: a script's loss may count its calls, or draw from a generator that moro does not know."""
    usual = {"model.name": "model", "dataset.source": "the script", "health.audit_share": 0}
    return validate({item.key: item for item in (*from_mapping(usual, "moro"), *given)})


def show(event: events.Event, line: str | None) -> None:
    """The script has its own lines for what is routine."""
    is_routine = isinstance(event, events.Step) or getattr(event, "status", "") in {"saved", "certified"}
    if line and not is_routine:
        tqdm.write(line, file=sys.stderr)


@contextmanager
def stopping_on_signals(stop: StopFlag) -> Iterator[None]:
    """Except on those that the script handles itself. A second Ctrl-C interrupts at once."""

    def request_stop(number: int, _frame: object) -> None:
        stop.reason = f"by {signal.Signals(number).name}"
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    wanted = {
        signal.SIGHUP: signal.SIG_IGN,
        **dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGUSR1), request_stop),
    }
    with ExitStack() as restore:
        for number, handler in wanted.items() if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                restore.callback(signal.signal, number, signal.signal(number, handler))  # type: ignore[arg-type]
        yield


def _job(script: Script, options: Options, supervision: Supervision | None) -> Job:
    folder = _folder_of(script)
    lora = next(iter(getattr(script.model, "peft_config", {}).values()), None)
    facts = {
        "project.name": folder.name or None,
        "model.name": script.model_name,
        "adapter.type": "lora" if hasattr(lora, "r") else "none",
        "adapter.r": getattr(lora, "r", None),
        "training.output_dir": str(folder),
        "training.device": str(script.device) if script.device.type == "cuda" else "auto",
        "training.batch_size": script.batch_size,
        "training.gradient_accumulation_steps": script.accumulation,
        "training.learning_rate": script.learning_rate,
        "training.max_steps": script.total_steps,
        "notify.urls": os.environ.get("MORO_NOTIFY_URLS", "").split(),
        **script.settings,
    }
    flags = from_mapping(supervision.settings if supervision else {}, "moro launch")
    settings = settings_of(*from_mapping(facts, "the script"), *options.given, *saved_thresholds(str(folder)), *flags)
    if settings.notify.urls:
        open_services(settings.notify.urls)
    job = Job(settings, RunDirectory(folder), drills=options.drills, script=(sys.argv[0] or "python",))
    if not supervision:
        return job
    launch = f"{supervision.launch}-{_runs_ended[folder] + 1}"
    drills = (*job.drills, *map(Drill.parse, supervision.drills))
    return replace(job, drills=drills, flagged=tuple(supervision.settings), supervised=True, launch=launch)


def _begin(
    job: Job, identity: Identity, resumes: bool | None, supervision: Supervision | None, held: ExitStack
) -> tuple[Session, Start]:
    run = job.run
    if run.config.exists() and not run.events.exists():
        raise BadInput(f"{run.path} is not a run, and its {run.config.name} would be replaced. Choose another folder.")
    _lock(run, held)
    past = recorded_state(run)
    job = _with_its_start(job, identity, past, resumes)
    session = held.enter_context(closing(Session(job, identity, show, StopFlag())))
    start = session.begin(past)
    if supervision:
        with suppress(OSError):
            faulthandler.register(STACKS_SIGNAL, held.enter_context(run.stacks.open("a")))
            held.callback(faulthandler.unregister, STACKS_SIGNAL)
        session.journal.heartbeat.beat(at_once=True)
        supervision.announce(run)
        held.callback(supervision.withdraw)
    return session, start


def _with_its_start(job: Job, identity: Identity, past: RunState, resumes: bool | None) -> Job:
    if past.is_of(job.launch) or resumes:
        return job
    if resumes is None and not past.completed:
        try:
            saved = plan_start(job, identity, past).saved
        except BadInput as changes:
            why = "; ".join(line.strip() for line in str(changes).splitlines()[1:-1])
            return replace(job, resume="never", notes=(f"The run starts anew, because {why}",))
        if saved and 0 < saved[1].step <= (job.settings.training.max_steps or 0):
            return replace(job, notes=("This folder holds an unfinished run of the same model, which is resumed",))
    return replace(job, resume="never")
