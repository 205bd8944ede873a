"""The leader's care of who is in the team: losses, newcomers and drains."""

import time
from collections.abc import Callable
from typing import Any

from moro_core.cluster.casualties import Casualties
from moro_core.cluster.faults import AllStartAgain, Broken
from moro_core.cluster.meeting import Meeting
from moro_core.cluster.messages import Hello, Regroup, Standing
from moro_core.cluster.presence import Presence
from moro_core.cluster.team import Team
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.faults import Leaving, NeedsRestart
from moro_core.text import counted, listed
from moro_core.training.trainee import Trainee

_SECONDS_BETWEEN_RECORDS, _SECONDS_BEFORE_A_WORD_ON_WAITING = 30.0, 10.0


class Roster:
    def __init__(
        self, trainee: Trainee[Any], presence: Presence, meeting: Meeting, hello: Callable[[], Hello], team: Team | None
    ) -> None:
        """`team` is the one in which this worker came to lead."""
        self._trainee, self._presence, self._meeting, self._hello = trainee, presence, meeting, hello
        self._journal, self._settings = trainee.surroundings.journal, trainee.surroundings.settings.cluster
        self._casualties = Casualties(presence, self._journal)
        self.members: list[Hello] = []
        self.standings: list[Standing | None] = []  # by place in the team
        self._team: Team | None = None
        self._leaver: tuple[Hello, events.Ending] | None = None
        self._breaks, self._recorded_at = 0, 0.0
        if team:
            self._welcome(team)

    def team(self) -> Team:
        """As it is to be for the next task."""
        while True:
            try:
                team = self._team or self._gather()
                team.check()
                if not self._leaver and not team.has_callers:
                    break
                self._disband(team)
            except Broken as why:
                self.note_a_break(why)
        if time.monotonic() - self._recorded_at >= _SECONDS_BETWEEN_RECORDS:
            self._casualties.report_the_dead(patiently=False)  # spares die unnoticed
            self._record()
        return team

    @property
    def present(self) -> Team | None:
        return self._team

    @property
    def can_lose_one(self) -> bool:
        """With its state and its minimum intact."""
        layout, workers = self._presence.layout, len(self.members)
        has_a_spare = any(each.card.worker.state == "spare" for each in self._presence.others())
        return workers > 1 and not layout.is_torchruns and (workers > layout.least_workers or has_a_spare)

    def note_progress(self) -> None:
        self._breaks = 0

    def drop_the_team(self) -> None:
        if self._team:
            self._team.close()
        self._team = None

    def note_a_break(self, why: Broken) -> None:
        self.drop_the_team()
        self._breaks += 1
        self._trainee.surroundings.check_in()  # the others may have been told to stop a moment sooner
        if restarts_all(self._presence, self._settings.recovery):
            self._casualties.report_the_dead()
            raise AllStartAgain
        if self._breaks > self._settings.max_restarts + self._presence.layout.most_workers:
            raise NeedsRestart(f"The workers keep losing each other: {why}.", weights_intact=True)

    def dismiss(self, rank: int, ending: events.Ending) -> None:
        """Before the next task. Raises `BadInput` if the run cannot do without it."""
        layout, ranks = self._presence.layout, sorted(each.rank for each in self.members)
        if layout.is_torchruns:
            raise BadInput("torchrun cannot go on without a worker. `moro launch` can")
        if rank not in ranks:
            raise BadInput(f"no worker has rank {rank}. These do train: {listed(list(map(str, ranks)))}")
        if self._leaver:
            raise BadInput(f"worker {self._leaver[0].rank} is leaving. Drain one at a time")
        if len(ranks) == 1:
            raise BadInput("it is the only worker that holds the run's state. Stop the run instead")
        if not self.can_lose_one:
            raise BadInput(f"the run needs {counted(layout.least_workers, 'worker')}, and no spare is ready")
        self._leaver = next(each for each in self.members if each.rank == rank), ending

    def _disband(self, team: Team) -> None:
        leaver, self._leaver = self._leaver, None
        try:
            team.tell(Regroup(leaver[0].name, leaver[1].message) if leaver else Regroup())
        except Broken:
            self._leaver = leaver
            raise
        self.drop_the_team()
        if leaver:
            hello, ending = leaver
            self._casualties.report(events.Worker(rank=hello.rank, host=hello.host, pid=hello.pid), ending)
            if hello.name == self._presence.name:
                raise Leaving(ending.message)

    def _gather(self) -> Team:
        looked_at, say_at = 0.0, time.monotonic() + _SECONDS_BEFORE_A_WORD_ON_WAITING

        def meanwhile() -> None:
            nonlocal looked_at, say_at
            if (now := time.monotonic()) - looked_at >= 0.5:
                looked_at = now
                self._casualties.report_the_dead(patiently=False)
            if now >= say_at:
                say_at, least = float("inf"), self._presence.layout.least_workers
                self._journal.inform(f"Waiting for the other workers. The run needs at least {least:,}")

        def warn(why: str) -> None:
            self._journal.warn(f"The workers could not connect: {why}")

        team = Team.gather(self._meeting, self._presence, self._trainee, self._hello(), meanwhile, warn)
        self._welcome(team)
        return team

    def _welcome(self, team: Team) -> None:
        names = {each.name for each in team.members}
        self._casualties.report_the_dead()
        self._casualties.report_the_silent(each.name for each in self.members if each.name not in names)
        self._team, self.members, self.standings = team, team.members, [each.standing for each in team.members]
        if self._leaver and self._leaver[0].name not in names:
            self._leaver = None
        own, step = team.members[0], self._journal.state.step
        machines = len({each.host for each in team.members})
        where = f" on {machines:,} machines" * (machines > 1)
        message = f"{counted(len(names), 'worker')}{where} at step {step + 1}, led by worker {own.rank}"
        gone = {(each.host, each.pid) for each in self._journal.state.lost}
        back = sorted(gone & {(each.host, each.pid) for each in team.members})
        self._journal.emit(
            events.Regrouped(step=step, world_size=len(names), message=message, host=own.host, pid=own.pid, back=back)
        )
        self._record()

    def _record(self) -> None:
        self._recorded_at = time.monotonic()
        self._journal.emit(events.Workers(workers=self._presence.members.workers()))


def restarts_all(presence: Presence, recovery: str) -> bool:
    return recovery == "restart" or presence.layout.is_torchruns
