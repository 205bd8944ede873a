"""How a trainer's end is put on record, and the exit code that it gives."""

import traceback
from collections.abc import Callable
from contextlib import suppress

from moro_core.device.errors import classify
from moro_core.errors import BadInput, ExitCode
from moro_core.run.faults import GaveUp, Halt, HardwareFault, Leaving, NeedsRestart, StopRequested
from moro_core.run.journal import Journal
from moro_core.run.state import RunState
from moro_core.text import first_line
from moro_core.training.job import Job


def stop_message(reason: StopRequested, state: RunState, job: Job) -> str:
    saved = f"from checkpoint {max(state.checkpoints)}" if state.checkpoints else "from the start"
    command = "The same command" + ", without --resume-from-checkpoint," * (job.resume != "auto" and not job.script)
    return f"Stopped {reason} after step {state.step}. {command} resumes {saved}."


def to_the_end(train: Callable[[], None], job: Job, journal: Journal) -> int:
    try:
        train()
    except Leaving:
        raise
    except Exception as error:
        return record_the_end(error, job, journal)
    return journal.finish("done", ExitCode.DONE)


def record_the_end(error: BaseException, job: Job, journal: Journal) -> int:
    match error:
        case StopRequested():
            return journal.finish("stopped", ExitCode.STOPPED, stop_message(error, journal.state, job))
        case NeedsRestart():
            return _ask_for_a_new_process(error, job, journal)
        case GaveUp():
            return journal.finish("gave_up", ExitCode.GAVE_UP, str(error))
        case Halt():
            return journal.finish("crashed", ExitCode.CRASH, str(error))
        case BadInput():
            return journal.finish("crashed", ExitCode.BAD_INPUT, str(error))
        case _ if classify(error) in {"oom", "host_oom"} and not job.script:
            reason = NeedsRestart(f"Memory ran out between two passes: {first_line(error).rstrip('.')}.")
            return _ask_for_a_new_process(reason, job, journal)
    with suppress(OSError):
        job.run.crash_report.write_text("".join(traceback.format_exception(error)), errors="backslashreplace")
    message = f"{type(error).__name__}: {first_line(error)} (the traceback is in {job.run.crash_report})"
    return journal.finish("crashed", ExitCode.CRASH, message, restartable=bool(job.script))


def _ask_for_a_new_process(reason: NeedsRestart, job: Job, journal: Journal) -> int:
    if job.supervised:
        journal.warn(str(reason))
        return ExitCode.RESTART
    if isinstance(reason, HardwareFault):
        advice = "The same command resumes on a free GPU, if there is one; `moro launch` moves by itself."
        return journal.finish("gave_up", ExitCode.GAVE_UP, f"{reason} {advice}", restartable=True)
    advice = "Only a new process can go on. The same command resumes; `moro launch` restarts by itself."
    return journal.finish("crashed", ExitCode.CRASH, f"{reason} {advice}", restartable=True)
