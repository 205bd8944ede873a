"""The supervisor: it starts workers, kills those that hang, and starts others in the place of those that end.

One loop does that for a single worker, a user's script and a machine with several workers. They differ only in who
records a loss and decides on the run's end, which a `Policy` says.
"""

import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from moro_core.errors import AlreadyFinished, BadInput, ExitCode
from moro_core.launch.job import Job
from moro_core.launch.node import Node
from moro_core.launch.process import Exit, Launcher, Slot, Standby, WorkerProcess
from moro_core.launch.session import check_job
from moro_core.launch.waiting import wait_for_its_turn
from moro_core.run import events
from moro_core.run.commands import Command, Inbox, Mailbox, StopFlag, send
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.journal import Journal, Listener, open_journal
from moro_core.run.reader import recorded_state
from moro_core.run.state import RunState
from moro_core.run.supervision import Supervision

_POLL_SECONDS = 0.05


class Policy(Protocol):
    """What a supervisor does beside running processes."""

    @property
    def slots(self) -> Sequence[Slot]: ...

    @property
    def launcher(self) -> Launcher: ...

    def heartbeat_of(self, slot: Slot) -> Path: ...

    def poll(self) -> bool:
        """Do what is due, and return whether the workers have to stop."""

    def prepare_a_start(self, slot: Slot) -> bool:
        """Get ready for a slot's next process, and return whether it is wanted now."""

    def after_exit(self, slot: Slot, process: WorkerProcess, ending: Exit) -> None:
        """Record how a process has ended, and schedule a restart if another is to follow it."""

    def exit_code(self) -> int:
        """Return the supervisor's exit code, once no slot is left."""


def supervise(job: Job, listener: Listener | None, stop: StopFlag) -> int:
    """Keep a job's workers running until the run ends or they are given up, and return the exit code."""
    if job.after and (code := wait_for_its_turn(job, listener, stop)) is not None:
        return code
    with ExitStack() as held:
        policy, standby = _policy_for(replace(job, supervised=True), listener, stop, held), Standby()
        held.callback(standby.close)
        while not all(slot.is_retired for slot in policy.slots):
            must_stop = policy.poll()
            for slot in policy.slots:
                if (process := slot.process) and (ending := process.poll(must_stop=must_stop)):
                    slot.vacate()
                    policy.after_exit(slot, process, ending)
                    if ending.cause == "memory":
                        standby.give_up()
                elif slot.is_due and policy.prepare_a_start(slot):
                    started = standby.take() or policy.launcher.start()
                    slot.occupy(WorkerProcess(slot.job, started, partial(policy.heartbeat_of, slot)))
            may_restart = job.settings.cluster.max_restarts and not must_stop
            has_trained = any(slot.process and slot.process.has_trained for slot in policy.slots)
            if may_restart and has_trained and not job.script:
                standby.keep_ready(policy.launcher)
            time.sleep(_POLL_SECONDS)
    return policy.exit_code()


def _policy_for(job: Job, listener: Listener | None, stop: StopFlag, held: ExitStack) -> Policy:
    if job.layout:
        return Node(job, job.layout, listener, stop, held)
    return (_Script if job.script else _BuiltIn)(job, listener, stop, held)


class _Downtime(NamedTuple):
    """The time between two processes, in which the supervisor writes the journal and takes the commands."""

    journal: Journal
    inbox: Inbox
    ending: Exit


