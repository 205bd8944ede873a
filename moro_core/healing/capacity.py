"""How many tokens a micro-batch can hold, learned from the peaks of steps and from failures.

A micro-batch's load is its tokens, less what activation checkpointing saves of them.
"""

import math

_SAFETY = 0.95
_CAUTION = 0.6  # of a load that failed
# A smaller rise in memory is too much noise to predict from.
_LEAST_GROWTH_MB, _LEAST_SHARE_OF_THE_ROOM = 64, 0.05


class Capacity:
    def __init__(self) -> None:
        self.failed = math.inf  # the least load that did
        self._fitted = self._largest = self._mb_per_token = 0.0

    @property
    def measured(self) -> tuple[float, float]:
        """The largest load, and its MB per token. Checkpoints keep them, since one small step overrates a token."""
        return self._largest, self._mb_per_token

    def restore(self, measured: tuple[float, float]) -> None:
        self._largest, self._mb_per_token = measured

    def note_peak(self, load: float, growth_mb: float) -> None:
        """Learn from a peak. It also holds fixed costs, so the best guide is the leanest of the largest loads."""
        self.note_success(load)
        if load > self._largest or (load >= self._largest / 2 and growth_mb / load < self._mb_per_token):
            self._largest, self._mb_per_token = max(self._largest, load), growth_mb / load

    def note_success(self, load: float) -> None:
        self._fitted = max(self._fitted, load)

    def note_failure(self, load: float) -> None:
        self.failed = min(self.failed, load)
        self._fitted = self._fitted if self._fitted < self.failed else 0.0

    def forget_failures(self) -> None:
        self.failed = math.inf

    def is_exceeded_by(self, load: float, room_mb: float) -> bool:
        return load >= self.failed or load > self._predicted(room_mb)

    def safe_load(self, room_mb: float) -> float:
        """Return the load to bring a micro-batch down to, once it exceeds the capacity."""
        return min(self._predicted(room_mb), max(self._fitted, _CAUTION * self.failed))

    def _predicted(self, room_mb: float) -> float:
        if self._largest * self._mb_per_token < max(_LEAST_GROWTH_MB, _LEAST_SHARE_OF_THE_ROOM * room_mb):
            return math.inf
        return max(0.0, _SAFETY * room_mb / self._mb_per_token)
