"""Levels 1 to 4: how to attempt a step, and what to change when it runs out of memory."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from moro_core.run.events import Piece, Recompute
from moro_core.run.faults import OutOfMemory

QUIET_STEPS = 50
SHORTEST_CLAMP = 16
_SHORT_WAIT = (2.0,)
_LONG_WAITS = (2.0, 4.0, 8.0, 16.0, 30.0)
_CAUTION = 0.6  # of a lethal size; a kill costs too much to find the limit by trying
_NOTABLE_CHANGE = 0.05  # of the budget; other processes move it a little all the time


@dataclass(frozen=True)
class Plan:
    micro_batch: int
    recompute: Recompute
    clamps: Mapping[int, int] = field(default_factory=dict)  # sample: length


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


class Ladder:
    """Remembers what did not fit, so that only the steps that need a remedy pay for it.

    A piece's size is its rows times its longest row: the tokens that it holds once padded.
    """

    def __init__(self, batch_size: int, modes: Sequence[Recompute], lethal: Sequence[Piece] = ()) -> None:
        """`lethal` pieces were running when the kernel killed a process. They are never forgotten."""
        self.batch_size, self.modes = batch_size, modes
        self._too_large: dict[Recompute, int] = {}
        self._lethal = [piece for piece in lethal if piece.recompute in modes]
        self._quiet_steps = 0
        self._longest_fitted = 0
        self._allowed_mb = self._usable_mb = self._usual_mb = self._failed_with_mb = 0.0

    @property
    def lowest_rung(self) -> Plan:
        return Plan(self.batch_size, self.modes[0])

    def note_budget(self, usable_mb: float, allowed_mb: float) -> None:
        """`allowed_mb` is what the settings would give if no other process were there."""
        if abs(allowed_mb - self._allowed_mb) >= 1:
            self._allowed_mb = allowed_mb
            self._accept_budget(usable_mb)
        self._usable_mb, self._usual_mb = usable_mb, max(self._usual_mb, usable_mb)
        if usable_mb > self._failed_with_mb * (1 + _NOTABLE_CHANGE):
            self._too_large.clear()

    def climb(self, lengths: Sequence[int], clamp_length: int, clamps: Mapping[int, int] | None = None) -> "Climb":
        return Climb(self, replace(self.first_rung(lengths), clamps=clamps or {}), clamp_length)

    def rungs(self) -> Iterator[Plan]:
        micro_batch = self.batch_size
        while micro_batch > 1:
            yield Plan(micro_batch, self.modes[0])
            micro_batch = _half(micro_batch)
        yield from (Plan(1, mode) for mode in self.modes)

    def first_rung(self, lengths: Sequence[int]) -> Plan:
        """The lowest that is not known to fail."""
        *_, top = rungs = list(self.rungs())
        longest = max(lengths, default=0)
        for plan in rungs:
            if min(plan.micro_batch, len(lengths)) * longest < self._limit(plan.recompute):
                return plan
        return top

    def lethal_clamps(self, lengths: Mapping[int, int], clamp_length: int) -> dict[int, int]:
        """A length that was killed alone twice has failed alone twice, so its like are clamped without a try."""
        alone = sorted(piece.length for piece in self._lethal if (piece.rows, piece.recompute) == (1, self.modes[-1]))
        if len(alone) < 2:
            return {}
        shorter = _shorter(alone[0], clamp_length)
        return {sample: shorter for sample, length in lengths.items() if length >= alone[0] and length > shorter}

    def fitted(self, climb: "Climb", longest: int) -> None:
        self._longest_fitted = max(self._longest_fitted, longest)
        self._quiet_steps = 0 if climb.failures else self._quiet_steps + 1
        was_passing = climb.waited and not climb.plan.clamps
        if was_passing or self._quiet_steps >= QUIET_STEPS:
            self._too_large.clear()

    def remember(self, fault: OutOfMemory, mode: Recompute) -> None:
        if fault.injected:
            return
        self._failed_with_mb, size = self._usable_mb, fault.rows * fault.length
        for weaker in self.modes[: self.modes.index(mode) + 1]:
            self._too_large[weaker] = min(size, self._too_large.get(weaker, size))

    def waits(self, length: int) -> Sequence[float]:
        """How long to wait before a clamp: longer where there is reason to think that the failure will pass."""
        squeezed = self._usable_mb < self._usual_mb * (1 - _NOTABLE_CHANGE)
        return _LONG_WAITS if squeezed or length <= self._longest_fitted else _SHORT_WAIT

    def stop_waiting(self) -> None:
        """The shortage has lasted, so it is the new normal."""
        self._accept_budget(self._usable_mb)

    def _limit(self, mode: Recompute) -> float:
        stronger = self.modes[self.modes.index(mode) :]
        lethal = (_CAUTION * piece.rows * piece.length for piece in self._lethal if piece.recompute in stronger)
        return min([self._too_large.get(mode, math.inf), *lethal])

    def _accept_budget(self, usable_mb: float) -> None:
        self._usual_mb, self._longest_fitted = usable_mb, 0


class Climb:
    """One step's way up the ladder. It is bounded: each remedy is used up, or makes something smaller."""

    def __init__(self, ladder: Ladder, plan: Plan, clamp_length: int) -> None:
        self._ladder, self.plan, self._clamp_length = ladder, plan, clamp_length
        self.failures = 0
        self._retried_after_flush = False
        self._waits_by_sample: dict[int, int] = {}

    @property
    def waited(self) -> bool:
        return bool(self._waits_by_sample)

    def remedy(self, fault: OutOfMemory, flush_could_help: bool) -> Remedy | None:
        """What to do after the flush that follows every failure. None if nothing is left."""
        self.failures += 1
        if flush_could_help and not self._retried_after_flush:
            self._retried_after_flush = True
            return TryAgain()
        self._ladder.remember(fault, self.plan.recompute)
        if fault.sample is None:
            split = Split(self.plan.micro_batch, _half(fault.rows))
            self.plan = replace(self.plan, micro_batch=split.new)
            return split
        if stronger := self._ladder.modes[self._ladder.modes.index(self.plan.recompute) + 1 :]:
            self.plan = replace(self.plan, micro_batch=1, recompute=stronger[0])
            return SwitchRecompute(stronger[0])
        self.plan = replace(self.plan, micro_batch=1)
        return self._wait_or_clamp(fault.sample, fault.length)

    def come_down(self, lengths: Sequence[int]) -> None:
        """After a clamp, the rows that are left may need none of the other remedies."""
        self.plan = replace(self._ladder.first_rung(lengths), clamps=self.plan.clamps)

    def _wait_or_clamp(self, sample: int, length: int) -> TryAgain | Clamp | None:
        waits, waited = self._ladder.waits(length), self._waits_by_sample.get(sample, 0)
        if waited < len(waits):
            self._waits_by_sample[sample] = waited + 1
            return TryAgain(waits[waited])
        if len(waits) > len(_SHORT_WAIT):
            self._ladder.stop_waiting()
        if length <= SHORTEST_CLAMP:
            return None
        shorter = _shorter(length, self._clamp_length)
        self.plan = replace(self.plan, clamps={**self.plan.clamps, sample: shorter})
        return Clamp(sample, shorter)


def _shorter(length: int, clamp_length: int) -> int:
    return max(SHORTEST_CLAMP, clamp_length if clamp_length < length else length // 2)


def _half(rows: int) -> int:
    return (rows + 1) // 2
