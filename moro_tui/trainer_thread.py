"""The trainer, in a thread of the monitor's process. It never calls into the screen: the screen polls."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from moro_core.errors import AlreadyFinished, BadInput, ExitCode
from moro_core.launch.job import Job
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import last_beat
from moro_core.text import first_line, printable

_SECONDS_TO_BE_SURE = 1.0


class TrainerThread(threading.Thread):
    def __init__(self, make_job: Callable[[], Job]) -> None:
        super().__init__(name="moro-trainer")
        self._make_job = make_job
        self._job: Job | None = None  # as it was given: the trainer changes the settings of its own
        self._has_trained = self._restartable = False
        self._silent_since: float | None = None
        self.stop = StopFlag()
        self.directory: RunDirectory | None = None  # set once its journal is this start's
        self.exit_code: int = ExitCode.CRASH
        self.closing_line = ""

    @property
    def ended(self) -> bool:
        return self.ident is not None and not self.is_alive()

    @property
    def failed(self) -> bool:
        return self.exit_code not in {ExitCode.DONE, ExitCode.STOPPED}

    def is_hung(self) -> bool:
        """Whether the trainer hangs.

        It has to stay silent for a moment more, in case the whole process was suspended.
        """
        beat = last_beat(self.directory) if self.directory and self.is_alive() else None
        if beat is None or not beat.is_overdue:
            self._silent_since = None
            return False
        self._silent_since = self._silent_since or time.monotonic()
        return time.monotonic() - self._silent_since > _SECONDS_TO_BE_SURE

    def needs_a_new_process(self) -> bool:
        return (self.ended and self._restartable) or self.is_hung()

    def job_to_hand_over(self, *, after_fault: bool) -> Job | None:
        if self._job is None:
            return None
        return replace(self._job, resume="auto" if self._has_trained else self._job.resume, restarted=after_fault)

    def run(self) -> None:
        from moro_core.launch.session import run_job  # not before the first frame

        try:
            job = self._make_job()
            self._job = replace(job, settings=job.settings.model_copy(deep=True))
            self.exit_code = run_job(job, self._hear, self.stop)
        except AlreadyFinished as finished:
            self.exit_code, self.closing_line = ExitCode.DONE, printable(f"[INFO] {finished}")
            self.directory = self._job.run if self._job else None
        except BadInput as problem:
            self.exit_code, self.closing_line = ExitCode.BAD_INPUT, printable(f"[ERROR] {problem}")
        except Exception as error:
            self.closing_line = printable(f"[ERROR] {type(error).__name__}: {first_line(error)}")

    def _hear(self, event: events.Event, line: str | None) -> None:
        match event:
            case events.Started():
                self.directory = self._job.run if self._job else None
            case events.Step():
                self._has_trained = True
            case events.Finished():
                self.closing_line, self._restartable = line or "", event.restartable
