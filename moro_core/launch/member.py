"""The life of one of several workers: it loads, follows, and leads once it is elected. Torch is imported on the way."""

import os
import socket
import time
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

from moro_core.config.layout import LOOPBACK, Layout
from moro_core.data.survey import Survey
from moro_core.device.network import address_toward
from moro_core.distributed.membership import Membership, Waiter
from moro_core.errors import BadInput, ExitCode
from moro_core.launch.job import Job
from moro_core.launch.resume import Start
from moro_core.launch.session import Session, check_job, examine
from moro_core.run import events
from moro_core.run.commands import Command, StopFlag
from moro_core.run.faults import AllRestart, HardwareFault, Leaving, NeedsRestart, RunIsOver, StopRequested
from moro_core.run.heartbeat import WorkerStatus
from moro_core.run.journal import Listener
from moro_core.run.members import Members
from moro_core.run.reader import recorded_state
from moro_core.text import duration, first_line

if TYPE_CHECKING:
    from moro_core.distributed.replica import Follower


def run_member(job: Job, layout: Layout, listener: Listener | None, stop: StopFlag) -> int:
    """Train a job as one of several workers, and return the exit code."""
    survey, identity = examine(job, listener)
    status = WorkerStatus(events.Worker(rank=None, host=socket.gethostname(), pid=os.getpid()))
    session = Session(job, identity, listener, stop, status)
    with (
        job.run.followed(),
        closing(Membership(job.run, job.launch, job.name, layout, status, session.journal)) as membership,
        closing(session),  # before the lock is let go
    ):
        try:
            return session.to_the_end(Member(session, membership, survey).take_part)
        except Leaving as reason:
            membership.say_last(str(reason), is_drained=reason.is_drained)
            return reason.exit_code


