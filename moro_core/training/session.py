"""One start of a trainer: check, take the run, train, and say how it ended. Torch is imported only after the checks."""

import os
import socket
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from moro_core.checkpoints.folder import Identity
from moro_core.config.changes import apply_changes, mathematics
from moro_core.data.survey import Survey, checked_survey
from moro_core.errors import BadInput, ExitCode, require
from moro_core.model.folder import check_model
from moro_core.run import events
from moro_core.run.faults import GaveUp, Halt, HardwareFault, NeedsRestart, StopRequested
from moro_core.run.journal import Journal, Listener, open_journal
from moro_core.run.notifier import open_services
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.tensorboard import TensorBoard
from moro_core.text import first_line
from moro_core.training.inbox import Inbox, StopFlag
from moro_core.training.job import Job
from moro_core.training.resume import Start, claimed_checkpoint_folder, plan_start
from moro_core.version import __version__


def check_job(job: Job, listener: Listener | None = None) -> None:
    """Raise what `run_job` would raise, without writing anything."""
    _, identity = _examine(job, listener)
    if not job.supervised:
        job.run.refuse_if_taken()
    plan_start(job, identity, recorded_state(job.run))


def run_job(job: Job, listener: Listener | None = None, stop: StopFlag | None = None) -> int:
    """Returns the exit code. Raises `BadInput` or `AlreadyFinished` only while the run is still untouched."""
    data, identity = _examine(job, listener)
    with ExitStack() as held:
        if not job.supervised:
            held.enter_context(job.run.locked())
        held.enter_context(claimed_checkpoint_folder(job))
        past = recorded_state(job.run)
        start = plan_start(job, identity, past)
        try:
            shelves = start.begin(job)
            state = RunState() if start.new_record else past
            journal = held.enter_context(open_journal(job.run, state, job.settings, listener))
            inbox = Inbox(job.run, journal, stop or StopFlag(), keeps_waiting=job.supervised)
        except OSError as error:
            raise BadInput(f"Cannot write to {error.filename or job.run.path}: {error.strerror}.") from None
        _announce(job, start, shelves, journal)

        def train() -> None:
            with closing(inbox), ExitStack() as cleanup:
                with journal.heartbeat.opaque():
                    _report_to_tensorboard(job, journal, held)
                    Progress(journal.emit, journal.pulse, inbox.collect).begin("Starting PyTorch")
                    from moro_core.training.language_run import LanguageRun

                    run = LanguageRun(job, journal, inbox, cleanup)
                run.train(data, identity, start)

        return _to_the_end(train, job, journal)


def stop_message(reason: StopRequested, state: RunState, job: Job) -> str:
    saved = f"from checkpoint {max(state.checkpoints)}" if state.checkpoints else "from the start"
    command = "The same command" + ", without --resume-from-checkpoint," * (job.resume != "auto")
    return f"Stopped {reason} after step {state.step}. {command} resumes {saved}."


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

    data = checked_survey(settings.dataset, Progress(tell))
    files = [(Path(file).name, checksum) for file, checksum in data.fingerprints.items()]
    return data, Identity(mathematics(settings), files, settings.model.name)


def _announce(job: Job, start: Start, shelves: list[Path], journal: Journal) -> None:
    had_trained, steered = journal.state.step, _still_steered(journal.state, job)
    journal.emit(
        events.Started(
            version=__version__,
            pid=os.getpid(),
            host=socket.gethostname(),
            settings=job.settings.flat(),
            flagged=[*job.flagged],
            steered=steered,
            supervisor_pid=os.getppid() if job.supervised else None,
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


def _report_to_tensorboard(job: Job, journal: Journal, held: ExitStack) -> None:
    if "tensorboard" not in job.settings.training.report_to:
        return
    try:
        journal.listeners.append(held.enter_context(closing(TensorBoard(job.run.tensorboard))))
    except Exception as error:  # no failure of a viewer stops the trainer
        journal.warn(f"Nothing is reported to TensorBoard: {first_line(error)}")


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


def _to_the_end(train: Callable[[], None], job: Job, journal: Journal) -> int:
    try:
        train()
    except StopRequested as reason:
        return journal.finish("stopped", ExitCode.STOPPED, stop_message(reason, journal.state, job))
    except NeedsRestart as reason:
        return _ask_for_a_new_process(reason, job, journal)
    except GaveUp as reason:
        return journal.finish("gave_up", ExitCode.GAVE_UP, str(reason))
    except Halt as reason:
        return journal.finish("crashed", ExitCode.CRASH, str(reason))
    except BadInput as problem:
        return journal.finish("crashed", ExitCode.BAD_INPUT, str(problem))
    except Exception as error:
        with suppress(OSError):
            job.run.crash_report.write_text(traceback.format_exc(), errors="backslashreplace")
        message = f"{type(error).__name__}: {first_line(error)} (the traceback is in {job.run.crash_report})"
        return journal.finish("crashed", ExitCode.CRASH, message)
    return journal.finish("done", ExitCode.DONE)


def _ask_for_a_new_process(reason: NeedsRestart, job: Job, journal: Journal) -> int:
    if job.supervised:
        journal.warn(str(reason))
        return ExitCode.RESTART
    if isinstance(reason, HardwareFault):
        advice = "The same command resumes on a free GPU, if there is one; `moro launch` moves by itself."
        return journal.finish("gave_up", ExitCode.GAVE_UP, f"{reason} {advice}", restartable=True)
    advice = "Only a new process can go on. The same command resumes; `moro launch` restarts by itself."
    return journal.finish("crashed", ExitCode.CRASH, f"{reason} {advice}", restartable=True)
