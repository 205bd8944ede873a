"""The supervisor of a machine with several workers. It only starts and kills them: they recover by themselves."""

import os
import time
from contextlib import closing, suppress
from dataclasses import replace

from moro_core.config.layout import Layout
from moro_core.errors import BadInput, ExitCode
from moro_core.launch.echo import Echo
from moro_core.launch.job import Job
from moro_core.launch.slot import Slot
from moro_core.launch.store_host import StoreHost
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.journal import Listener, open_journal
from moro_core.run.loglines import log_line
from moro_core.run.members import Members
from moro_core.run.reader import recorded_state

_POLL_SECONDS, _SECONDS_TO_END = 0.05, 30.0


class Node:
    def __init__(self, job: Job, layout: Layout, listener: Listener | None, stop: StopFlag) -> None:
        self._job, self._layout, self._listener, self._stop = job, layout, listener, stop
        self._members, self._echo = Members(job.run), Echo(job.run, listener)

    def run(self) -> int:
        with closing(StoreHost(self._job.run, self._layout)) as store:
            self._let_an_ended_launch_go()
            with self._members.node(store.layout.flags) as launch, self._job.run.followed():
                self._job = replace(self._job, supervised=True, layout=store.layout, launch=launch.id)
                slots = [
                    Slot(replace(self._job, slot=slot, is_spare=slot >= self._layout.per_node), self._environment())
                    for slot in range(self._layout.processes)
                ]
                self._supervise(slots, store)
        finished = self._finished()
        return finished.exit_code if finished else self._leave(slots)

    def _supervise(self, slots: list[Slot], store: StoreHost) -> None:
        ended_at, told = None, set[Slot]()
        while not all(slot.is_retired for slot in slots):
            if self._finished():
                ended_at = ended_at or time.monotonic()
                for slot in slots if time.monotonic() - ended_at > _SECONDS_TO_END else ():
                    slot.kill()
            else:
                store.keep_up()
            state = self._echo.catch_up()
            for slot in slots:
                is_over = ended_at or (self._job.run.was_deleted and not slot.has_a_worker)
                stop = self._stop
                if is_over:
                    (stop := StopFlag()).request("as the run has ended")
                slot.tend(state, stop, self._layout.least_workers)
                if slot.is_retired and slot not in told and not self._stop.reason and not self._finished():
                    told.add(slot)
                    self._say("info", f"This node starts no worker in the place of one that has ended: {slot.why}")
            time.sleep(_POLL_SECONDS)

    def _finished(self) -> events.Finished | None:
        state = self._echo.catch_up()
        return state.finished if state.is_of(self._job.launch) else None

    def _leave(self, slots: list[Slot]) -> int:
        """Without a worker, in a run that no worker has ended. The last node to go puts that on record."""
        run, worst = self._job.run, min(slots, key=lambda slot: slot.code in {ExitCode.STOPPED, ExitCode.RETIRED})
        is_clean = bool(self._stop.reason) or worst.why.startswith("Drained")
        code = ExitCode.STOPPED if is_clean else ExitCode.GAVE_UP
        if worst.code == ExitCode.BAD_INPUT and not is_clean:
            code = ExitCode.BAD_INPUT
        if not run.has_members():
            with suppress(BadInput), run.locked():
                if (state := recorded_state(run)).is_of(self._job.launch) and not state.finished:
                    with open_journal(run, state, self._job.settings, self._listener) as journal:
                        if self._stop.reason:
                            message = self._job.stop_message(self._stop.reason, state)
                            return journal.finish("stopped", code, message)
                        return journal.finish("gave_up", code, f"No worker is left. The last: {worst.why}")
        if code == ExitCode.BAD_INPUT:
            raise BadInput(worst.why)
        self._say("info" if is_clean else "warning", "This node has left the run" + f": {worst.why}" * (not is_clean))
        return code

    def _let_an_ended_launch_go(self) -> None:
        deadline = time.monotonic() + 2 * _SECONDS_TO_END
        while time.monotonic() < deadline and self._job.run.has_members():
            state, launch = self._echo.catch_up(), self._members.launch()
            if launch and not (state.is_of(launch.id) and state.finished):
                return
            time.sleep(_POLL_SECONDS)

    def _environment(self) -> dict[str, str]:
        threads = max(1, len(os.sched_getaffinity(0)) // self._layout.per_node)
        return {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}

    def _say(self, level: events.NoticeLevel, message: str) -> None:
        """On this node's terminal alone."""
        if self._listener:
            notice = events.Notice(level=level, message=message)
            self._listener(notice, log_line(notice, self._echo.catch_up()))
