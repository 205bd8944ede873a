"""`moro launch --after RUN`: the supervisor holds its own run, and starts no worker until the other has ended."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, replace
from pathlib import Path

import msgspec

from moro_core.config.resolve import to_toml
from moro_core.errors import AlreadyFinished, BadInput, ExitCode
from moro_core.files import write_atomically
from moro_core.launch.job import Job
from moro_core.launch.session import check_job, examine
from moro_core.model.folder import require_in_reach
from moro_core.run import events
from moro_core.run.commands import Inbox, StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.journal import Journal, Listener, open_journal
from moro_core.run.reader import RunReader, recorded_state

_POLL_SECONDS = 0.2
_SECONDS_OF_A_HANDOVER = 10  # for that long, a run that goes from a monitor to a supervisor has no trainer


def check_the_order(job: Job) -> None:
    """Refuse a job that would wait for itself."""
    if job.layout and job.layout.most_nodes > 1:
        raise BadInput("--after works on one machine. Leave it out, or leave out --nnodes.")
    earlier, seen = job.after, set[str]()
    while earlier and earlier not in seen:
        if Path(earlier) == job.run.path.resolve():
            raise BadInput(f"--after: {job.run.path} would wait for itself. Give the new run another --run-dir.")
        seen.add(earlier)
        earlier = awaited_by(RunDirectory(Path(earlier)))


def check_ahead(job: Job) -> None:
    """Refuse now what a worker would refuse in its first minute, when nobody may be there to see it."""
    from moro_core.data.places import check_exclusions  # and with it numpy, which a supervisor has no use for

    require_in_reach(job.settings.model.name, "config.json", job.settings.model.revision)
    if job.settings.dataset.exclude:
        check_exclusions(examine(job, None)[0], job.settings.dataset)


def others_waiting(job: Job) -> list[RunDirectory]:
    """Return the runs here that wait for the same run as a job."""
    return [run for run in RunDirectory.all_here() if run.has_trainer() and awaited_by(run) == job.after]


def awaited_by(run: RunDirectory) -> str:
    """Return the directory of the run that this one is waiting for, if it is queued."""
    with suppress(BadInput):
        state = RunReader(run, skim_up_to=sys.maxsize).catch_up()
        return state.queued.after if state.queued and state.state == "queued" else ""
    return ""


def wait_for_its_turn(job: Job, listener: Listener | None, stop: StopFlag) -> int | None:
    """Return None once the job may start, or the exit code if it never will."""
    if job.script:  # it has no run to hold before it chooses one
        after = job.after
        while after:
            after = _wait_for(after, lambda: stop.reason is not None)
        return ExitCode.STOPPED if stop.reason else None
    with (
        job.run.locked(),
        open_journal(job.run, recorded_state(job.run), job.settings, listener) as journal,
        closing(Inbox(journal, stop).open(job.run, keeps_waiting=False)) as inbox,
    ):
        return _wait_in_its_run(job, journal, inbox)


def _wait_in_its_run(job: Job, journal: Journal, inbox: Inbox) -> int | None:
    earlier_end = journal.state.finished
    if not job.run.config.exists():
        with suppress(OSError):
            write_atomically(job.run.config, to_toml(job.settings))

    def take_commands() -> bool:
        inbox.collect()
        while inbox.waiting:
            inbox.answer(inbox.waiting.popleft(), "refused", "the run is queued, and takes only stop")
        return False

    try:
        after, layout = job.after, asdict(job.layout) if job.layout else {}
        while after and Path(after) != job.run.path.resolve():
            journal.emit(events.Queued(after=after, settings=job.settings.flat(), layout=layout, pid=os.getpid()))
            after = _wait_for(after, take_commands)
    except StopRequested as reason:
        message = f"Taken out of the queue {reason}."
        if earlier_end is None:
            return journal.finish("stopped", ExitCode.STOPPED, message)
        journal.inform(message)
        journal.emit(msgspec.structs.replace(earlier_end, time=time.time()))  # the run is as it was
        return ExitCode.STOPPED
    except Halt:  # its directory was deleted
        return ExitCode.CRASH
    try:
        check_job(replace(job, supervised=True))  # the data may have changed meanwhile
    except (BadInput, AlreadyFinished) as problem:
        return journal.finish("crashed", ExitCode.BAD_INPUT, str(problem))
    return None


def _wait_for(after: str, is_cancelled: Callable[[], bool]) -> str:
    """Wait for a run's end. If it leaves the queue meanwhile, return the run that it was waiting for."""
    run, state, alive_at = RunDirectory(Path(after)), None, time.monotonic()
    was_alive = run.has_trainer()
    with run.followed() if was_alive else nullcontext():  # it may be moved while it trains
        while not is_cancelled():
            if run.has_trainer():
                state, alive_at = None, time.monotonic()
            elif (state := state or recorded_state(run)).queued and state.finished and was_alive:
                return state.queued.after
            elif state.state == "done" or time.monotonic() - alive_at >= _SECONDS_OF_A_HANDOVER:
                return state.queued.after if state.queued and was_alive else ""
            time.sleep(_POLL_SECONDS)
    return ""
