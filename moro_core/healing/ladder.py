"""Levels 2 to 4: how to attempt a step, by what earlier steps have shown about memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from moro_core.healing.capacity import Capacity
from moro_core.healing.micro_batches import Group, MicroBatchPlanner
from moro_core.healing.prefixes import Prefix
from moro_core.run.events import CheckpointingMode, MicroBatchShape

QUIET_STEPS = 50
SHORTEST_CLAMP = 16
_SHORT_WAIT = (2.0,)
_LONG_WAITS = (2.0, 4.0, 8.0, 16.0, 30.0)
_CAUTION = 0.6  # of a lethal size; a kill costs too much to find the limit by trying
_KEPT_OF_A_CHECKPOINTED_LAYER, _SPARE_LAYERS = 0.1, 0.5  # its input; and gradients while a layer is gone through
_NOTABLE_CHANGE = 0.05  # of the budget; other processes move it a little all the time


@dataclass(frozen=True)
class MicroBatch:
    """Rows that go through the model together, and the activation checkpointing that they get."""

    rows: Sequence[int]  # positions in the batch, the longest first
    tokens: int
    checkpointing: CheckpointingMode
    layers: int  # how many are checkpointed
    prefixes: tuple[Prefix, ...] = ()  # that are computed before it, the shortest first


@dataclass(frozen=True)
class Plan:
    """How one attempt runs a step."""

    micro_batch_size: int  # under the batch size if memory has forced a split
    micro_batches: Sequence[MicroBatch]
    clamps: Mapping[int, int] = field(default_factory=dict)  # sample: length

    @property
    def largest(self) -> MicroBatch:
        return max(self.micro_batches, key=lambda each: each.tokens)

    @property
    def checkpointing(self) -> CheckpointingMode:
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

    def __init__(self, modes: Sequence[CheckpointingMode], layers: int, lethal: Sequence[MicroBatchShape] = ()) -> None:
        self.modes, self.layers = modes, layers
        self.capacity, self._too_large = Capacity(), dict[CheckpointingMode, int]()  # with every layer in that mode
        self._too_long_to_share = math.inf
        self._lethal = [shape for shape in lethal if shape.recompute in modes]
        self._quiet_steps = self._longest_fitted = 0
        self._allowed_mb = self._usable_mb = self._usual_mb = self._failed_with_mb = self._room_mb = 0.0

    def note_budget(self, usable_mb: float, allowed_mb: float, room_mb: float) -> None:
        """Take in the current budget.

        `allowed_mb` is what the settings would give if no other process were there. `room_mb` is what is left for
        a micro-batch.
        """
        if abs(allowed_mb - self._allowed_mb) >= 1:
            self._allowed_mb = allowed_mb
            self._accept_budget(usable_mb)
        self._usable_mb, self._usual_mb, self._room_mb = usable_mb, max(self._usual_mb, usable_mb), room_mb
        if usable_mb > self._failed_with_mb * (1 + _NOTABLE_CHANGE):
            self._forget_failures()

    def plan(
        self, lengths: Sequence[int], limits: Limits, most_rows: int, needed_from: Mapping[CheckpointingMode, int]
    ) -> Plan:
        """Return a plan with no more remedies than the micro-batches are expected to need.

        `needed_from` has, for each mode that this step has climbed to, the tokens from which on a micro-batch gets it.
        """
        shares_below = min(self._too_long_to_share, self._lethal_from(self.modes[-1]))
        groups = limits.planner.group(lengths, most_rows, shares_below=shares_below)
        if any(len(group.rows) > 1 and self._is_too_large(group.tokens) for group in groups) and limits.can_apply(2):
            groups = limits.planner.group(lengths, most_rows, self._safe_load(), shares_below)
            most_rows = min(len(group.rows) for group in groups)
        return Plan(most_rows, [self._micro_batch(group, needed_from) for group in groups])

    def lethal_clamps(self, lengths: Mapping[int, int], limits: Limits) -> dict[int, int]:
        """Return the clamps to make without a try: those of samples as long as two that were each killed alone."""
        alone = sorted(shape.length for shape in self._lethal if (shape.rows, shape.recompute) == (1, self.modes[-1]))
        if len(alone) < 2 or not limits.can_apply(4):
            return {}
        shorter = shorter_than(alone[1], limits.clamp_length)
        return {sample: shorter for sample, length in lengths.items() if length >= alone[1] and length > shorter}

    def note_success(self, plan: Plan, longest: int, growth_mb: float, *, failed: bool, waited: bool) -> None:
        """Learn from a plan that has run to its end, with a peak of `growth_mb` over the memory at rest."""
        self._longest_fitted = max(self._longest_fitted, longest)
        if plan.micro_batches and not any(map(self._is_at_a_higher_mode, plan.micro_batches)):
            self.capacity.note_peak(max(map(self._load, plan.micro_batches)), growth_mb)
        self._quiet_steps = 0 if failed else self._quiet_steps + 1
        was_passing = waited and not plan.clamps
        if was_passing or self._quiet_steps >= QUIET_STEPS:
            self._forget_failures()

    def note_failure(self, failed: MicroBatch) -> None:
        """Learn from a micro-batch that has run out of memory."""
        self._failed_with_mb = self._usable_mb
        if not self._is_at_a_higher_mode(failed):
            self.capacity.note_failure(self._load(failed))
            return
        self.capacity.note_failure(failed.tokens)
        for mode in self.modes[1 : self.modes.index(failed.checkpointing) + 1]:
            self._too_large[mode] = min(failed.tokens, self._too_large.get(mode, failed.tokens))

    def stronger_mode(self, failed: MicroBatch) -> CheckpointingMode | None:
        """Return the mode that saves more memory than `failed` had, or None if there is none."""
        if failed.checkpointing != "off" and failed.layers < self.layers:
            return failed.checkpointing
        return next(iter(self.modes[self.modes.index(failed.checkpointing) + 1 :]), None)

    def stop_sharing(self, length: int) -> None:
        """Run rows of this length or more whole. A prefix holds keys, values and their gradients in every layer."""
        self._too_long_to_share = min(self._too_long_to_share, length)

    def waits(self, length: int) -> Sequence[float]:
        """Return the seconds to wait before a clamp. They are more where the shortage is likely to pass."""
        squeezed = self._usable_mb < self._usual_mb * (1 - _NOTABLE_CHANGE)
        return _LONG_WAITS if squeezed or length <= self._longest_fitted else _SHORT_WAIT

    def stop_waiting(self) -> None:
        """Take a shortage that has lasted for the new normal."""
        self._accept_budget(self._usable_mb)

    def _micro_batch(self, group: Group, needed_from: Mapping[CheckpointingMode, int]) -> MicroBatch:
        rows, tokens, prefixes = group
        needed = (mode for mode in reversed(self.modes) if tokens >= needed_from.get(mode, math.inf))
        least_mode = next(needed, self.modes[0])
        if (least_mode == self.modes[0] and not self._is_too_large(tokens)) or len(self.modes) == 1:
            return MicroBatch(rows, tokens, least_mode, 0 if least_mode == "off" else self.layers, prefixes)
        stronger = self.modes[max(1, self.modes.index(least_mode)) :]
        enough = (
            mode for mode in stronger if tokens < min(self._too_large.get(mode, math.inf), self._lethal_from(mode))
        )
        in_all_layers = MicroBatch(rows, tokens, next(enough, stronger[-1]), self.layers, prefixes)
        if (least_mode, in_all_layers.checkpointing) != ("off", "on") or self._lethal:
            return in_all_layers
        in_fewer = (replace(in_all_layers, layers=layers) for layers in range(1, self.layers))
        return next((each for each in in_fewer if self._load(each) <= self._safe_load()), in_all_layers)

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

    def _lethal_from(self, mode: CheckpointingMode) -> float:
        """Return the tokens from which on a micro-batch in this mode might get the process killed again."""
        stronger = self.modes[self.modes.index(mode) :]
        sizes = (shape.tokens or shape.rows * shape.length for shape in self._lethal if shape.recompute in stronger)
        return _CAUTION * min(sizes, default=math.inf)

    def _forget_failures(self) -> None:
        self.capacity.forget_failures()
        self._too_large.clear()
        self._too_long_to_share = math.inf

    def _accept_budget(self, usable_mb: float) -> None:
        self._usual_mb, self._longest_fitted = usable_mb, 0


def lethal_shapes(
    killed: Sequence[MicroBatchShape], training: bool, lowest_mode: CheckpointingMode
) -> list[MicroBatchShape]:
    """Return the micro-batches to avoid in training, or in evaluation, of those that were running at a kill.

    A kill comes from a burst inside one layer, which both have, so each avoids the other's too. A lone row counts
    only where it was killed, since it can lead to a clamp.
    """
    own = [shape for shape in killed if shape.learning == training]
    others = (shape for shape in killed if shape.learning != training and shape.rows > 1)
    return [*own, *(msgspec.structs.replace(shape, recompute=lowest_mode) for shape in others)]


def shorter_than(length: int, clamp_length: int) -> int:
    return max(SHORTEST_CLAMP, clamp_length if clamp_length < length else length // 2)
