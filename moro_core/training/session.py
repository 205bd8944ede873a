"""One start of a trainer: check the job, take the run, and load it. Torch is imported only after the checks."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moro_core.checkpoints.folder import Identity
from moro_core.config.changes import LIVE_KEYS, apply_changes, mathematics
from moro_core.data.survey import Survey, cached_survey, checked_survey
from moro_core.errors import BadInput, require
from moro_core.heap import here_to_stay
from moro_core.model.folder import check_model
from moro_core.run import events
from moro_core.run.journal import Journal, Listener
from moro_core.run.notifier import open_services
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.tensorboard import TensorBoard
from moro_core.text import first_line
from moro_core.training.ending import to_the_end
from moro_core.training.inbox import Inbox, StopFlag
from moro_core.training.job import Job
from moro_core.training.resume import Start, claimed_checkpoint_folder, plan_start
from moro_core.version import __version__

if TYPE_CHECKING:
    from moro_core.data.samples import Sample
    from moro_core.training.trainee import Trainee


def check_job(job: Job, listener: Listener | None = None) -> None:
    """Raise what `run_job` would raise, without writing anything."""
    _, identity = _examine(job, listener)
    if job.layout and job.layout.port and job.run.has_trainer():
        return  # whether this node may join is for `Members.node` to say, since nodes can come all at once
    if not job.supervised and not (job.layout and job.layout.port):
        job.run.refuse_if_taken()
    plan_start(job, identity, recorded_state(job.run))


def run_job(job: Job, listener: Listener | None = None, stop: StopFlag | None = None) -> int:
    """Returns the exit code. Raises `BadInput` or `AlreadyFinished` only while the run is still untouched."""
    with closing(LanguageSession(job, listener, stop or StopFlag())) as session:
        session.held.enter_context(job.run.followed() if job.supervised else job.run.locked())
        start = session.begin(recorded_state(job.run))

        def train() -> None:
            with session.trainee(start) as trainee:
                from moro_core.training.leading import lead

                lead(trainee, job, session.inbox, start)

        return to_the_end(train, job, session.journal)


class Session:
    def __init__(self, job: Job, identity: Identity, listener: Listener | None, stop: StopFlag) -> None:
        self.job, self._identity, self._listener = job, identity, listener
        self.journal, self.held = Journal(job.settings), ExitStack()
        self.inbox = Inbox(self.journal, stop)
        self._given = {key: value for key, value in job.settings.flat().items() if key in LIVE_KEYS}

    def begin(self, past: RunState) -> Start:
        """With the run's lock held: decide where to start from, and say so."""
        if past.is_of(self.job.launch) and past.certified:  # the run has a start of its own by now
            self.job = replace(self.job, resume="auto")
        job = self.job
        apply_changes(job.settings, self._given)  # a follower has taken on the live changes
        self.held.enter_context(claimed_checkpoint_folder(job))
        start = plan_start(job, self._identity, past)
        with _writing_to(job):
            shelves = start.begin(job)
        self._open(RunState() if start.new_record else past)
        _announce(job, start, shelves, self.journal)
        self._report_to_tensorboard()
        return start

    def take_over(self, past: RunState) -> None:
        """With the run's lock held: go on where another writer has left off."""
        self.held.enter_context(claimed_checkpoint_folder(self.job))
        self._open(past)
        apply_changes(self.job.settings, past.steered)
        self._report_to_tensorboard()

    def _report_to_tensorboard(self) -> None:
        if "tensorboard" not in self.job.settings.training.report_to:
            return
        try:
            with self.journal.heartbeat.opaque():
                self.journal.listeners.append(self.held.enter_context(closing(TensorBoard(self.job.run.tensorboard))))
        except Exception as error:  # no failure of a viewer stops the trainer
            self.journal.warn(f"Nothing is reported to TensorBoard: {first_line(error)}")

    def close(self) -> None:
        self.held.close()

    def _open(self, state: RunState) -> None:
        job = self.job
        with _writing_to(job):
            self.held.enter_context(self.journal.writing(job.run, state, self._listener))
            self.inbox.open(job.run, keeps_waiting=state.is_of(job.launch) if job.launch else job.supervised)


class LanguageSession(Session):
    def __init__(self, job: Job, listener: Listener | None, stop: StopFlag) -> None:
        self._data, identity = _examine(job, listener)
        super().__init__(job, identity, listener, stop)

    @contextmanager
    def trainee(self, start: Start | None) -> Iterator["Trainee[Sample]"]:
        journal, inbox = self.journal, self.inbox
        with closing(inbox), ExitStack() as cleanup:
            with journal.heartbeat.opaque():
                Progress(journal.emit, journal.pulse, inbox.collect).begin("Starting PyTorch")
                with here_to_stay():
                    from moro_core.training.language_run import LanguageRun
                run = LanguageRun(self.job, journal, inbox, cleanup)
            with run.loaded(self._data, self._identity, start) as trainee:
                yield trainee


@contextmanager
def _writing_to(job: Job) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"Cannot write to {error.filename or job.run.path}: {error.strerror}.") from None


def _examine(job: Job, listener: Listener | None) -> tuple[Survey, Identity]:
    settings, training = job.settings, job.settings.training
    check_model(settings)
    job.run.refuse_if_foreign()
    if settings.notify.urls:
        open_services(settings.notify.urls)
    if settings.model.quantization != "none":
        require("bitsandbytes", "quantize", f"model.quantization: {settings.model.quantization}")
    if training.optimizer != "adamw_torch":
        require("bitsandbytes", "quantize", f"training.optimizer: {training.optimizer}")
    if "tensorboard" in training.report_to:
        require("tensorboard", "tensorboard", "training.report_to")

    def tell(event: events.Loading) -> None:
        with suppress(Exception):  # no failure of a viewer stops the trainer
            if listener:
                listener(event, None)

    data = _survey_that_the_run_began_with(job) or checked_survey(settings.dataset, Progress(tell))
    files = [(Path(file).name, checksum) for file, checksum in data.fingerprints.items()]
    return data, Identity(mathematics(settings), files, settings.model.name)


def _survey_that_the_run_began_with(job: Job) -> Survey | None:
    """Return the cached survey to a worker that a supervisor starts in mid-run, so that no changed file stops it."""
    if not job.supervised or not (job.restarted or job.launch):
        return None
    past = recorded_state(job.run)
    goes_on = past.is_of(job.launch) if job.launch else job.resume == "auto"
    if not (goes_on and past.ready and past.checkpoints):
        return None
    return cached_survey(job.settings.dataset, past.ready.fingerprints)


def _announce(job: Job, start: Start, shelves: list[Path], journal: Journal) -> None:
    had_trained, steered = journal.state.step, _still_steered(journal.state, job)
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
    for shelf in shelves:
        journal.inform(f"Earlier work was moved to {shelf}")
    for checkpoint, damage in start.damaged.items():
        journal.emit(events.Checkpoint(step=checkpoint.step, status="damaged", message=damage))
    if had_trained and not start.saved:
        journal.warn(f"The run had reached step {had_trained}, but has no intact checkpoint. It starts again")


def _still_steered(past: RunState, job: Job) -> dict[str, Any]:
    """A live change outlasts a restart, unless the user has since given that setting a new value or a new flag."""
    if not (earlier := past.started):
        return {}
    given, newly_flagged = job.settings.flat(), set(job.flagged) - set(earlier.flagged)
    return {
        key: value
        for key, value in past.steered.items()
        if earlier.settings.get(key) == given.get(key) and key not in newly_flagged
    }
