"""One start of a trainer: check, take the run, train, and say how it ended. Torch is imported only after the checks."""

import os
import socket
import traceback
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from moro_core.checkpoints.folder import Identity
from moro_core.config.changes import apply_changes, mathematics
from moro_core.data.survey import Survey, survey
from moro_core.errors import BadInput, ExitCode
from moro_core.run import events
from moro_core.run.faults import GaveUp, Halt, StopRequested
from moro_core.run.journal import Journal, Listener
from moro_core.run.progress import Progress
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.text import first_line
from moro_core.training.inbox import Inbox, StopFlag
from moro_core.training.job import Job
from moro_core.training.resume import Start, claimed_checkpoint_folder, plan_start
from moro_core.version import __version__


def run_job(job: Job, listener: Listener | None = None, stop: StopFlag | None = None) -> events.Finished:
    """Raises `BadInput` or `AlreadyFinished` only while the run is still untouched. Later failures are events."""
    settings, run = job.settings, job.run
    _check_model_folder(settings.model.name)
    data = survey(settings.dataset)
    files = [(path.name, checksum) for path, checksum in data.fingerprints.items()]
    identity = Identity(mathematics(settings), files, settings.model.name)

    with run.locked(), claimed_checkpoint_folder(job):
        past = RunReader(run).catch_up()
        start = plan_start(job, identity, past)
        try:
            shelves = start.begin(job)
            journal = Journal(run, RunState() if start.new_record else past, listener)
            inbox = Inbox(run, journal, stop or StopFlag())
        except OSError as error:
            raise BadInput(f"Cannot write to {error.filename or run.path}: {error.strerror}.") from None
        with closing(journal):
            _announce(job, start, shelves, journal)
            finished = _train(job, data, identity, start, journal, inbox)
            journal.emit(finished)
            return finished


def _check_model_folder(name: str) -> None:
    folder = Path(name)
    if folder.is_absolute() and not os.path.isfile(folder / "config.json"):  # noqa: PTH113 (never raises)
        raise BadInput(f"model.name: {name} is not a model's folder: it holds no config.json.")


def _announce(job: Job, start: Start, shelves: list[Path], journal: Journal) -> None:
    had_trained, given = journal.state.step, job.settings.flat()
    steered = _still_steered(journal.state, job)
    host = socket.gethostname()
    journal.emit(
        events.Started(
            version=__version__, pid=os.getpid(), host=host, settings=given, flagged=[*job.flagged], steered=steered
        )
    )
    journal.inform(f"Run directory: {job.run.path}")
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


def _train(job: Job, data: Survey, identity: Identity, start: Start, journal: Journal, inbox: Inbox) -> events.Finished:
    state = journal.state
    status: events.Status = "crashed"
    try:
        with closing(inbox), ExitStack() as cleanup:
            Progress(journal, inbox.collect).begin("Starting PyTorch")
            from moro_core.training.language_run import LanguageRun

            LanguageRun(job, journal, inbox, cleanup).train(data, identity, start)
        status, code, message = "done", ExitCode.DONE, ""
    except StopRequested as reason:
        saved = f"from checkpoint {max(state.checkpoints)}" if state.checkpoints else "from the start"
        command = "The same command" + ", without --resume-from-checkpoint," * (job.resume != "auto")
        message = f"Stopped {reason} after step {state.step}. {command} resumes {saved}."
        status, code = "stopped", ExitCode.STOPPED
    except GaveUp as reason:
        status, code, message = "gave_up", ExitCode.GAVE_UP, str(reason)
    except Halt as reason:
        code, message = ExitCode.CRASH, str(reason)
    except BadInput as problem:
        code, message = ExitCode.BAD_INPUT, str(problem)
    except Exception as error:
        with suppress(OSError):
            job.run.crash_report.write_text(traceback.format_exc(), errors="backslashreplace")
        message = f"{type(error).__name__}: {first_line(error)} (the traceback is in {job.run.crash_report})"
        code = ExitCode.CRASH
    return events.Finished(
        status=status,
        step=state.step,
        exit_code=int(code),
        samples_clamped=state.data_loss.samples_clamped,
        samples_skipped=state.data_loss.samples_skipped,
        tokens_dropped=state.data_loss.tokens_dropped,
        message=message,
    )
