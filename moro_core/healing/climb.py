"""What to change when an attempt at a step runs out of memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from moro_core.healing.ladder import SHORTEST_CLAMP, Ladder, shorter_than
from moro_core.run.events import Recompute
from moro_core.run.faults import OutOfMemory


@dataclass(frozen=True)
class TryAgain:
    wait_seconds: float = 0.0


@dataclass(frozen=True)
class Split:
    old: int
    new: int


@dataclass(frozen=True)
class SwitchRecompute:
    mode: Recompute


@dataclass(frozen=True)
class Clamp:
    sample: int
    length: int


Remedy = TryAgain | Split | SwitchRecompute | Clamp


class Climb:
    """One step's way up the ladder. It is bounded: each remedy is used up, or makes something smaller."""

    def __init__(self, ladder: Ladder, lengths: Sequence[int], clamp_length: int, clamps: Mapping[int, int]) -> None:
        self._ladder, self._clamp_length, self._clamps = ladder, clamp_length, dict(clamps)
        self._failed = self._retried_after_flush = False
        self._waits_by_sample: dict[int | None, int] = {}
        self.start_from_the_bottom(lengths)

    def fitted(self, growth_mb: float) -> None:
        longest = max(self._lengths, default=0)
        self._ladder.fitted(self.plan, longest, growth_mb, failed=self._failed, waited=bool(self._waits_by_sample))

    def remedy(self, fault: OutOfMemory, flush_could_help: bool) -> Remedy | None:
        """What to do after the flush that follows every failure. None if nothing is left."""
        self._failed = True
        if flush_could_help and not self._retried_after_flush:
            self._retried_after_flush = True
            return TryAgain()
        part = self.plan.parts[fault.part]
        if not fault.injected:
            self._ladder.remember(part)
        if fault.sample is None and self._ladder.can_apply(2):
            self._replan(half_of(fault.rows), self._needed_from)
            return Split(fault.rows, half_of(fault.rows))
        if self._ladder.can_apply(3) and (stronger := self._ladder.stronger_mode(part)):
            self._replan(self._micro_batch, {**self._needed_from, stronger: part.tokens})
            return SwitchRecompute(stronger)
        return self._wait_or_clamp(fault.sample, fault.length)

    def start_from_the_bottom(self, lengths: Sequence[int]) -> None:
        """After a clamp too: the rows that are left may need none of the other remedies."""
        self._lengths = lengths
        self._replan(self._ladder.batch_size, {})

    def _replan(self, micro_batch: int, needed_from: Mapping[Recompute, int]) -> None:
        self._micro_batch, self._needed_from = micro_batch, needed_from
        self.plan = replace(self._ladder.plan(self._lengths, micro_batch, needed_from), clamps=dict(self._clamps))

    def _wait_or_clamp(self, sample: int | None, length: int) -> TryAgain | Clamp | None:
        waits, waited = self._ladder.waits(length), self._waits_by_sample.get(sample, 0)
        if waited < len(waits):
            self._waits_by_sample[sample] = waited + 1
            return TryAgain(waits[waited])
        if len(waits) > 1:
            self._ladder.stop_waiting()
        if not self._ladder.can_apply(4) or sample is None or length <= SHORTEST_CLAMP:
            return None
        shorter = shorter_than(length, self._clamp_length)
        self._clamps[sample] = shorter
        self.plan = replace(self.plan, clamps=dict(self._clamps))
        return Clamp(sample, shorter)


def half_of(rows: int) -> int:
    return (rows + 1) // 2
