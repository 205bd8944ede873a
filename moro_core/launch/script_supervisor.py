"""The supervisor of a user's own script. It learns from the script which run that trains."""

import shutil
import time
from contextlib import ExitStack
from dataclasses import replace

from moro_core.errors import BadInput, ExitCode
from moro_core.launch.process import Exit, Worker
from moro_core.launch.supervisor import Supervisor
from moro_core.run import events
from moro_core.run.journal import open_journal
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.supervision import Supervision


class ScriptSupervisor(Supervisor):
    def run(self) -> int:
        supervision = self._supervision()
        with ExitStack() as cleanup, ExitStack() as lock:
            cleanup.callback(shutil.rmtree, supervision.links, ignore_errors=True)
            while True:
                started_at, ending = time.time(), self._run_once(supervision)
                if ending.code == ExitCode.DONE or not (run := supervision.run):
                    return self._exit_code(ending, has_trained=supervision.run is not None)
                if supervision.held != str(run.path):  # held between two processes, so that the run is not dead
                    lock.close()
                    lock.enter_context(run.locked())
                    self._job, supervision.held = replace(self._job, run=run), str(run.path)
                state = recorded_state(run)
                began = state.started is not None and state.started.time >= started_at
                if began and _is_over(state, ending):
                    return self._exit_code(ending, has_trained=True)
                if began and state.state != "starting":
                    self._note_progress(state)
                with open_journal(run, state, self._job.settings, self._listener) as journal:
                    if not began and ending.code == ExitCode.BAD_INPUT:
                        return journal.finish(
                            "crashed", ExitCode.BAD_INPUT, "The restart failed: see the script's output."
                        )
                    if (ended_with := self._recover(ending, journal, began)) is not None:
                        return ended_with

    def _supervision(self) -> Supervision:
        job = self._job
        given = job.settings.flat() | {"notify.urls": job.settings.notify.urls}
        drills = [f"{drill.kind}@{drill.step}" for drill in job.drills]
        run_dir = str(job.run.path) if job.run.path.is_absolute() else ""
        return Supervision(job.links, job.launch, {key: given[key] for key in job.flagged}, drills, run_dir)

    def _run_once(self, supervision: Supervision) -> Exit:
        try:
            worker = Worker(self._job, lambda: supervision.heartbeat, environment=supervision.environment())
        except OSError as error:
            raise BadInput(f"Cannot run {self._job.script[0]}: {error.strerror}.") from None
        ending = worker.watch(self._stop)
        worker.kill()  # its loader's workers hold the run's lock too
        supervision.withdraw()
        return ending

    def _exit_code(self, ending: Exit, *, has_trained: bool) -> int:
        if not has_trained and self._listener and not self._stop.reason:
            message = "The script opened no run with `with_healing` or `healed_steps`, so it is not started again"
            self._listener(events.Notice(level="warning", message=message), f"[WARN] {message}")
        code = ExitCode.CRASH if ending.code is None else ending.code
        return code if code >= 0 else ExitCode.STOPPED if self._stop.reason else 128 - code


def _is_over(state: RunState, ending: Exit) -> bool:
    """A failure after the training would only come again."""
    if not (end := state.finished):
        return False
    return end.status == "done" or (end.exit_code == ending.code and not end.restartable)
