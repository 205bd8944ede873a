"""A worker's own entry among the run's members: its rank, and the card that it shows."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from moro_core.config.layout import Layout
from moro_core.device.network import LinkSensor
from moro_core.healing.health import link_finding
from moro_core.run import events
from moro_core.run.heartbeat import Card
from moro_core.run.journal import Journal
from moro_core.run.members import Member, Members
from moro_core.training.job import Job

_SECONDS_BETWEEN_READINGS, _SECONDS_BETWEEN_COMPLAINTS = 2.0, 600.0
_LONGEST_LAST_WORDS = 600  # the card has a fixed size


class Presence:
    def __init__(self, job: Job, layout: Layout, journal: Journal, held: ExitStack) -> None:
        self.name, self.members, self.layout = job.name, Members(job.run), layout
        self.card = journal.heartbeat.card = Card(events.Worker(rank=None, host=socket.gethostname(), pid=os.getpid()))
        self.worker, self.address = self.card.worker, ""
        self._journal, self._held, self._job = journal, held, job
        self._link: LinkSensor | None = None
        self._read_at = self._complained_at = -_SECONDS_BETWEEN_COMPLAINTS
        held.enter_context(self.members.enlist(job.name))
        held.enter_context(journal.heartbeat.written_to(self.members.path_of(job.name)))
        journal.listeners.append(self._note)
        self.show("loading")

    def reaches_the_others_from(self, address: str) -> None:
        self.address, self._link, self.card.last_words = address, LinkSensor(address), ""

    @property
    def interface(self) -> str:
        return self._link.interface if self._link else ""

    def take_a_rank(self) -> bool:
        if self.worker.rank is None and (seat := self.members.take_a_seat(self._open_ranks())):
            self.worker.rank = seat[0]
            self._held.enter_context(seat[1])
            self.show(self.worker.state)
        return self.worker.rank is not None

    def _open_ranks(self) -> list[int]:
        """First those that match the number of its card."""
        layout = self.layout
        if layout.rank is not None:
            return [layout.rank]
        ranks = sorted(range(layout.most_workers), key=lambda rank: rank % layout.per_node != self._job.slot)
        needed = layout.least_nodes * layout.per_node
        return [rank for rank in ranks if not self._job.stands_by or rank < needed or self.members.was_ever_taken(rank)]

    def say_last(self, words: str) -> None:
        """Its supervisor gives them as the reason, if the process ends."""
        self.card.last_words = words[:_LONGEST_LAST_WORDS]
        self.show(self.worker.state)

    def others(self) -> list[Member]:
        return [member for member in self.members.living() if member.name != self.name]

    def show(self, state: events.WorkerState) -> None:
        self.worker.state = state
        self._journal.heartbeat.beat(at_once=True)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.card.waits = True
        try:
            yield
        finally:
            self.card.waits = False

    def beat(self) -> None:
        if self._link and (now := time.monotonic()) - self._read_at >= _SECONDS_BETWEEN_READINGS:
            before, self.worker.link, self._read_at = self.worker.link, self._link.read(), now
            finding = link_finding(self.worker.link, before) if self.layout.most_nodes > 1 else None
            if finding and now - self._complained_at >= _SECONDS_BETWEEN_COMPLAINTS:
                self._complained_at = now
                self._journal.emit(finding)
        self._journal.heartbeat.beat()

    def _note(self, event: events.Event, _line: str | None) -> None:
        if isinstance(event, events.Finished):
            self.say_last(event.message)
        elif isinstance(event, events.OfAWorker) and event.rank is not None and event.rank == self.worker.rank:
            match event:
                case events.Oom():
                    self.show("healing")
                case events.Heal():
                    self.worker.level = max(self.worker.level, event.level)
                case events.Cooling():
                    self.show("cooling" if event.began else "training")
