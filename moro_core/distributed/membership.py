"""Which workers a run has: this one's rank and status, waiting for the others, and recording those that are lost.

It rests on the locked files of `run/members.py`, so it works before torch is imported and while no group stands.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from moro_core.config.layout import Layout
from moro_core.config.settings import ClusterSettings
from moro_core.device.network import LinkSensor
from moro_core.healing.health import link_finding
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import RunIsOver
from moro_core.run.heartbeat import WorkerStatus
from moro_core.run.journal import Journal
from moro_core.run.members import Member, Members
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState

_SECONDS_BETWEEN_READINGS, _SECONDS_BETWEEN_COMPLAINTS = 2.0, 600.0
_SECONDS_FOR_A_SUPERVISOR_TO_SAY_WHY = 1.0
_SECONDS_FOR_A_REPLACEMENT_TO_SHOW = 5.0
_SECONDS_BETWEEN_POLLS, _LONGEST_NAP_SECONDS = 0.1, 0.02
_LONGEST_LAST_WORDS = 600  # a heartbeat has a fixed size
_SMOOTHING = 0.8


class Membership:
    """One worker's place in a run. It counts as alive, and keeps its rank and any lock, until it is closed."""

    def __init__(
        self, run: RunDirectory, launch: str, name: str, layout: Layout, status: WorkerStatus, journal: Journal
    ) -> None:
        self.run, self.launch, self.name, self.layout, self.worker = run, launch, name, layout, status.worker
        self.members, self.address = Members(run), ""
        self._status, self._journal, self._reader, self._held = status, journal, RunReader(run), ExitStack()
        self._link: LinkSensor | None = None
        self._read_at = self._complained_at = -_SECONDS_BETWEEN_COMPLAINTS
        self._held.enter_context(self.members.enlist(name))
        self._held.enter_context(journal.heartbeat.written_to(self.members.path_of(name)))
        journal.subscribe(self._show_event)
        self.show("loading")

    def close(self) -> None:
        self._held.close()

    # Ranks, and the lock of the leader

    def take_a_rank(self, slot: int, *, is_spare: bool) -> bool:
        """Take a free rank, by preference one that matches the number of its GPU. Return whether it has one."""
        layout = self.layout
        ranks = sorted(range(layout.most_workers), key=lambda rank: rank % layout.per_node != slot)
        if layout.rank is not None:
            ranks = [layout.rank]
        elif is_spare:
            needed = layout.least_nodes * layout.per_node
            ranks = [rank for rank in ranks if rank < needed or self.members.was_ever_taken(rank)]
        if self.worker.rank is None and (taken := self.members.take_a_rank(ranks)):
            self.worker.rank, lock = taken
            self._held.enter_context(lock)
            self.show(self.worker.state)
        return self.worker.rank is not None

    def take_the_lock(self, *, has_state: bool) -> bool:
        """Try to become the leader. A worker that would start from a checkpoint defers to any that need not."""
        if not has_state and any(each.status.has_state for each in self.others()):
            return False
        if lock := self.run.lock_if_free():
            self._held.enter_context(lock)
        return lock is not None

    def read_the_journal(self) -> RunState:
        """Return what the journal holds now. Raise if another worker has ended the run."""
        if self._reader.was_started_over():
            self._reader = RunReader(self.run)
        if (state := self._reader.read_on()).is_of(self.launch) and state.finished:
            raise RunIsOver("The run has ended.", state.finished.exit_code)
        return state

    def others(self) -> list[Member]:
        return [member for member in self.members.living() if member.name != self.name]

    # What the others and the viewers see of this worker

    @property
    def interface(self) -> str:
        return self._link.interface if self._link else ""

    def use_address(self, address: str) -> None:
        """Note the address from which this worker reaches the others."""
        self.address, self._link, self._status.last_words = address, LinkSensor(address), ""

    def show(self, state: events.WorkerState) -> None:
        self.worker.state = state
        self._journal.heartbeat.beat(at_once=True)

    def show_device(self, name: str) -> None:
        self.worker.device = name

    def show_as_leader(self) -> None:
        self.worker.leads = True

    def show_whether_it_has_state(self, has_state: bool) -> None:
        self._status.has_state = has_state

    def show_a_new_share(self) -> None:
        self.worker.level = 0

    def show_a_finished_share(self, peak_mb: float, usable_mb: float, celsius: int | None, speed: float) -> None:
        """Show the readings of a share. `speed` is in tokens a second, and 0 after an evaluation."""
        worker = self.worker
        worker.state, worker.temperature_c = "training", celsius
        worker.memory_mb, worker.usable_mb = round(peak_mb, 1), round(usable_mb, 1)
        if speed:
            worker.tokens_per_second = round(
                _SMOOTHING * (worker.tokens_per_second or speed) + (1 - _SMOOTHING) * speed, 1
            )
        self.beat()

    def say_last(self, words: str, *, is_drained: bool = False) -> None:
        """Leave the reason that the supervisor will give if this process ends."""
        self._status.last_words, self._status.is_drained = words[:_LONGEST_LAST_WORDS], is_drained
        self.show(self.worker.state)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._status.waits = True
        try:
            yield
        finally:
            self._status.waits = False

    def beat(self) -> None:
        """Give a sign of life, and read the network interface now and then."""
        if self._link and (now := time.monotonic()) - self._read_at >= _SECONDS_BETWEEN_READINGS:
            before, self.worker.link, self._read_at = self.worker.link, self._link.read(), now
            finding = link_finding(self.worker.link, before) if self.layout.most_nodes > 1 else None
            if finding and now - self._complained_at >= _SECONDS_BETWEEN_COMPLAINTS:
                self._complained_at = now
                self._journal.emit(finding)
        self._journal.heartbeat.beat()

    def _show_event(self, event: events.Event, _line: str | None) -> None:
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

    # The leader's record of workers that are lost

    def report_the_dead(self, *, waits_for_reasons: bool = True, drill: str | None = None) -> None:
        """Record each worker whose process has ended. `drill` is one that fired before this worker's own start."""
        deadline = time.monotonic() + _SECONDS_FOR_A_SUPERVISOR_TO_SAY_WHY
        while True:
            dead = [each for each in self.members.all() if not each.is_alive]
            if not waits_for_reasons or all(each.status.ending for each in dead) or time.monotonic() >= deadline:
                break
            time.sleep(0.02)
        for name, _, status, _ in dead:
            if status.ending or waits_for_reasons:
                injected = status.worker.leads and (drill or self._journal.state.last_drill) in {"hang", "crash"}
                ending = status.ending or events.Ending(
                    "crash", status.last_words or "It died, and no supervisor has said why."
                )
                self.report_lost(status.worker, ending, injected=injected)
                self.members.forget(name)

    def report_the_silent(self, names: Iterable[str]) -> None:
        """Record those of the named workers that live, but have left the group and are not on their way back."""
        absent = set(names)
        for each in self.members.living():
            if each.name in absent and (each.status.worker.state != "joining" or each.beat.is_overdue):
                self.report_lost(
                    each.status.worker, events.Ending("silent", "It is frozen, or cut off from the others.")
                )

    def report_lost(self, worker: events.Worker, ending: events.Ending, *, injected: bool = False) -> None:
        """Record a lost worker, unless that has been done."""
        state = self._journal.state
        if all((each.host, each.pid) != (worker.host, worker.pid) for each in state.lost):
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


