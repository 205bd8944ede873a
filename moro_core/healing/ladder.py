"""Levels 2 to 4: how to attempt a step, by what earlier steps have shown about memory."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from moro_core.healing.capacity import Capacity
from moro_core.healing.micro_batches import Group, MicroBatchPlanner
from moro_core.healing.prefixes import Prefix
from moro_core.run.events import MicroBatchShape
from moro_core.run.rungs import EXACT_RUNGS, MODES, Mode, recompute_of

QUIET_STEPS = 50
SHORTEST_CLAMP = 16
_SHORT_WAIT = (2.0,)
_LONG_WAITS = (2.0, 4.0, 8.0, 16.0, 30.0)
_CAUTION = 0.6  # of a lethal size; a kill costs too much to find the limit by trying
_KEPT_OF_A_CHECKPOINTED_LAYER, _SPARE_LAYERS = 0.1, 0.5  # its input; and gradients while a layer is gone through
_ON_THE_EXACT_RUNGS = 0.3  # of the memory that activation checkpointing leaves
_NOTABLE_CHANGE = 0.05  # of the budget; other processes move it a little all the time


@dataclass(frozen=True)
class MicroBatch:
    """Rows that go through the model together, and the activation checkpointing that they get."""

    rows: Sequence[int]  # positions in the batch, the longest first
    tokens: int
    checkpointing: Mode
    layers: int  # how many are checkpointed
    prefixes: tuple[Prefix, ...] = ()  # that are computed before it, the shortest first


@dataclass(frozen=True)
class Plan:
    """How one attempt runs a step."""

    micro_batch_size: int  # under the batch size if memory has forced a split
    micro_batches: Sequence[MicroBatch]
    clamps: Mapping[int, int] = field(default_factory=dict)  # sample: length

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr(self).encode())

    @property
    def largest(self) -> MicroBatch:
        return max(self.micro_batches, key=lambda each: each.tokens)

    @property
    def checkpointing(self) -> Mode:
        return self.largest.checkpointing if self.micro_batches else "off"


@dataclass(frozen=True)
class Limits:
    """How a batch may be cut up."""

    batch_size: int  # the most rows in a micro-batch
    planner: MicroBatchPlanner
    clamp_length: int  # what a sample that does not fit is first clamped to
    can_apply: Callable[[int], bool] = lambda _level: True  # it is asked only when that level is needed


class Ladder:
    """Learns what fits, so that a remedy comes before the OOM, and only the micro-batches that need it pay for it.

    A micro-batch is lethal if it was running when the kernel killed a process for lack of RAM. The ladder forgets
    an OOM after a while, but never a kill.
    """

    def __init__(
        self,
        modes: Sequence[Mode],
        layers: int,
        lethal: Sequence[MicroBatchShape] = (),
        may_use: Callable[[Mode], bool] = lambda _mode: True,
    ) -> None:
        """`may_use` may have to run the model, so it is asked about a mode only when that is needed."""
        self.modes, self.layers, self._may_use = modes, layers, may_use
        self.capacity = Capacity()
        self._in_all_layers = {mode: Capacity() for mode in modes}  # in tokens, and from failures alone
        self._too_long_to_share = math.inf
        self._lethal = [shape for shape in lethal if shape.mode in modes]
        self._quiet_steps = self._longest_fitted = 0
        self._allowed_mb = self.usable_mb = self._usual_mb = self._failed_with_mb = self._room_mb = 0.0

    def note_budget(self, usable_mb: float, allowed_mb: float, room_mb: float) -> None:
        """Take in the current budget.

        `allowed_mb` is what the settings would give if no other process were there. `room_mb` is what is left for
        a micro-batch.
        """
        if abs(allowed_mb - self._allowed_mb) >= 1:
            self._allowed_mb = allowed_mb
            self._accept_budget(usable_mb)
        self.usable_mb, self._usual_mb, self._room_mb = usable_mb, max(self._usual_mb, usable_mb), room_mb
        if usable_mb > self._failed_with_mb * (1 + _NOTABLE_CHANGE):
            self._forget_failures()

    def plan(self, lengths: Sequence[int], limits: Limits, most_rows: int, needed_from: Mapping[Mode, int]) -> Plan:
        """Return a plan with no more remedies than the micro-batches are expected to need.

        `needed_from` has, for each mode that this step has climbed to, the tokens from which on a micro-batch gets it.
        """
        shares_below = min(self._too_long_to_share, self._lethal_from(self._last_to_share()))
        groups = limits.planner.group(lengths, most_rows, shares_below=shares_below)
        if any(len(group.rows) > 1 and self._is_too_large(group.tokens) for group in groups) and limits.can_apply(2):
            groups = limits.planner.group(lengths, most_rows, self._safe_load(), shares_below)
            most_rows = min(len(group.rows) for group in groups)
        return Plan(most_rows, [self._micro_batch(group, needed_from) for group in groups])

    def lethal_clamps(self, lengths: Mapping[int, int], limits: Limits) -> dict[int, int]:
        """Return the clamps to make without a try: those of samples as long as two that were each killed alone."""
        alone = sorted(shape.length for shape in self._lethal if shape.rows == 1 and self._is_the_top(shape.mode))
        if len(alone) < 2 or not limits.can_apply(4):
            return {}
        shorter = shorter_than(alone[1], limits.clamp_length)
        return {sample: shorter for sample, length in lengths.items() if length >= alone[1] and length > shorter}

    def note_success(self, plan: Plan, longest: int, growth_mb: float, *, failed: bool, waited: bool) -> None:
        """Learn from a plan that has run to its end, with a peak of `growth_mb` over the memory at rest."""
        self._longest_fitted = max(self._longest_fitted, longest)
        if plan.micro_batches and not any(map(self._is_at_a_higher_mode, plan.micro_batches)):
            self.capacity.note_peak(max(map(self._load, plan.micro_batches)), growth_mb)
        for micro_batch in filter(self._is_at_a_higher_mode, plan.micro_batches):
            self._in_all_layers[micro_batch.checkpointing].note_success(micro_batch.tokens)
        self._quiet_steps = 0 if failed else self._quiet_steps + 1
        was_passing = waited and not plan.clamps
        if was_passing or self._quiet_steps >= QUIET_STEPS:
            self._forget_failures()

    def note_failure(self, failed: MicroBatch) -> None:
        """Learn from a micro-batch that has run out of memory."""
        self._failed_with_mb = self.usable_mb
        if not self._is_at_a_higher_mode(failed):
            self.capacity.note_failure(self._load(failed))
            return
        self.capacity.note_failure(failed.tokens)
        for mode in self.modes[1 : self.modes.index(failed.checkpointing) + 1]:
            self._in_all_layers[mode].note_failure(failed.tokens)

    def stronger_mode(self, failed: MicroBatch) -> Mode | None:
        """Return the mode that saves more memory than `failed` had, or None if there is none."""
        if failed.checkpointing != "off" and failed.layers < self.layers:
            return failed.checkpointing
        return next(self._above(failed.checkpointing), None)

    def should_stop_sharing(self, failed: MicroBatch) -> bool:
        """Return whether running its rows whole comes next. No exact rung makes a prefix much smaller."""
        is_in_all_layers = failed.checkpointing == "off" or failed.layers == self.layers
        is_high_enough = MODES.index(failed.checkpointing) >= MODES.index(self._last_to_share())
        return bool(failed.prefixes) and is_in_all_layers and is_high_enough

    def stop_sharing(self, length: int) -> None:
        """Run rows of this length or more whole. A prefix holds keys, values and their gradients in every layer."""
        self._too_long_to_share = min(self._too_long_to_share, length)

    def is_a_neighbour_to_blame(self, length: int) -> bool:
        """Return whether a row has fitted before another process took memory, or would fit if that gave it back."""
        if self._is_squeezed and length <= self._longest_fitted:
            return True
        taken_mb = self._allowed_mb - self.usable_mb
        if taken_mb <= _NOTABLE_CHANGE * self._allowed_mb:
            return False
        needed_mb = self.capacity.measured[1] * self._load(MicroBatch((), length, "on", self.layers))
        if not self._is_the_top("on"):
            needed_mb *= _ON_THE_EXACT_RUNGS
        if needed_mb <= self._room_mb:  # which it has just disproved
            needed_mb = self._room_mb * (2 if self._is_squeezed else 4)  # what was always there will hardly leave
        return needed_mb <= self._room_mb + taken_mb

    def waits(self, length: int) -> Sequence[float]:
        """Return the seconds to wait before a clamp. They are more where the shortage is likely to pass."""
        return _LONG_WAITS if self._is_squeezed or length <= self._longest_fitted else _SHORT_WAIT

    def stop_waiting(self) -> None:
        """Take a shortage that has lasted for the new normal."""
        self._accept_budget(self.usable_mb)

    def _micro_batch(self, group: Group, needed_from: Mapping[Mode, int]) -> MicroBatch:
        rows, tokens, prefixes = group
        needed = (mode for mode in reversed(self.modes) if tokens >= needed_from.get(mode, math.inf))
        least_mode = next(needed, self.modes[0])
        in_the_least = MicroBatch(rows, tokens, least_mode, 0 if least_mode == "off" else self.layers, prefixes)
        if least_mode == self.modes[0] and not self._is_too_large(tokens):
            return in_the_least
        mode = least_mode
        for mode in self._above(least_mode, or_itself=least_mode != self.modes[0]):
            if tokens <= self._in_all_layers[mode].safe_load(math.inf) and tokens < self._lethal_from(mode):
                break
        if mode == self.modes[0]:
            return in_the_least
        in_all_layers = MicroBatch(rows, tokens, mode, self.layers, prefixes)
        if (least_mode, in_all_layers.checkpointing) != ("off", "on") or self._lethal:
            return in_all_layers
        in_fewer = (replace(in_all_layers, layers=layers) for layers in range(1, self.layers))
        return next((each for each in in_fewer if self._load(each) <= self._safe_load()), in_all_layers)

    def _above(self, mode: Mode, *, or_itself: bool = False) -> Iterator[Mode]:
        lowest = MODES.index(mode) + (0 if or_itself else 1)
        return (each for each in self.modes if MODES.index(each) >= lowest and self._may_use(each))

    def _is_the_top(self, mode: Mode) -> bool:
        return next(self._above(mode), None) is None

    def _last_to_share(self) -> Mode:
        return max((mode for mode in self.modes if mode not in EXACT_RUNGS), key=MODES.index)

    @property
    def _is_squeezed(self) -> bool:
        return self.usable_mb < self._usual_mb * (1 - _NOTABLE_CHANGE)

    def _load(self, micro_batch: MicroBatch) -> float:
        if self.modes[0] != "off":
            return micro_batch.tokens
        layers_saved = micro_batch.layers * (1 - _KEPT_OF_A_CHECKPOINTED_LAYER) - _SPARE_LAYERS
        return micro_batch.tokens * min(1.0, 1 - layers_saved / self.layers)

    def _is_at_a_higher_mode(self, micro_batch: MicroBatch) -> bool:
        """Return whether all its layers are above the lowest mode, so that its memory says little about that mode."""
        return micro_batch.checkpointing != self.modes[0] and micro_batch.layers == self.layers

    def _is_too_large(self, tokens: int) -> bool:
        return self.capacity.is_exceeded_by(tokens, self._room_mb) or tokens >= self._lethal_from(self.modes[0])

    def _safe_load(self) -> float:
        return min(self.capacity.safe_load(self._room_mb), self._lethal_from(self.modes[0]) - 1)

    def _lethal_from(self, mode: Mode) -> float:
        """Return the tokens from which on a micro-batch in this mode might get the process killed again."""

        def counts(killed_in: Mode) -> bool:
            if MODES.index(killed_in) >= MODES.index(mode):
                return True
            # Where checkpointing was not enough, the rungs are not tried one kill at a time.
            return killed_in != "off" and not self._is_the_top(mode)

        sizes = (shape.tokens or shape.rows * shape.length for shape in self._lethal if counts(shape.mode))
        return _CAUTION * min(sizes, default=math.inf)

    def _forget_failures(self) -> None:
        for capacity in (self.capacity, *self._in_all_layers.values()):
            capacity.forget_failures()
        self._too_long_to_share = math.inf

    def _accept_budget(self, usable_mb: float) -> None:
        self._usual_mb, self._longest_fitted = usable_mb, 0


def lethal_shapes(killed: Sequence[MicroBatchShape], training: bool, lowest_mode: Mode) -> list[MicroBatchShape]:
    """Return the micro-batches to avoid in training, or in evaluation, of those that were running at a kill.

    A kill comes from a burst inside one layer, which both have, so each avoids the other's too. A lone row counts
    only where it was killed, since it can lead to a clamp.
    """
    own = [shape for shape in killed if shape.learning == training]
    others = (shape for shape in killed if shape.learning != training and shape.rows > 1)
    return [*own, *(msgspec.structs.replace(shape, recompute=recompute_of(lowest_mode), rung=None) for shape in others)]


def shorter_than(length: int, clamp_length: int) -> int:
    return max(SHORTEST_CLAMP, clamp_length if clamp_length < length else length // 2)
