"""The life of one of several workers, from before torch is imported to its exit code."""

import socket
import time
from contextlib import closing

from moro_core.cluster.faults import AllStartAgain, RunIsOver
from moro_core.cluster.presence import Presence
from moro_core.cluster.succession import Succession
from moro_core.config.layout import Layout
from moro_core.device.network import address_toward
from moro_core.errors import BadInput, ExitCode
from moro_core.run.faults import HardwareFault, Leaving, NeedsRestart, StopRequested
from moro_core.run.journal import Listener
from moro_core.text import duration, first_line
from moro_core.training.ending import to_the_end
from moro_core.training.inbox import StopFlag
from moro_core.training.job import Job
from moro_core.training.session import LanguageSession


def run_member(job: Job, layout: Layout, listener: Listener | None, stop: StopFlag) -> int:
    with closing(LanguageSession(job, listener, stop)) as session:
        session.held.enter_context(job.run.followed())
        presence = Presence(job, layout, session.journal, session.held)
        try:
            return to_the_end(lambda: _take_part(session, presence), job, session.journal)
        except Leaving as reason:
            presence.say_last(str(reason))
            return reason.exit_code


def _take_part(session: LanguageSession, presence: Presence) -> None:
    layout, succession = presence.layout, Succession(session, presence)
    try:
        _reach_the_store(session, presence)
        if not session.job.stands_by:
            presence.take_a_rank()
        # Early, so that the run shows how far the loading is.
        start = succession.begin() if presence.worker.rank == 0 and succession.take_the_lock(has_state=False) else None
        with session.trainee(start) as trainee:
            from moro_core.cluster.roles import Roles

            Roles(trainee, session, presence, succession).play(start)
    except (AllStartAgain, RunIsOver):
        presence.members.forget(presence.name)  # it is no casualty
        raise
    except HardwareFault as fault:
        raise (fault if layout.is_torchruns else Leaving(str(fault))) from None
    except StopRequested as reason:
        if layout.most_nodes == 1 or layout.is_torchruns or session.journal.state.stopping:
            raise
        raise Leaving(f"Stopped {reason}.", ExitCode.STOPPED) from None  # a signal is for this node alone
    except (NeedsRestart, BadInput) as reason:
        presence.say_last(str(reason))
        raise


def _reach_the_store(session: LanguageSession, presence: Presence) -> None:
    """First of all, so that a node that is cut off holds no rank, and never the run's lock."""
    layout, seconds = presence.layout, session.job.settings.cluster.collective_timeout
    deadline = time.monotonic() + seconds
    while True:
        try:
            if not layout.is_torchruns:
                socket.create_connection((layout.host, layout.port), timeout=1).close()
            presence.reaches_the_others_from(address_toward(layout.host, layout.port))
            return
        except OSError as error:
            why = f"The store at {layout.endpoint} is out of reach ({error.strerror or first_line(error)})."
        if time.monotonic() > deadline:
            raise NeedsRestart(f"{why} It has been for {duration(seconds)}. Launch on that machine too.")
        presence.say_last(why)
        session.inbox.collect()
        time.sleep(0.2)