class _OneWorker:
    """What the policies for a single process share. They write to the journal only while no process lives."""

    def __init__(self, job: Job, listener: Listener | None, stop: StopFlag, held: ExitStack) -> None:
        self._slot, self._listener, self._stop = Slot(job), listener, stop
        self.slots, self._code, self._paused = [self._slot], int(ExitCode.CRASH), False
        self._downtime: _Downtime | None = None
        self._until_the_restart = held.enter_context(ExitStack())

    def poll(self) -> bool:
        if downtime := self._downtime:
            try:
                downtime.inbox.collect()
            except StopRequested as reason:
                downtime.journal.warn(downtime.ending.description)
                message = self._slot.job.stop_message(str(reason), downtime.journal.state)
                self._finish(downtime, "stopped", ExitCode.STOPPED, message)
            except Halt as reason:
                self._finish(downtime, "crashed", ExitCode.CRASH, str(reason))
        return self._stop.reason is not None

    def prepare_a_start(self, slot: Slot) -> bool:
        """Pass on the commands that came meanwhile, and a pause that the last process was in."""
        if downtime := self._downtime:
            waiting = [Command("pause"), *downtime.inbox.waiting] if self._paused else [*downtime.inbox.waiting]
            downtime.inbox.waiting.clear()
            self._end_the_downtime()
            for command in waiting:
                send(slot.job.run, command)
        return True

    def exit_code(self) -> int:
        return self._code

    def _recover(self, ending: Exit, state: RunState, *, began: bool, refusal: str = "") -> None:
        """Schedule a restart, or end the run. `began` says whether the process had taken the run."""
        slot = self._slot
        if began and state.state != "starting":
            slot.note_progress(state)
            self._paused = state.paused_by_command
            if state.certified:  # the run has a start of its own now
                slot.change_job(resume="auto")
        journal = self._until_the_restart.enter_context(
            open_journal(slot.job.run, state, slot.job.settings, self._listener)
        )
        if refusal:
            self._end(
                journal.finish("crashed", ExitCode(ending.code or ExitCode.CRASH), f"The restart failed: {refusal}")
            )
            return
        inbox = self._until_the_restart.enter_context(
            closing(Inbox(journal, self._stop).open(slot.job.run, keeps_waiting=True))
        )
        self._downtime = _Downtime(journal, inbox, ending)
        if began and state.stopping:
            self._stop.request()
        self.poll()
        if not self._downtime:
            return
        if ending.code is None or slot.is_out_of_restarts:
            self._finish(self._downtime, "gave_up", ExitCode.GAVE_UP, self._why_it_gives_up(ending))
            return
        seconds = slot.schedule_a_restart()
        journal.emit(
            events.Restart(
                step=state.step,
                cause=ending.cause,
                message=ending.description,
                attempt=slot.restarts,
                wait_seconds=seconds,
                piece=ending.micro_batch,
                injected=state.last_drill in {"hang", "crash"},
            )
        )

    def _finish(self, downtime: _Downtime, status: events.Status, code: ExitCode, message: str) -> None:
        downtime.inbox.close()  # its refusals come before the end of the run
        self._end(downtime.journal.finish(status, code, message))

    def _end(self, code: int) -> None:
        self._code = code
        self._slot.vacate()
        self._end_the_downtime()

    def _end_the_downtime(self) -> None:
        self._downtime = None
        self._until_the_restart.close()

    def _why_it_gives_up(self, ending: Exit) -> str:
        if ending.code is None:
            return f"{ending.description} Restart the machine."
        advice = {
            "memory": "Free some RAM, raise --vram-safety-margin, or lower dataset.max_seq_length",
            "hang": "If its work is only slow, raise cluster.heartbeat_timeout",
        }.get(ending.cause, f"See {self._slot.job.run.stacks}, and run `moro doctor`")
        return f"{ending.description} {self._slot.no_progress} {advice}."


