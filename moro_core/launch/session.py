"""One process's hold on a run, from checking the job to recording how it ended. Nothing here imports torch.

The built-in trainer and a user's script both go through a `Session`.
"""

import fcntl
import os
import socket
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from moro_core.checkpoints.identity import Identity, differences
from moro_core.config.changes import LIVE_KEYS, apply_changes, mathematics
from moro_core.data.survey import FirstRelease, Survey, cached_survey, checked_survey
from moro_core.device.errors import classify
from moro_core.errors import BadInput, ExitCode, require
from moro_core.heap import here_to_stay
from moro_core.launch.job import Job
from moro_core.launch.resume import (
    Start,
    as_the_first_release_read_it,
    claimed_checkpoint_folder,
    earlier_identity,
    plan_start,
)
from moro_core.model.folder import check_model
from moro_core.run import events
from moro_core.run.commands import Inbox, StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import GaveUp, Halt, HardwareFault, Leaving, NeedsRestart, StopRequested
from moro_core.run.heartbeat import WorkerStatus
from moro_core.run.journal import Journal, Listener
from moro_core.run.notifier import open_services
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.trackers import report_to
from moro_core.text import first_line
from moro_core.version import __version__


def check_job(job: Job, listener: Listener | None = None) -> None:
    """Raise what `run_job` would raise, without writing anything."""
    _, identity = examine(job, listener)
    may_join = job.layout is not None and job.layout.port != 0
    if may_join and job.run.has_trainer():
        return  # whether this node may join is for `Members.node` to say, since nodes can come all at once
    if not job.supervised and not may_join:
        job.run.refuse_if_taken()
    plan_start(job, identity, recorded_state(job.run))


def run_job(job: Job, listener: Listener | None = None, stop: StopFlag | None = None) -> int:
    """Train a job in this process, and return the exit code.

    It raises `BadInput` or `AlreadyFinished` only while the run is still untouched.
    """
    survey, identity = examine(job, listener)
    with holding(job.run, for_a_supervisor=job.supervised), closing(Session(job, identity, listener, stop)) as session:
        start = session.begin(recorded_state(job.run))

        def train() -> None:
            with session.importing_torch():
                from moro_core.launch import startup
            with (
                startup.open_device_and_model(session) as (device, model),
                startup.load_recipe(session, device, model, survey, start) as recipe,
            ):
                startup.Worker(session, device, recipe).train(start)

        return session.to_the_end(train)


def examine(job: Job, listener: Listener | None) -> tuple[Survey, Identity]:
    """Check all that can be checked of a job at once. Return what its data holds, and what identifies its run."""
    settings, training = job.settings, job.settings.training
    check_model(settings)
    job.run.refuse_if_foreign()
    if (start := settings.adapter.start_from) and Path(start).resolve().is_relative_to(job.run.path.resolve()):
        raise BadInput(f"adapter.start_from: {start} is in this run's own directory. Choose another --run-dir.")
    if settings.notify.urls:
        open_services(settings.notify.urls)
    if settings.model.quantization != "none":
        require("bitsandbytes", "quantize", f"model.quantization: {settings.model.quantization}")
    if training.optimizer != "adamw_torch":
        require("bitsandbytes", "quantize", f"training.optimizer: {training.optimizer}")
    for tracker in training.report_to:
        require(tracker, tracker, "training.report_to")

    def tell(event: events.Loading) -> None:
        with suppress(Exception):  # no failure of a viewer stops the trainer
            if listener:
                listener(event, None)

    earlier = earlier_identity(job)
    is_old = bool(earlier and earlier.is_of_the_first_release)
    reading = as_the_first_release_read_it(job.run) if is_old else None
    survey = _survey_that_the_run_began_with(job, reading) or checked_survey(
        settings.dataset, settings.training.objective, Progress(tell), reading
    )
    files = [(Path(file).name, checksum) for file, checksum in survey.fingerprints.items()]
    identity = Identity(mathematics(settings), files, settings.model.name, is_of_the_first_release=is_old)
    if earlier and not differences(earlier, identity):
        identity.lora = earlier.lora
    return survey, identity


