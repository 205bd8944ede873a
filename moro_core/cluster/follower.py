"""A worker that does as the leader says. It decides nothing but how to fit its share in its own memory."""

from collections import deque
from typing import Any

from moro_core.cluster.messages import Commit, Copy, Regroup, Share, Standing, Work
from moro_core.cluster.presence import Presence
from moro_core.cluster.sharing import Sharing
from moro_core.cluster.team import Team
from moro_core.config.changes import apply_changes
from moro_core.run import events
from moro_core.run.faults import GaveUp, Halt, Leaving, NeedsRestart
from moro_core.training.peers import Task
from moro_core.training.trainee import Trainee
from moro_core.training.workload import Totals

_NEWS_KEPT = 200


class Follower:
    def __init__(self, trainee: Trainee[Any], presence: Presence) -> None:
        self._trainee, self._presence, self._around = trainee, presence, trainee.surroundings
        self._step, self._sharing = trainee.step, Sharing(trainee, presence)
        self.standing: Standing | None = None
        self.has_trained = False  # its weights are no longer those that it loaded
        self.record: list[events.AnyEvent] = []  # of the step that it applied last
        self.news: deque[Any] = deque(maxlen=_NEWS_KEPT)  # that the leader has yet to hear
        self._around.journal.listeners.append(self._note)

    def serve(self, team: Team) -> None:
        """Until the team is to meet again."""
        while True:
            match order := team.hear():
                case Work():
                    self._work(order, team)
                case Commit():
                    self._commit(order)
                case Copy():
                    self._copy(order, team)
                case Regroup(leaving=self._presence.name):
                    raise Leaving(order.why)
                case Regroup():
                    return

    def _work(self, order: Work, team: Team) -> None:
        trainee, health = self._trainee, self._around.health
        apply_changes(self._around.settings, order.steered)
        trainee.learner.scaler_state, trainee.detector.history = order.scaler, order.history
        if health.too_hot:
            had_complained = bool(health.complaint)  # a new complaint has to get to the leader
            health.wait_until_cool(self._around.pulse, unless=lambda: bool(health.complaint) and not had_complained)
        if order.learning:
            trainee.workload.look_ahead(self._sharing.share_of(trainee.order.at(order.step + 1), team))
        try:
            _, share = self._sharing.fit(Task(order.step, order.samples, order.learning), team, self._step.fit_here)
        except GaveUp as reason:  # another card may do better
            raise Leaving(str(reason)) from None
        except NeedsRestart:
            raise
        except Halt as reason:
            share = Share(self._sharing.fingerprint(), Totals(0.0, 0, 0), halt=str(reason))
        news = list(self.news)
        share.news = news
        self._sharing.combine(share, team, learning=order.learning)
        for _ in news:
            self.news.popleft()

    def _commit(self, order: Commit) -> None:
        report, standing = order.record[-1], self.standing
        if isinstance(report, events.Step) and standing:
            self._stand_at(None)
            self._step.follow(report)
            self._stand_at(Standing(standing.rewinds, report.step))
            self.record = order.record

    def _copy(self, order: Copy, team: Team) -> None:
        if team.place in order.targets:
            self._stand_at(None)
            self.has_trained = True
        self._sharing.copy(order, team)
        self._stand_at(order.standing)
        self.record = []

    def _stand_at(self, standing: Standing | None) -> None:
        self.standing, self._presence.card.has_state = standing, standing is not None

    def _note(self, event: events.Event, _line: str | None) -> None:
        is_routine = isinstance(event, events.Notice) and event.level == "info" and not self.standing
        if isinstance(event, events.OfAWorker) and not is_routine and not self._around.journal.is_writing:
            event.rank = self._presence.worker.rank
            self.news.append(event)
