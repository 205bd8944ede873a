"""The leader's peers: it hands each task of its loop to the team, and makes one result of their shares."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from moro_core.cluster.faults import Broken
from moro_core.cluster.messages import Commit, Copy, Hello, Share, Standing, Work, as_of_now
from moro_core.cluster.presence import Presence
from moro_core.cluster.roster import Roster
from moro_core.cluster.sharing import Sharing, total_of
from moro_core.cluster.team import Team
from moro_core.errors import BadInput
from moro_core.healing.workers import Paces, dissenters
from moro_core.run import events
from moro_core.run.faults import GaveUp, Halt, Leaving, NeedsRestart, WeightsDiffer
from moro_core.training.fitting import Fitted
from moro_core.training.peers import Task
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee

_REPAIRS_IN_A_ROW = 3


class Leader:
    def __init__(self, trainee: Trainee[Any], timeline: Timeline, presence: Presence, roster: Roster) -> None:
        self._trainee, self._timeline, self._presence, self._roster = trainee, timeline, presence, roster
        self._journal, self._state = trainee.surroundings.journal, trainee.surroundings.journal.state
        self._sharing, self._paces = Sharing(trainee, presence), Paces()
        self._repairs = Counter[str]()  # within one task
        timeline.keep_lessons()  # for a successor

    @property
    def world_size(self) -> int:
        return len(self._roster.members)

    def share_of(self, samples: Sequence[int]) -> Sequence[int]:
        return self._sharing.share_of(samples, team) if (team := self._roster.present) else []

    def fit(self, task: Task, fit_here: Callable[[Task], Fitted]) -> Fitted:
        self._repairs.clear()
        while True:
            team = self._ready_team()
            try:
                fitted, shares = self._hand_out(task, team, fit_here)
                if self._weights_agree(shares, team):
                    self._watch(shares, team, task)
                    return _combined(fitted, shares)
            except Broken as why:
                self._note_a_break(why)

    def commit(self, record: Sequence[events.Event]) -> None:
        self._roster.note_progress()
        if team := self._roster.present:
            with suppress(Broken, NeedsRestart):  # the next task meets it again
                try:
                    team.tell_without_a_stop(Commit(list(record)))  # type: ignore[arg-type]
                except BaseException:
                    self._roster.drop_the_team()
                    raise
                self._roster.standings = [Standing(self._state.rewinds, self._state.step + 1)] * self.world_size

    def between_steps(self) -> None:
        if self._presence.layout.most_nodes > 1:
            self._journal.sync()
        if self._roster.members:
            self._drain_if_worn(self._roster.members[0], self._trainee.surroundings.health.complaint)
        self._ready_team()

    def drain(self, rank: int) -> str:
        self._roster.dismiss(rank, events.Ending("drained", "Drained on request."))
        return f"Worker {rank} leaves after step {self._state.step}"

    def _ready_team(self) -> Team:
        """With every worker at the leader's state, after a join or a rollback too."""
        while True:
            if team := self._roster.present:  # first, so that a leader who is to leave has a successor
                with_state = self._bring_up_to_date(team)
                if (now := self._roster.team()) is team and with_state:
                    return now
            else:
                self._roster.team()

    def _bring_up_to_date(self, team: Team) -> bool:
        standing = Standing(self._state.rewinds, self._state.step)
        try:
            if behind := [place for place, each in enumerate(self._roster.standings) if place and each != standing]:
                self._copy(team, 0, behind)
        except Broken as why:
            self._note_a_break(why)
            return False
        return True

    def _copy(self, team: Team, source: int, targets: list[int]) -> None:
        standing = Standing(self._state.rewinds, self._state.step)
        if len({member.kind for member in team.members}) > 1:  # each kind has drifted its own way
            targets = [place for place in range(self.world_size) if place != source]
        team.tell(order := Copy(source, targets, standing, self._trainee.detector.history))
        self._sharing.copy(order, team)
        self._roster.standings = [standing] * self.world_size

    def _hand_out(self, task: Task, team: Team, fit_here: Callable[[Task], Fitted]) -> tuple[Fitted, list[Share]]:
        scaler, history = self._trainee.learner.scaler_state, self._trainee.detector.history
        try:
            team.tell(Work(task.step, list(task.samples), task.learning, scaler, self._state.steered, history))
            fitted, own = self._sharing.fit(task, team, fit_here)
            shares = self._sharing.combine(own, team, learning=task.learning)
        except Exception as error:
            self._roster.drop_the_team()  # it is in the middle of a task
            if isinstance(error, GaveUp) and task.learning and self._roster.can_lose_one:
                raise Leaving(str(error)) from None  # another card may do better
            raise
        for event in (event for share in shares for event in share.news):
            self._journal.emit(as_of_now(event, self._state.step))
        for member, share in zip(team.members, shares, strict=True):
            if share.halt:
                raise Halt(f"Worker {member.rank}: {share.halt}", weights_intact=True)
        return fitted, shares

    def _note_a_break(self, why: Broken) -> None:
        if self._trainee.learner.torn:
            raise NeedsRestart("A worker was lost while it repaired the leader's weights.")
        self._roster.note_a_break(why)

    def _weights_agree(self, shares: list[Share], team: Team) -> bool:
        """If not, they are repaired, and the task has to be done again."""
        odd = dissenters([share.fingerprint for share in shares], [member.kind for member in team.members])
        if odd is None:
            message = "The workers' weights differ, and no majority says which are right"
            self._journal.emit(events.Notice(level="warning", message=message))
            raise WeightsDiffer("the workers' weights differed")
        if not odd:
            return True
        if 0 in odd:
            self._trainee.learner.torn = True
            store = self._timeline.store  # a wrong moment shows in the weights only a step later
            store.discard_after(max(0, self._state.step - 2, *(each.step for each in store.certified())))
        self._copy(team, min(set(range(self.world_size)) - set(odd)), odd)
        for member in (team.members[place] for place in odd):
            self._accuse(member)
        return False

    def _accuse(self, member: Hello) -> None:
        self._repairs[member.name] += 1
        if self._repairs[member.name] > _REPAIRS_IN_A_ROW:
            raise GaveUp(f"The weights of {member.title} go wrong after every repair. Have that machine checked.")
        marks = ("weights", member.rank, member.pid)
        is_a_repeat = any((each.kind, each.rank, each.pid) == marks for each in self._state.findings)
        message = f"Its weights differed from the majority's after step {self._state.step}, and were repaired."
        self._journal.emit(
            events.Finding(severity="info", kind="weights", message=message, rank=member.rank, pid=member.pid)
        )
        if is_a_repeat:
            ending = events.Ending("evicted", f"Evicted: its weights went wrong twice. Have {member.host} checked.")
            try:
                self._roster.dismiss(member.rank, ending)
            except BadInput as why:
                self._journal.warn(f"Worker {member.rank} has gone wrong twice, but stays: {why}")

    def _watch(self, shares: list[Share], team: Team, task: Task) -> None:
        paces = {}
        for member, share in zip(team.members, shares, strict=True):
            self._drain_if_worn(member, share.complaint)
            if task.learning and share.totals.tokens:
                paces[member.name] = share.seconds / share.totals.tokens
        slow = self._paces.stragglers(paces) if task.learning else {}
        for member in (each for each in team.members if each.name in slow):
            message = f"It takes {slow[member.name]:.1f} times as long for a token as the others, who wait for it."
            self._journal.emit(events.Finding(severity="info", kind="straggler", message=message, rank=member.rank))

    def _drain_if_worn(self, member: Hello, complaint: str) -> None:
        if complaint:
            with suppress(BadInput):  # then it is needed, and stays
                self._roster.dismiss(member.rank, events.Ending("drained", f"Drained, because {complaint}."))


def _combined(own: Fitted, shares: list[Share]) -> Fitted:
    """A step's time leaves out the attempts that failed, also those of other workers."""
    has_healed = any(isinstance(event, events.Retry) for share in shares for event in share.news)
    return Fitted(
        total_of(shares),
        replace(own.plan, clamps={sample: length for share in shares for sample, length in share.clamps.items()}),
        [entry for share in shares for entry in share.touched],
        time.monotonic() - max(share.seconds for share in shares) if has_healed else own.began,
        tuple(share.plan for share in shares[1:]),
    )