@contextmanager
def holding(run: RunDirectory, *, for_a_supervisor: bool) -> Iterator[None]:
    """Hold a run as its one trainer, or only keep track of it where a supervisor holds its lock."""
    if for_a_supervisor:
        with run.followed():
            yield
        return
    with run.locked() as lock:
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # the workers of a script's DataLoader have inherited it


class Session:
    """The journal and the inbox of one process. It writes to the run from `begin` or `take_over` on."""

    def __init__(
        self,
        job: Job,
        identity: Identity,
        listener: Listener | None,
        stop: StopFlag | None = None,
        status: WorkerStatus | None = None,
    ) -> None:
        self.job, self.identity, self._listener = job, identity, listener
        self.journal, self._held = Journal(job.settings, status), ExitStack()
        self.inbox = Inbox(self.journal, stop or StopFlag())
        self.progress = Progress(self.journal.emit, self.journal.pulse, self.inbox.collect)
        self._given = {key: value for key, value in job.settings.flat().items() if key in LIVE_KEYS}

    def begin(self, past: RunState) -> Start:
        """Decide where the run starts from, and put that on record. The caller holds the run's lock."""
        if past.is_of(self.job.launch) and past.certified:  # the run has a start of its own by now
            self.job = replace(self.job, resume="auto")
        job = self.job
        apply_changes(job.settings, self._given)  # a follower has taken on the live changes
        self._held.enter_context(claimed_checkpoint_folder(job))
        start = self._plan_start(past)
        with self._refusing_if_unwritable():
            archives = start.begin(job)
        self._open(RunState() if start.new_record else past)
        self._announce(start, archives)
        self._report_to_trackers()
        return start

    def begin_again(self, first: Start) -> Start:
        """Return the start from the run's newest checkpoint, for a leader that has lost its state since `first`."""
        self.job = replace(self.job, resume="auto")
        start = replace(self._plan_start(self.journal.state), config=first.config)
        with self._refusing_if_unwritable():
            self._tell_of(start, start.begin(self.job))
        return start

    def take_over(self, past: RunState) -> None:
        """Go on where another worker has left off writing. The caller holds the run's lock."""
        self._held.enter_context(claimed_checkpoint_folder(self.job))
        self._open(past)
        apply_changes(self.job.settings, past.steered)
        self._report_to_trackers()

    @contextmanager
    def importing_torch(self) -> Iterator[None]:
        """Tell the user of a slow import, and put up with its silence."""
        with self.journal.heartbeat.opaque():
            self.progress.begin("Starting PyTorch")
            with here_to_stay():
                yield

    def to_the_end(self, train: Callable[[], None]) -> int:
        """Call `train`, put its end on record, and return the exit code."""
        try:
            with closing(self.inbox):
                train()
        except Leaving:
            raise
        except Exception as error:
            return self.finish(error)
        return self.journal.finish("done", ExitCode.DONE)

    def finish(self, error: BaseException) -> int:
        """Put on record that `error` has ended the training, and return the exit code."""
        job, journal = self.job, self.journal
        match error:
            case StopRequested():
                return journal.finish("stopped", ExitCode.STOPPED, job.stop_message(str(error), journal.state))
            case NeedsRestart():
                return self._ask_for_a_new_process(error)
            case GaveUp():
                return journal.finish("gave_up", ExitCode.GAVE_UP, str(error))
            case Halt():
                return journal.finish("crashed", ExitCode.CRASH, str(error))
            case BadInput():
                return journal.finish("crashed", ExitCode.BAD_INPUT, str(error))
            case _ if classify(error) in {"oom", "host_oom"} and not job.script:
                problem = f"Memory ran out between two passes: {first_line(error).rstrip('.')}."
                return self._ask_for_a_new_process(NeedsRestart(problem))
        with suppress(OSError):
            job.run.crash_report.write_text("".join(traceback.format_exception(error)), errors="backslashreplace")
        message = f"{type(error).__name__}: {first_line(error)} (the traceback is in {job.run.crash_report})"
        return journal.finish("crashed", ExitCode.CRASH, message, restartable=bool(job.script))

    def close(self) -> None:
        self._held.close()

    def _plan_start(self, past: RunState) -> Start:
        with self.journal.heartbeat.opaque():  # it verifies a whole checkpoint
            return plan_start(self.job, self.identity, past)

    def _ask_for_a_new_process(self, reason: NeedsRestart) -> int:
        if self.job.supervised:
            self.journal.warn(str(reason))
            return ExitCode.RESTART
        if isinstance(reason, HardwareFault):
            advice = "The same command resumes on a free GPU, if there is one; `moro launch` moves by itself."
            return self.journal.finish("gave_up", ExitCode.GAVE_UP, f"{reason} {advice}", restartable=True)
        advice = "Only a new process can go on. The same command resumes; `moro launch` restarts by itself."
        return self.journal.finish("crashed", ExitCode.CRASH, f"{reason} {advice}", restartable=True)

    def _open(self, state: RunState) -> None:
        job = self.job
        with self._refusing_if_unwritable():
            self._held.enter_context(self.journal.writing(job.run, state, self._listener))
            self.inbox.open(job.run, keeps_waiting=state.is_of(job.launch) if job.launch else job.supervised)

    def _announce(self, start: Start, archives: list[Path]) -> None:
        job, journal = self.job, self.journal
        steered = _still_steered(journal.state, job)
        journal.emit(
            events.Started(
                version=__version__,
                pid=os.getpid(),
                host=socket.gethostname(),
                settings={key: value for key, value in job.settings.flat().items() if job.applies(key)},
                flagged=[*job.flagged],
                steered=steered,
                supervisor_pid=os.getppid() if job.supervised else None,
                launch=job.launch,
                layout=asdict(job.layout) if job.layout else {},
                script=Path(job.script[-1]).name if job.script else "",
            )
        )
        journal.inform(f"Run directory: {job.run.path}")
        for note in job.notes:
            journal.inform(note)
        apply_changes(job.settings, steered)
        if steered:
            changes = ", ".join(f"{key} = {value}" for key, value in steered.items())
            journal.inform(f"Changes made during the run still hold: {changes}")
        self._tell_of(start, archives)

    def _tell_of(self, start: Start, archives: list[Path]) -> None:
        journal = self.journal
        for archive in archives:
            journal.inform(f"Earlier work was moved to {archive}")
        for checkpoint, damage in start.damaged.items():
            journal.emit(events.Checkpoint(step=checkpoint.step, status="damaged", message=damage))
        if (had_trained := journal.state.step) and not start.saved:
            journal.warn(f"The run had reached step {had_trained}, but has no intact checkpoint. It starts again")

    def _report_to_trackers(self) -> None:
        for name in dict.fromkeys(self.job.settings.training.report_to):
            try:
                with self.journal.heartbeat.opaque():
                    self._held.enter_context(report_to(name, self.job.run, self.journal))
            except Exception as error:  # no failure of a viewer stops the trainer
                self.journal.warn(f"Nothing is reported to {name}: {first_line(error)}")

    @contextmanager
    def _refusing_if_unwritable(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(f"Cannot write to {error.filename or self.job.run.path}: {error.strerror}.") from None


def _survey_that_the_run_began_with(job: Job, reading: FirstRelease | None) -> Survey | None:
    """Return the cached survey to a worker that a supervisor starts in mid-run, so that no changed file stops it."""
    if not job.supervised or not (job.restarted or job.launch):
        return None
    past = recorded_state(job.run)
    goes_on = past.is_of(job.launch) if job.launch else job.resume == "auto"
    if not (goes_on and past.ready and past.checkpoints):
        return None
    return cached_survey(job.settings.dataset, job.settings.training.objective, past.ready.fingerprints, reading)


def _still_steered(past: RunState, job: Job) -> dict[str, Any]:
    """Return the live changes that outlast a restart: all whose setting the user has not since given anew."""
    if not (earlier := past.started):
        return {}
    given, newly_flagged = job.settings.flat(), set(job.flagged) - set(earlier.flagged)
    return {
        key: value
        for key, value in past.steered.items()
        if earlier.settings.get(key) == given.get(key) and key not in newly_flagged
    }
