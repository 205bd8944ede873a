"""The trainer, in a thread of the monitor's process. It never calls into the screen: the screen polls."""

import threading
from collections.abc import Callable

from moro_core.errors import AlreadyFinished, BadInput, ExitCode
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.text import first_line, printable
from moro_core.training.inbox import StopFlag
from moro_core.training.job import Job
from moro_core.training.session import run_job


class TrainerThread(threading.Thread):
    def __init__(self, make_job: Callable[[], Job]) -> None:
        super().__init__(name="moro-trainer")
        self._make_job = make_job
        self._job: Job | None = None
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

    def run(self) -> None:
        try:
            self._job = self._make_job()
            self.exit_code = run_job(self._job, self._hear, self.stop)
        except AlreadyFinished as finished:
            self.exit_code, self.closing_line = ExitCode.DONE, printable(f"[INFO] {finished}")
            self.directory = self._job.run if self._job else None
        except BadInput as problem:
            self.exit_code, self.closing_line = ExitCode.BAD_INPUT, printable(f"[ERROR] {problem}")
        except Exception as error:
            self.closing_line = printable(f"[ERROR] {type(error).__name__}: {first_line(error)}")

    def _hear(self, event: events.Event, line: str | None) -> None:
        if isinstance(event, events.Started):
            self.directory = self._job.run if self._job else None
        elif isinstance(event, events.Finished):
            self.closing_line = line or ""
