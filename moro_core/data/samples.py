"""A sample in tokens, and how a long one is made shorter."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moro_core.run.events import ClampMode


@dataclass(frozen=True, eq=False)
class Sample:
    """A whole sample, or one window of it."""

    index: int  # in its corpus
    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]  # the tokens to predict; never the first

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_tokens(self) -> int:
        return int(self.targets.sum())

    @property
    def needed_tokens(self) -> int:
        """How many tokens come before the last target. No loss depends on the model's output for the others."""
        return max(1, len(self) - 1 - int(self.targets[::-1].argmax()))

    def clamped(self, length: int, mode: ClampMode) -> list["Sample"]:
        """Return rows of at most `length` tokens. A row with nothing to predict is left out."""
        if len(self) <= length:
            return [self]
        rows = []
        for start, end, first_target in self._windows_with_a_target(length, mode):
            targets = self.targets[start:end].copy()
            targets[: first_target - start] = False
            rows.append(Sample(self.index, self.ids[start:end], targets))
        return rows

    def tokens_dropped(self, length: int, mode: ClampMode) -> int:
        """Return how many tokens are in none of the rows that `clamped` gives."""
        return tokens_outside(len(self), [window[:2] for window in self._windows_with_a_target(length, mode)])

    def _windows_with_a_target(self, length: int, mode: ClampMode) -> list[tuple[int, int, int]]:
        every = windows(len(self), length, mode)
        return [(start, end, first) for start, end, first in every if self.targets[first:end].any()]


@dataclass(frozen=True)
class Prompt:
    """A sample up to its last answer, as a row to generate from."""

    index: int  # in its corpus
    ids: list[int]
    reference: list[int]  # what follows in the sample
    target_tokens: int  # the most to generate

    def __len__(self) -> int:
        return len(self.ids) + self.target_tokens


def tokens_outside(tokens: int, spans: list[tuple[int, int]]) -> int:
    """Return how many of a sample's tokens lie in none of `spans`, each a start and an end."""
    is_outside = np.ones(tokens, np.bool_)
    for start, end in spans:
        is_outside[start:end] = False
    return int(is_outside.sum())


def windows(tokens: int, length: int, mode: ClampMode) -> list[tuple[int, int, int]]:
    """Return each window's start, end and first target, for a sample that is longer than `length`."""
    last = tokens - length
    starts = [*range(0, last, max(1, length // 2)), last] if mode == "window" else [0]
    ends = [start + length for start in starts]
    return list(zip(starts, ends, [1, *ends], strict=False))
