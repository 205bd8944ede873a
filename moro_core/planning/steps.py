"""The steps of a run that stand for the rest: the median one, and the one with the longest row."""

import heapq
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.healing.micro_batches import MicroBatchPlanner

_STEPS_SEARCHED = 20_000  # and a whole epoch at least
_CANDIDATES = 100

RowSizes = tuple[tuple[int, int], ...]
"""A micro-batch: each row's length and target tokens, the longest first."""


@dataclass(frozen=True)
class Candidates:
    """Some steps that are judged together, since the longest row and the largest micro-batch may be in two."""

    candidates: list[list[tuple[int, int]]]  # each row's length and target tokens

    def largest_micro_batch(self, planner: MicroBatchPlanner, micro_batch: int) -> RowSizes:
        def of(rows: list[tuple[int, int]]) -> RowSizes:
            return tuple(rows[row] for row in planner.group([length for length, _ in rows], micro_batch)[0].rows)

        return max(map(of, self.candidates), key=lambda rows: planner.tokens([length for length, _ in rows]))

    @property
    def longest(self) -> int:
        return max(length for rows in self.candidates for length, _ in rows)


@dataclass(frozen=True)
class Steps:
    typical: Candidates
    worst: Candidates
    count: int | None
    lengths: NDArray[np.int64]  # of every sample that is trained, before any clamp

    @classmethod
    def of(cls, corpus: Corpus, settings: Settings, longest_row: int | None) -> "Steps":
        order = SampleOrder(corpus.training, settings.project.seed, settings.training.effective_batch)
        count = settings.training.total_steps(order.steps_per_epoch)
        lengths = np.minimum(corpus.lengths, longest_row or corpus.lengths.max())
        searched = min(count, max(order.steps_per_epoch, _STEPS_SEARCHED))
        batches = sorted(map(np.array, map(order.at, range(1, searched + 1))), key=lambda batch: lengths[batch].max())
        largest = batches[-_CANDIDATES:] + heapq.nlargest(_CANDIDATES, batches, key=lambda batch: lengths[batch].sum())

        def rows(batch: NDArray[np.intp]) -> list[tuple[int, int]]:
            target_tokens = np.minimum(corpus.target_tokens[batch], lengths[batch] - 1)
            return list(zip(lengths[batch].tolist(), target_tokens.tolist(), strict=True))

        typical, worst = Candidates([rows(batches[len(batches) // 2])]), Candidates([*map(rows, largest)])
        return cls(typical, worst, count, corpus.lengths[np.unique(np.concatenate(batches))])

    @classmethod
    def assumed(cls, length: int, settings: Settings) -> "Steps":
        step = Candidates([[(length, length - 1)] * settings.training.most_rows()])
        return cls(step, step, None, np.zeros(0, np.int64))
