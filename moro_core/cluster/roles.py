"""What a loaded worker does: it stands by as a spare, follows, and leads once it is first in its team."""

import time
import zlib
from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
import torch

from moro_core.cluster.faults import AllStartAgain, Broken, TimedOut
from moro_core.cluster.follower import Follower
from moro_core.cluster.leader import Leader
from moro_core.cluster.meeting import Meeting, Placed, Rendezvous
from moro_core.cluster.messages import Hello, Regroup, Standing, as_of_now
from moro_core.cluster.patience import Patience
from moro_core.cluster.presence import Presence
from moro_core.cluster.roster import Roster, restarts_all
from moro_core.cluster.succession import Succession
from moro_core.cluster.team import Team
from moro_core.run.faults import NeedsRestart
from moro_core.training.leading import lead
from moro_core.training.resume import Start
from moro_core.training.session import Session
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee

_POLL_SECONDS = 0.1


class Roles:
    def __init__(self, trainee: Trainee[Any], session: Session, presence: Presence, succession: Succession) -> None:
        self._trainee, self._session, self._presence, self._succession = trainee, session, presence, succession
        self._around, self._journal = trainee.surroundings, session.journal
        presence.worker.device = self._around.budget.memory.name

    def play(self, start: Start | None) -> None:
        """With a `start`, this worker has begun the run, and leads from the outset."""
        team = None
        if not start:
            self._stand_by()
            team, start = self._follow_until_first()
            self._around.budget.tell_again()
        lead(self._trainee, self._session.job, self._session.inbox, start, lambda timeline: self._lead(timeline, team))

    @cached_property
    def _meeting(self) -> Meeting:
        launch = self._session.job.launch
        if self._presence.layout.is_torchruns:
            return Placed(launch)
        return Rendezvous(self._presence, launch, self._around.settings.cluster.heartbeat_timeout)

    def _stand_by(self) -> None:
        self._succession.past()  # now, so that only the rest is left to read when time matters
        if not self._presence.take_a_rank():
            self._presence.show("spare")
            self._wait(self._presence.take_a_rank)
        if (past := self._succession.past()).is_of(self._session.job.launch):
            self._journal.state.memory_kills = list(past.memory_kills)
        self._wait_for_those_loading()

    def _follow_until_first(self) -> tuple[Team, Start | None]:
        follower, presence = Follower(self._trainee, self._presence), self._presence
        while True:
            team = Team.gather(self._meeting, presence, self._trainee, self._hello(follower.standing))
            try:
                if team.place:
                    follower.serve(team)
                elif self._wins_the_lock(team, follower):
                    return team, self._succeed(follower)
                team.close()
            except Broken:
                team.close()
                if restarts_all(presence, self._around.settings.cluster.recovery):
                    self._let_the_leader_end()
                    raise AllStartAgain from None
                self._succession.past()

    def _wins_the_lock(self, team: Team, follower: Follower) -> bool:
        """Whoever holds it may be frozen, or on its way to the meeting."""
        won: list[bool] = []

        def is_settled() -> bool:
            if not won and self._succession.take_the_lock(has_state=follower.standing is not None):
                won.append(True)
            return bool(won) or team.has_callers

        try:
            team.wait(is_settled)
        except TimedOut:
            host, pid = self._succession.past().writer
            raise NeedsRestart(f"Process {pid} on {host} is silent, and still holds the run's lock. End it.") from None
        if not won:
            team.tell(Regroup())
        return bool(won)

    def _succeed(self, follower: Follower) -> Start | None:
        if self._succession.take_over(follower.standing, follower.record):
            for news in follower.news:
                self._journal.emit(as_of_now(news, self._journal.state.step))
            return None
        start = self._succession.begin()
        if follower.has_trained and not start.saved:
            raise NeedsRestart("No checkpoint is left, so the model is loaded anew.")
        return start

    def _lead(self, timeline: Timeline, team: Team | None) -> Leader:
        def hello() -> Hello:
            return self._hello(Standing(self._journal.state.rewinds, self._journal.state.step))

        self._presence.card.has_state = True
        if not team:
            self._wait_for_those_loading()
        roster = Roster(self._trainee, self._presence, self._meeting, hello, team)
        return Leader(self._trainee, timeline, self._presence, roster)

    def _let_the_leader_end(self) -> None:
        """It may be saving, and torchrun would kill it as soon as another worker has ended."""
        run = self._session.job.run
        Patience(self._presence, self._around).until(lambda: not run.has_writer(), lambda: None)
        self._succession.past()

    def _wait_for_those_loading(self) -> None:
        """So that a run begins with all its workers. One that hangs there is killed by its supervisor."""

        def may_begin() -> bool:
            others = [each.card.worker for each in self._presence.others() if not each.beat.is_overdue]
            has_begun = any(each.state == "training" or each.memory_mb for each in others)
            return has_begun or not any(each.rank is not None and each.state == "loading" for each in others)

        self._presence.show("joining")
        self._wait(may_begin)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        with self._presence.waiting():
            while not is_over():
                self._presence.beat()
                self._around.check_in()
                time.sleep(_POLL_SECONDS)

    def _hello(self, standing: Standing | None) -> Hello:
        worker, device = self._presence.worker, self._around.budget.memory.device
        identity = msgspec.structs.replace(self._trainee.identity, model_name="")
        processor = (torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())
        return Hello(
            self._presence.name,
            worker.rank or 0,
            worker.host,
            worker.pid,
            worker.leads,
            standing,
            identity=f"{zlib.crc32(msgspec.json.encode(identity))} {self._around.precision} {device.type}",
            kind=f"{torch.__version__} {torch.cuda.get_device_name(device) if device.type == 'cuda' else processor}",
        )
