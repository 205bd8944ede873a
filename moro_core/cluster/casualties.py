"""Putting on record which workers have gone, and why. Each is reported once."""

import time
from collections.abc import Iterable

from moro_core.cluster.presence import Presence
from moro_core.run import events
from moro_core.run.journal import Journal

_SECONDS_FOR_A_SUPERVISOR_TO_SAY_WHY = 1.0


class Casualties:
    def __init__(self, presence: Presence, journal: Journal) -> None:
        self._members, self._journal = presence.members, journal

    def report_the_dead(self, *, patiently: bool = True, drill: str | None = None) -> None:
        """`drill` is one that fired before this process's own start was recorded."""
        deadline = time.monotonic() + _SECONDS_FOR_A_SUPERVISOR_TO_SAY_WHY * patiently
        while True:
            dead = [each for each in self._members.all() if not each.is_alive]
            if all(each.card.ending for each in dead) or time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        for name, _, card, _ in dead:
            if card.ending or patiently:
                injected = card.worker.leads and (drill or self._journal.state.last_drill) in {"hang", "crash"}
                ending = card.ending or events.Ending("crash", card.last_words or "It died with its supervisor.")
                self.report(card.worker, ending, injected=injected)
                self._members.forget(name)

    def report_the_silent(self, names: Iterable[str]) -> None:
        """Of `names`, which have dropped out of the team, those that are not on their way back."""
        absent = set(names)
        for each in self._members.living():
            if each.name in absent and (each.card.worker.state != "joining" or each.beat.is_overdue):
                self.report(each.card.worker, events.Ending("silent", "It is frozen, or cut off from the others."))

    def report(self, worker: events.Worker, ending: events.Ending, *, injected: bool = False) -> None:
        state = self._journal.state
        if any((each.host, each.pid) == (worker.host, worker.pid) for each in state.lost):
            return
        self._journal.emit(
            events.WorkerLost(
                step=state.step,
                rank=worker.rank,
                host=worker.host,
                pid=worker.pid,
                cause=ending.cause,
                message=ending.message,
                piece=ending.piece,
                injected=injected,
            )
        )