class Member:
    """A worker's way into a run, and to its lead."""

    def __init__(self, session: Session, membership: Membership, survey: Survey) -> None:
        self.session, self.membership, self._survey = session, membership, survey
        self._journal, self._settings, self._layout = session.journal, session.job.settings, membership.layout

    def take_part(self) -> None:
        """Train, and tell a reason to leave the run from a reason to end it."""
        layout, stop = self._layout, self.session.inbox.stop
        try:
            self._train()
        except (AllRestart, RunIsOver):
            self.membership.members.forget(self.membership.name)  # so that it is not reported as lost
            raise
        except HardwareFault as fault:
            raise (fault if layout.is_torchruns else Leaving(str(fault))) from None
        except StopRequested as reason:
            if layout.most_nodes == 1 or layout.is_torchruns or not stop.signal or self._journal.state.stopping:
                raise
            raise Leaving(f"Stopped {reason}.", ExitCode.STOPPED) from None  # a signal is for this node alone
        except (NeedsRestart, BadInput) as reason:
            self.membership.say_last(str(reason))
            raise

    def _train(self) -> None:
        session, membership = self.session, self.membership
        self._reach_the_store()
        if not session.job.is_spare:
            self._take_a_rank()
        # Rank 0 begins the run at once, so that the run shows how far the loading is.
        start = self.begin() if membership.worker.rank == 0 and membership.take_the_lock(has_state=False) else None
        with session.importing_torch():
            from moro_core.launch.in_a_group import train_in_a_group
        train_in_a_group(self, self._survey, start)

    def _reach_the_store(self) -> None:
        """Wait for the store before all else, so that a node that is cut off holds no rank, and never the lock."""
        layout, seconds = self._layout, self._settings.cluster.collective_timeout
        deadline = time.monotonic() + seconds
        while True:
            try:
                if layout.port and not layout.is_torchruns:
                    socket.create_connection((layout.host, layout.port), timeout=1).close()
                self.membership.use_address(address_toward(layout.host, layout.port) if layout.port else LOOPBACK)
                return
            except OSError as error:
                why = f"The store at {layout.endpoint} is out of reach ({error.strerror or first_line(error)})."
            if time.monotonic() > deadline:
                raise NeedsRestart(f"{why} It has been for {duration(seconds)}. Launch on that machine too.")
            self.membership.say_last(why)
            self.session.inbox.collect()
            time.sleep(0.2)

    def _take_a_rank(self) -> bool:
        return self.membership.take_a_rank(self.session.job.slot, is_spare=self.session.job.is_spare)

    def wait_for_a_rank(self, waiter: Waiter) -> None:
        """Be a spare until a rank is free."""
        self.membership.read_the_journal()  # now, so that only the rest is left to read when time matters
        if not self._take_a_rank():
            self.membership.show("spare")
            waiter.without_a_timeout(self._take_a_rank)
        waiter.for_those_loading()

    def memory_kills(self) -> list[events.Restart | events.WorkerLost]:
        """Return the kills for lack of RAM that the launch has had so far."""
        past = self.membership.read_the_journal()
        return list(past.memory_kills) if past.is_of(self.membership.launch) else []

    def succeed_the_leader(self, follower: "Follower") -> Start | None:
        """Take over the run, from this worker's own state if that is the run's. Else return the start to go back to."""
        past = self.membership.read_the_journal()
        is_current = follower.version == (past.rewinds, past.step)
        is_a_step_ahead = bool(follower.record) and follower.version == (past.rewinds, past.step + 1)
        if not past.is_of(self.membership.launch) or not (is_current or is_a_step_ahead):
            start = self.begin()
            if follower.has_trained and not start.saved:
                raise NeedsRestart("No checkpoint is left, so the model is loaded anew.")
            return start
        self.session.take_over(past)
        if is_a_step_ahead:  # the leader has died between its order to commit and its record of the step
            recorded = past.data_loss.entries[-len(follower.record) :]
            for event in (event for event in follower.record if event not in recorded):
                self._journal.emit(event)
        self._lead(stopping=past.stopping, drill=None)
        follower.write_pending_events()
        return None

    def begin(self) -> Start:
        """Begin to write the run, from a checkpoint. A pause or a stop that the last leader was given still holds."""
        past = self.membership.read_the_journal()
        goes_on = past.is_of(self.membership.launch)
        paused, stopping, drill = past.paused_by_command, past.stopping, past.last_drill
        start = self.session.begin(past)
        if goes_on and paused:
            self.session.inbox.waiting.append(Command("pause"))
        self._lead(stopping=goes_on and stopping, drill=drill)
        return start

    def _lead(self, *, stopping: bool, drill: str | None) -> None:
        self.membership.show_as_leader()
        self.membership.report_the_dead(drill=drill)
        if stopping:
            self.session.inbox.stop.request()


def torchruns_layout() -> Layout | None:
    """Return the layout that torchrun has set up, if this is one of several workers of torchrun's."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or (size := _number("WORLD_SIZE")) == 1:
        return None
    per_node = _number("LOCAL_WORLD_SIZE")
    nodes, uneven = divmod(size, per_node)
    if uneven:
        raise BadInput("Give torchrun the same --nproc-per-node on every machine.")
    host = LOOPBACK if nodes == 1 else os.environ["MASTER_ADDR"]
    return Layout(per_node, nodes, nodes, host=host, port=_number("MASTER_PORT"), rank=_number("RANK"))


def run_under_torchrun(job: Job, layout: Layout, listener: Listener | None, stop: StopFlag) -> int:
    """Train a job as a worker of torchrun, whose agent stands in for moro's supervisor."""
    job = replace(job, layout=layout, name=Members.new_name(), slot=_number("LOCAL_RANK"))
    if job.resume != "auto" and layout.most_nodes > 1:
        raise BadInput(
            f"torchrun would pass --resume-from-checkpoint {job.resume} again whenever a machine comes or goes. "
            "Leave it out and choose another --run-dir, or use `moro launch`."
        )
    if _number("TORCHELASTIC_RESTART_COUNT"):  # its agent takes every exit code but 0 for a failure
        past = recorded_state(job.run)
        if (end := past.finished) and (past.stopping or (end.status == "gave_up" and not end.restartable)):
            return end.exit_code
        job = replace(job, resume="auto")
    check_job(job)
    with Members(job.run).node(layout.flags) as launch:
        return run_member(replace(job, launch=launch.id), layout, listener, stop)


def _number(name: str) -> int:
    return int(os.environ.get(name, 0))
