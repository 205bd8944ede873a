"""One place for a worker on a node: its process, and whether another is to follow it."""

import time
from dataclasses import replace
from functools import partial

from moro_core.errors import ExitCode
from moro_core.launch.job import Job
from moro_core.launch.process import Exit, Worker
from moro_core.launch.restarts import Restarts
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.heartbeat import read_beat
from moro_core.run.members import Members
from moro_core.run.state import RunState
from moro_core.text import counted

_FOR_GOOD = {ExitCode.RETIRED, ExitCode.BAD_INPUT, None}
_CAUSES: dict[int | None, events.LossCause] = {ExitCode.STOPPED: "stopped", ExitCode.RETIRED: "evicted"}


class Slot:
    def __init__(self, job: Job, environment: dict[str, str]) -> None:
        self._job, self._environment, self._members = job, environment, Members(job.run)
        self._restarts = Restarts()
        self._worker: Worker | None = None
        self._due_at: float | None = 0.0  # None: no worker is to follow
        self._is_wanted = True  # as against only for a run that is short of workers
        self.code: int | None = None  # of the last worker, with
        self.why = ""

    @property
    def is_retired(self) -> bool:
        return self._worker is None and self._due_at is None

    @property
    def has_a_worker(self) -> bool:
        return self._worker is not None

    def tend(self, state: RunState, stop: StopFlag, least_workers: int) -> None:
        if self._worker:
            if ending := self._worker.poll(stop):
                self._worker = None
                self._after(ending, state)
        elif stop.reason:
            self._due_at = None
        elif self._is_due and (self._is_wanted or len(self._members.living()) < least_workers):
            self._job = replace(self._job, name=Members.new_name())
            heartbeat = partial(self._members.path_of, self._job.name)
            self._worker = Worker(self._job, heartbeat, environment=self._environment)

    def kill(self) -> None:
        if self._worker:
            self._worker.kill()

    @property
    def _is_due(self) -> bool:
        return self._due_at is not None and time.monotonic() >= self._due_at

    def _after(self, ending: Exit, state: RunState) -> None:
        job, beat = self._job, read_beat(self._members.path_of(self._job.name))
        card = beat.status if beat else None
        spoke = card.last_words if card and ending.cause in {"crash", "device"} and (ending.code or 0) > 0 else ""
        self.code, self.why = ending.code, spoke or ending.description
        self._members.note_ending(
            job.name, events.Ending(_CAUSES.get(ending.code, ending.cause), self.why, ending.piece)
        )
        if card is None or card.worker.memory_mb:  # what others achieve while it fails to load is not its progress
            self._restarts.note_progress(state)
        if ending.code in _FOR_GOOD:
            self._due_at = None
        elif self._restarts.count >= job.settings.cluster.max_restarts:
            self._due_at = None
            self.why += f" {counted(self._restarts.count, 'restart')} brought no progress."
        else:
            self._due_at = time.monotonic() + self._restarts.take_one()
            self._is_wanted = job.settings.cluster.recovery != "elastic" or ending.code == ExitCode.RESTART
            had_a_rank = card is not None and card.worker.rank is not None
            self._job = replace(job, restarted=True, is_spare=job.is_spare or had_a_rank)