class Waiter:
    """Waits for other workers, with signs of life. The collective timeout runs only while none of them is at work."""

    def __init__(self, membership: Membership, settings: ClusterSettings, poll: Callable[[], None]) -> None:
        """Wait on behalf of a worker. `poll` raises if that has to stop."""
        self._membership, self.timeout, self.poll = membership, settings.collective_timeout, poll
        self._may_stop, self._replaces = True, settings.recovery == "replace"

    def until(self, is_done: Callable[[], object], check: Callable[[], None] = lambda: None) -> bool:
        """Wait for a condition, and return False after the timeout. `check` is called now and then, and may raise."""
        began = checked_at = time.monotonic()
        with self.clock() as has_time:
            while not is_done():
                now = time.monotonic()
                time.sleep(min(_LONGEST_NAP_SECONDS, 1e-4 + (now - began) / 20))
                if now - checked_at >= _SECONDS_BETWEEN_POLLS and not is_done():
                    checked_at = now
                    if not has_time():
                        return False
                    check()
        return True

    def without_a_timeout(self, is_done: Callable[[], bool]) -> None:
        with self._membership.waiting():
            while not is_done():
                self._membership.beat()
                self.poll()
                time.sleep(_SECONDS_BETWEEN_POLLS)

    def for_those_loading(self) -> None:
        """Wait so that a run begins with all its workers. One that hangs while loading is killed by its supervisor."""

        def may_begin() -> bool:
            others = [each.status.worker for each in self._membership.others() if not each.beat.is_overdue]
            has_begun = any(each.state == "training" or each.memory_mb for each in others)
            return has_begun or not any(each.rank is not None and each.state == "loading" for each in others)

        self._membership.show("joining")
        self.without_a_timeout(may_begin)

    def for_those_starting(self) -> None:
        """Wait for any worker that is about to join, since a sharded model is loaded anew for each that does."""
        is_one_due = self._replaces and not all(each.is_alive for each in self._membership.members.all())
        due_by = time.monotonic() + (_SECONDS_FOR_A_REPLACEMENT_TO_SHOW if is_one_due else 0)

        def all_have_come() -> bool:
            others = [each.status.worker for each in self._membership.others() if not each.beat.is_overdue]
            ranked = [each for each in others if each.rank is not None]
            has_room = len(ranked) + 1 < self._membership.layout.most_workers
            if has_room and time.monotonic() < due_by:
                return False
            return not any(each.state in ("loading", "spare") for each in (others if has_room else ranked))

        self._membership.show("joining")
        self.without_a_timeout(all_have_come)

    @contextmanager
    def clock(self) -> Iterator[Callable[[], bool]]:
        """Yield a function that says whether there is time left, for a wait that has a loop of its own."""
        work_seen_at = looked_at = time.monotonic()

        def has_time() -> bool:
            nonlocal work_seen_at, looked_at
            self._membership.beat()
            if self._may_stop:
                self.poll()
            if (now := time.monotonic()) - looked_at >= self.timeout / 4:
                looked_at = now
                if any(map(_is_at_work, self._membership.others())):
                    work_seen_at = now
            return now - work_seen_at < self.timeout

        with self._membership.waiting():
            yield has_time

    @contextmanager
    def deaf_to_a_stop(self) -> Iterator[None]:
        self._may_stop = False
        try:
            yield
        finally:
            self._may_stop = True


def _is_at_work(member: Member) -> bool:
    return member.status.worker.rank is not None and not member.status.waits and not member.beat.is_overdue
