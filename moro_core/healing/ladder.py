"""Levels 2 to 4: how to attempt a step, by what earlier ones have shown."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec

from moro_core.healing.capacity import Capacity
from moro_core.healing.packing import Packing
from moro_core.run.events import Piece, Recompute

QUIET_STEPS = 50
SHORTEST_CLAMP = 16
_SHORT_WAIT = (2.0,)
_LONG_WAITS = (2.0, 4.0, 8.0, 16.0, 30.0)
_CAUTION = 0.6  # of a lethal size; a kill costs too much to find the limit by trying
_KEPT_OF_A_RECOMPUTED_LAYER, _SPARE_LAYERS = 0.1, 0.5  # its input; and gradients while a layer is gone through
_NOTABLE_CHANGE = 0.05  # of the budget; other processes move it a little all the time


@dataclass(frozen=True)
class Part:
    """A piece of a step, and how it is run."""

    rows: Sequence[int]  # positions in the batch, the longest first
    tokens: int
    recompute: Recompute
    layers: int  # that are recomputed


@dataclass(frozen=True)
class Plan:
    micro_batch: int  # under the batch size if memory has split a piece
    parts: Sequence[Part]
    clamps: Mapping[int, int] = field(default_factory=dict)  # sample: length

    @property
    def largest(self) -> Part:
        return max(self.parts, key=lambda part: part.tokens)

    @property
    def recompute(self) -> Recompute:
        return self.largest.recompute if self.parts else "off"


class Ladder:
    """Learns what fits, so that a remedy comes before the failure, and only the pieces that need it pay for it."""

    def __init__(
        self,
        batch_size: int,
        packing: Packing,
        modes: Sequence[Recompute],
        layers: int,
        lethal: Sequence[Piece] = (),
        can_apply: Callable[[int], bool] = lambda _level: True,
    ) -> None:
        """`lethal` pieces were running when the kernel killed a process. They are never forgotten."""
        self.batch_size, self.modes, self.layers, self.packing = batch_size, modes, layers, packing
        self.capacity, self._too_large = Capacity(), dict[Recompute, int]()  # with every layer in that mode
        self._lethal = [piece for piece in lethal if piece.recompute in modes]
        self.can_apply, self._quiet_steps = can_apply, 0
        self._longest_fitted = 0
        self._allowed_mb = self._usable_mb = self._usual_mb = self._failed_with_mb = self._room_mb = 0.0

    def note_budget(self, usable_mb: float, allowed_mb: float, room_mb: float) -> None:
        """`allowed_mb` is what the settings would give if no other process were there. `room_mb` is for a piece."""
        if abs(allowed_mb - self._allowed_mb) >= 1:
            self._allowed_mb = allowed_mb
            self._accept_budget(usable_mb)
        self._usable_mb, self._usual_mb, self._room_mb = usable_mb, max(self._usual_mb, usable_mb), room_mb
        if usable_mb > self._failed_with_mb * (1 + _NOTABLE_CHANGE):
            self._forget_failures()

    def plan(self, lengths: Sequence[int], micro_batch: int, needed_from: Mapping[Recompute, int]) -> Plan:
        """With no more of the remedies than the pieces are expected to need. `needed_from` has, for each mode that
        this step has climbed to, the tokens from which on a piece gets it."""

        def tokens(piece: Sequence[int]) -> int:
            return self.packing.tokens([lengths[row] for row in piece])

        pieces = self.packing.pieces(lengths, micro_batch)
        if any(len(piece) > 1 and self._is_too_large(tokens(piece)) for piece in pieces) and self.can_apply(2):
            pieces = self.packing.pieces(lengths, micro_batch, self._safe_load())
            micro_batch = min(map(len, pieces))
        return Plan(micro_batch, [self._part(piece, tokens(piece), needed_from) for piece in pieces])

    def lethal_clamps(self, lengths: Mapping[int, int], clamp_length: int) -> dict[int, int]:
        """A length that was killed alone twice has failed alone twice, so its like are clamped without a try."""
        alone = sorted(piece.length for piece in self._lethal if (piece.rows, piece.recompute) == (1, self.modes[-1]))
        if len(alone) < 2 or not self.can_apply(4):
            return {}
        shorter = shorter_than(alone[1], clamp_length)
        return {sample: shorter for sample, length in lengths.items() if length >= alone[1] and length > shorter}

    def fitted(self, plan: Plan, longest: int, growth_mb: float, *, failed: bool, waited: bool) -> None:
        """`growth_mb` is how far the step's peak lay above the memory at rest."""
        self._longest_fitted = max(self._longest_fitted, longest)
        if plan.parts and not any(map(self._is_at_a_higher_mode, plan.parts)):
            self.capacity.note_peak(max(map(self._load, plan.parts)), growth_mb)
        self._quiet_steps = 0 if failed else self._quiet_steps + 1
        was_passing = waited and not plan.clamps
        if was_passing or self._quiet_steps >= QUIET_STEPS:
            self._forget_failures()

    def remember(self, part: Part) -> None:
        self._failed_with_mb = self._usable_mb
        if not self._is_at_a_higher_mode(part):
            self.capacity.note_failure(self._load(part))
            return
        self.capacity.note_failure(part.tokens)
        for mode in self.modes[1 : self.modes.index(part.recompute) + 1]:
            self._too_large[mode] = min(part.tokens, self._too_large.get(mode, part.tokens))

    def stronger_mode(self, part: Part) -> Recompute | None:
        if part.recompute != "off" and part.layers < self.layers:
            return part.recompute
        return next(iter(self.modes[self.modes.index(part.recompute) + 1 :]), None)

    def waits(self, length: int) -> Sequence[float]:
        """How long to wait before a clamp: longer where there is reason to think that the failure will pass."""
        squeezed = self._usable_mb < self._usual_mb * (1 - _NOTABLE_CHANGE)
        return _LONG_WAITS if squeezed or length <= self._longest_fitted else _SHORT_WAIT

    def stop_waiting(self) -> None:
        """The shortage has lasted, so it is the new normal."""
        self._accept_budget(self._usable_mb)

    def _part(self, rows: Sequence[int], tokens: int, needed_from: Mapping[Recompute, int]) -> Part:
        needed = (mode for mode in reversed(self.modes) if tokens >= needed_from.get(mode, math.inf))
        least_mode = next(needed, self.modes[0])
        if (least_mode == self.modes[0] and not self._is_too_large(tokens)) or len(self.modes) == 1:
            return Part(rows, tokens, least_mode, self.layers * (least_mode != "off"))
        stronger = self.modes[max(1, self.modes.index(least_mode)) :]
        fitting = (
            mode for mode in stronger if tokens < min(self._too_large.get(mode, math.inf), self._lethal_from(mode))
        )
        part = Part(rows, tokens, next(fitting, stronger[-1]), self.layers)
        if (least_mode, part.recompute) != ("off", "on") or self._lethal:
            return part
        fewer = (replace(part, layers=layers) for layers in range(1, self.layers))
        return next((each for each in fewer if self._load(each) <= self._safe_load()), part)

    def _load(self, part: Part) -> float:
        if self.modes[0] != "off":
            return part.tokens
        return part.tokens * min(
            1.0, 1 - (part.layers * (1 - _KEPT_OF_A_RECOMPUTED_LAYER) - _SPARE_LAYERS) / self.layers
        )

    def _is_at_a_higher_mode(self, part: Part) -> bool:
        """With all its layers, so that its memory says little about that of the lowest mode."""
        return part.recompute != self.modes[0] and part.layers == self.layers

    def _is_too_large(self, tokens: int) -> bool:
        return self.capacity.is_exceeded_by(tokens, self._room_mb) or tokens >= self._lethal_from(self.modes[0])

    def _safe_load(self) -> float:
        return min(self.capacity.safe_load(self._room_mb), self._lethal_from(self.modes[0]) - 1)

    def _lethal_from(self, mode: Recompute) -> float:
        """The tokens from which on a piece in this mode might get the process killed again."""
        stronger = self.modes[self.modes.index(mode) :]
        sizes = (piece.tokens or piece.rows * piece.length for piece in self._lethal if piece.recompute in stronger)
        return _CAUTION * min(sizes, default=math.inf)

    def _forget_failures(self) -> None:
        self.capacity.forget_failures()
        self._too_large.clear()

    def _accept_budget(self, usable_mb: float) -> None:
        self._usual_mb, self._longest_fitted = usable_mb, 0


def lethal_pieces(killed: Sequence[Piece], learning: bool, lowest_mode: Recompute) -> list[Piece]:
    """A kill comes from a burst inside one layer, which training and evaluation both have.

    So each splits what killed the other. A lone row counts only where it was killed, since it can lead to a clamp.
    """
    own = [piece for piece in killed if piece.learning == learning]
    others = (piece for piece in killed if piece.learning != learning and piece.rows > 1)
    return [*own, *(msgspec.structs.replace(piece, recompute=lowest_mode) for piece in others)]


def shorter_than(length: int, clamp_length: int) -> int:
    return max(SHORTEST_CLAMP, clamp_length if clamp_length < length else length // 2)
