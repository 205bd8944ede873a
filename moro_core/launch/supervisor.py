"""Restarts a worker that died or hung. It writes to the journal only while no worker lives."""

import time
from contextlib import closing, suppress
from dataclasses import replace

from moro_core.errors import AlreadyFinished, BadInput, ExitCode
from moro_core.launch.job import Job
from moro_core.launch.process import Exit, Worker
from moro_core.launch.restarts import Restarts
from moro_core.launch.session import check_job
from moro_core.run import events
from moro_core.run.commands import Command, Inbox, Mailbox, StopFlag, send
from moro_core.run.faults import StopRequested
from moro_core.run.journal import Journal, Listener, open_journal
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.text import counted


class Supervisor:
    def __init__(self, job: Job, listener: Listener | None, stop: StopFlag) -> None:
        self._job, self._listener, self._stop = replace(job, supervised=True), listener, stop
        self._restarts, self._paused = Restarts(), False

    def run(self) -> int:
        with self._job.run.locked() as lock:
            self._refuse_stale_commands()
            while True:
                worker = Worker(self._job, lambda: self._job.run.heartbeat, locks=[lock])
                ending = worker.watch(self._stop)
                state = recorded_state(self._job.run)
                began = state.started is not None and state.started.pid == worker.pid
                if began and state.finished:
                    return state.finished.exit_code
                if self._job.run.was_deleted:
                    return ExitCode.CRASH
                refused = not began and ending.code in {ExitCode.DONE, ExitCode.CRASH, ExitCode.BAD_INPUT}
                if not began and not self._job.restarted and (refused or self._stop.reason):
                    return (ending.code or 0) if refused else ExitCode.STOPPED  # the run is as it was
                if began and state.state != "starting":
                    self._note_progress(state)
                with open_journal(self._job.run, state, self._job.settings, self._listener) as journal:
                    if refused:
                        code = ExitCode(ending.code or ExitCode.CRASH)
                        return journal.finish("crashed", code, f"The restart failed: {self._why_refused()}")
                    if (ended_with := self._recover(ending, journal, began)) is not None:
                        return ended_with

    def _refuse_stale_commands(self) -> None:
        """From here on, every command stands until a worker has answered it."""
        run = self._job.run
        with suppress(OSError), closing(Mailbox(run)) as mailbox:
            if mailbox.has_mail():
                with open_journal(run, recorded_state(run), self._job.settings, self._listener) as journal:
                    Inbox(journal, self._stop).open(run, keeps_waiting=False).close()

    def _why_refused(self) -> str:
        try:
            check_job(self._job)
        except (BadInput, AlreadyFinished) as problem:
            return str(problem)
        return f"the worker could not start. Its reason is on the terminal, or in {self._job.run.output}."

    def _note_progress(self, state: RunState) -> None:
        self._restarts.note_progress(state)
        self._paused = state.paused_by_command
        if state.certified:  # the run has a start of its own now
            self._job = replace(self._job, resume="auto")

    def _recover(self, ending: Exit, journal: Journal, began: bool) -> int | None:
        """Returns an exit code if the run ends here."""
        try:
            with closing(Inbox(journal, self._stop).open(self._job.run, keeps_waiting=True)) as inbox:
                if began and journal.state.stopping:
                    self._stop.request("on request")
                inbox.collect()
                if ending.code is None:
                    return journal.finish("gave_up", ExitCode.GAVE_UP, f"{ending.description} Restart the machine.")
                if self._restarts.count >= self._job.settings.cluster.max_restarts:
                    return journal.finish("gave_up", ExitCode.GAVE_UP, self._last_words(ending))
                self._restart(ending, journal, inbox)
                commands = [Command("pause")] * self._paused + list(inbox.waiting)
                inbox.waiting.clear()
        except StopRequested as reason:
            journal.warn(ending.description)
            return journal.finish("stopped", ExitCode.STOPPED, self._job.stop_message(str(reason), journal.state))
        for command in commands:
            send(self._job.run, command)
        return None

    def _restart(self, ending: Exit, journal: Journal, inbox: Inbox) -> None:
        self._job, seconds, state = replace(self._job, restarted=True), self._restarts.take_one(), journal.state
        journal.emit(
            events.Restart(
                step=state.step,
                cause=ending.cause,
                message=ending.description,
                attempt=self._restarts.count,
                wait_seconds=seconds,
                piece=ending.piece,
                injected=state.last_drill in {"hang", "crash"},
            )
        )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(0.1)
            inbox.collect()

    def _last_words(self, ending: Exit) -> str:
        advice = {
            "memory": "Free some RAM, raise --vram-safety-margin, or lower dataset.max_seq_length",
            "hang": "If its work is only slow, raise cluster.heartbeat_timeout",
        }.get(ending.cause, f"See {self._job.run.stacks}, and run `moro doctor`")
        return f"{ending.description} {counted(self._restarts.count, 'restart')} brought no progress. {advice}."