class _BuiltIn(_OneWorker):
    """The policy for one worker of moro's own. The supervisor holds the run's lock, and each worker inherits it."""

    def __init__(self, job: Job, listener: Listener | None, stop: StopFlag, held: ExitStack) -> None:
        super().__init__(job, listener, stop, held)
        self.launcher = Launcher(inherited=[held.enter_context(job.run.locked())])
        # Commands that were meant for a dead trainer are refused. From here on, each stands until it is answered.
        with suppress(OSError), closing(Mailbox(job.run)) as mailbox:
            if mailbox.has_mail():
                with open_journal(job.run, recorded_state(job.run), job.settings, listener) as journal:
                    Inbox(journal, stop).open(job.run, keeps_waiting=False).close()

    def heartbeat_of(self, slot: Slot) -> Path:
        return slot.job.run.heartbeat

    def after_exit(self, slot: Slot, process: WorkerProcess, ending: Exit) -> None:
        state = recorded_state(slot.job.run)
        began = state.started is not None and state.started.pid == process.pid
        was_refused = not began and ending.code in {ExitCode.DONE, ExitCode.CRASH, ExitCode.BAD_INPUT}
        if began and state.finished:
            self._end(state.finished.exit_code)
        elif slot.job.run.was_deleted:
            self._end(ExitCode.CRASH)
        elif not began and not slot.job.restarted and (was_refused or self._stop.reason):  # the run is as it was
            self._end((ending.code or 0) if was_refused else ExitCode.STOPPED)
        else:
            self._recover(ending, state, began=began, refusal=self._why_refused() if was_refused else "")

    def _why_refused(self) -> str:
        try:
            check_job(self._slot.job)
        except (BadInput, AlreadyFinished) as problem:
            return str(problem)
        return f"the worker could not start. Its reason is on the terminal, or in {self._slot.job.run.output}."


class _Script(_OneWorker):
    """The policy for a user's script, which tells the supervisor which run it trains."""

    def __init__(self, job: Job, listener: Listener | None, stop: StopFlag, held: ExitStack) -> None:
        super().__init__(job, listener, stop, held)
        given = job.settings.flat() | {"notify.urls": job.settings.notify.urls}
        flags = {key: given[key] for key in job.flagged}
        run_dir = str(job.run.path) if job.run.path.is_absolute() else ""
        self._supervision = Supervision(job.links, job.launch, flags, list(map(str, job.drills)), run_dir)
        held.callback(shutil.rmtree, job.links, ignore_errors=True)
        self._lock = held.enter_context(ExitStack())

    @property
    def launcher(self) -> Launcher:
        return Launcher(self._slot.job.script, environment=self._supervision.environment())

    def heartbeat_of(self, slot: Slot) -> Path:
        return self._supervision.heartbeat

    def after_exit(self, slot: Slot, process: WorkerProcess, ending: Exit) -> None:
        process.kill()  # the workers of its DataLoader hold the run's lock too
        self._supervision.withdraw()
        if not (run := self._supervision.run) and self._listener and not self._stop.reason:
            message = "The script opened no run with `with_healing` or `healed_steps`, so it is not started again"
            self._listener(events.Notice(level="warning", message=message), f"[WARN] {message}")
        if not run or ending.code == ExitCode.DONE:
            self._end(self._as_a_shell_reports(ending.code))
            return
        if self._supervision.held != str(run.path):  # held between two processes, so that the run is not dead
            self._lock.close()
            self._lock.enter_context(run.locked())
            self._supervision = msgspec.structs.replace(self._supervision, held=str(run.path))
            slot.change_job(run=run)
        state = recorded_state(run)
        began, end = state.started is not None and state.started.time >= process.started_at, state.finished
        # A failure after the training, or one that moro has given as final, would only come again.
        if began and end and end.status == "done":
            self._end(self._as_a_shell_reports(ending.code))
        elif began and end and not end.restartable and ending.code in (end.exit_code, ExitCode.CRASH):
            self._end(end.exit_code)  # which torchrun turns into that of a crash
        else:
            was_refused = not began and ending.code == ExitCode.BAD_INPUT
            self._recover(ending, state, began=began, refusal="see the script's output." if was_refused else "")

    def _as_a_shell_reports(self, code: int | None) -> int:
        if code is None:
            return ExitCode.CRASH
        if code >= 0:
            return code
        return ExitCode.STOPPED if self._stop.reason else 128 - code
