"""What to change when an attempt at a step runs out of memory."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moro_core.healing.ladder import SHORTEST_CLAMP, Ladder, Limits, shorter_than
from moro_core.run.faults import OutOfMemory
from moro_core.run.rungs import Mode

_ABOUT_AS_LONG = 0.6


@dataclass(frozen=True)
class TryAgain:
    wait_seconds: float = 0.0


@dataclass(frozen=True)
class Split:
    old: int
    new: int


@dataclass(frozen=True)
class SwitchCheckpointing:
    mode: Mode


@dataclass(frozen=True)
class StopSharing:
    """Compute a prefix with each row, and keep nothing of it between them."""


@dataclass(frozen=True)
class WaitOutANeighbour:
    """Wait until another process gives memory back, and then start from the bottom."""

    since: float  # when this step first had to, on the monotonic clock
    failed_with_mb: float  # the largest budget that was too small; a neighbour that wavers below it changes nothing


@dataclass(frozen=True)
class Clamp:
    sample: int
    length: int


Remedy = TryAgain | Split | SwitchCheckpointing | StopSharing | WaitOutANeighbour | Clamp


class Climb:
    """One step's way up the ladder. Each remedy is used up, makes something smaller, or has a time limit."""

    def __init__(
        self,
        ladder: Ladder,
        lengths: Sequence[int],
        limits: Limits,
        clamps: Mapping[int, int],
        *,
        waits_for_neighbours: bool = True,
    ) -> None:
        self._ladder, self._clamps, self._waits_for_neighbours = ladder, dict(clamps), waits_for_neighbours
        self._failed = self._retried_after_flush = False
        self._waits_by_sample: dict[int | None, int] = {}
        self._wait: WaitOutANeighbour | None = None
        self.start_from_the_bottom(lengths, limits)

    @property
    def rows(self) -> int:
        return len(self._lengths)

    def note_success(self, growth_mb: float) -> None:
        """Teach the ladder that the current plan has run, with a peak of `growth_mb` over the memory at rest."""
        longest = max(self._lengths, default=0)
        waited = bool(self._waits_by_sample or self._wait)
        self._ladder.note_success(self.plan, longest, growth_mb, failed=self._failed, waited=waited)

    def remedy(self, fault: OutOfMemory, flush_could_help: bool) -> Remedy | None:
        """Return what to do after the flush that follows every OOM, or None if no remedy is left."""
        self._failed = True
        if flush_could_help and not self._retried_after_flush:
            self._retried_after_flush = True
            return TryAgain()
        failed = self.plan.micro_batches[fault.position]
        if not fault.injected:
            self._ladder.note_failure(failed)
        if fault.sample is None and self.limits.can_apply(2):
            self._replan(half_of(fault.rows), self._needed_from)
            return Split(fault.rows, half_of(fault.rows))
        may_checkpoint = self.limits.can_apply(3) and not self._ladder.should_stop_sharing(failed)
        if may_checkpoint and (stronger := self._ladder.stronger_mode(failed)):
            # The second time, somewhat shorter rows go along. Or each of them might have the step start again.
            from_tokens = int(failed.tokens * (_ABOUT_AS_LONG if stronger in self._needed_from else 1))
            self._replan(self._most_rows, {**self._needed_from, stronger: from_tokens})
            return SwitchCheckpointing(stronger)
        if failed.prefixes:
            self._ladder.stop_sharing(fault.length)
            self._replan(self._most_rows, self._needed_from)
            return StopSharing()
        if self._waits_for_neighbours and self._ladder.is_a_neighbour_to_blame(fault.length):
            before = self._wait or WaitOutANeighbour(time.monotonic(), 0.0)
            self._wait = replace(before, failed_with_mb=max(before.failed_with_mb, self._ladder.usable_mb))
            return self._wait
        return self._wait_or_clamp(fault.sample, fault.length)

    def start_from_the_bottom(self, lengths: Sequence[int], limits: Limits) -> None:
        """Plan these rows with no remedy. After a clamp or a long wait, they may need none of those that were tried."""
        self._lengths, self.limits = lengths, limits
        self._replan(limits.batch_size, {})

    def _replan(self, most_rows: int, needed_from: Mapping[Mode, int]) -> None:
        self._most_rows, self._needed_from = most_rows, needed_from
        plan = self._ladder.plan(self._lengths, self.limits, most_rows, needed_from)
        self.plan = replace(plan, clamps=dict(self._clamps))

    def _wait_or_clamp(self, sample: int | None, length: int) -> TryAgain | Clamp | None:
        waits, waited = self._ladder.waits(length), self._waits_by_sample.get(sample, 0)
        if waited < len(waits):
            self._waits_by_sample[sample] = waited + 1
            return TryAgain(waits[waited])
        if len(waits) > 1:
            self._ladder.stop_waiting()
        if not self.limits.can_apply(4) or sample is None or length <= SHORTEST_CLAMP:
            return None
        shorter = shorter_than(length, self.limits.clamp_length)
        self._clamps[sample] = shorter
        self.plan = replace(self.plan, clamps=dict(self._clamps))
        return Clamp(sample, shorter)


def half_of(rows: int) -> int:
    return (rows + 1) // 2
