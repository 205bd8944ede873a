"""The steps of a run that stand for the rest: the median one, and the one with the longest row."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus
from moro_core.data.samples import Sample
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.recipes.sft import with_contents

_STEPS_SEARCHED = 20_000  # and a whole epoch at least
_CANDIDATES = 100

RowSizes = tuple[tuple[int, int], ...]
"""What a micro-batch holds: each row's length and target tokens. A shared prefix counts as a row of its own."""


class Largest(NamedTuple):
    """The micro-batch that takes the most memory."""

    rows: int
    longest: int
    sizes: RowSizes
    own_tokens: int  # without the prefix


@dataclass(frozen=True)
class Candidates:
    """Some steps that are judged together, since the longest row and the largest micro-batch may be in two."""

    candidates: list[list[tuple[int, int]]]  # each row's length and target tokens
    read: Callable[[int], Iterable[Sample]] = lambda _candidate: ()

    def largest_micro_batch(self, planner: MicroBatchPlanner, micro_batch: int) -> Largest:
        def of(candidate: int, rows: list[tuple[int, int]]) -> tuple[int, Largest]:
            groups = with_contents(planner, self.read(candidate)).group([length for length, _ in rows], micro_batch)
            group = max(groups, key=lambda each: each.tokens)
            shared, whole = group.prefixes[-1].length if group.prefixes else 0, [rows[row] for row in group.rows]
            sizes = tuple((length - shared, min(targets, length - shared - 1)) for length, targets in whole)
            held = ((shared, 0), *sizes) if shared else sizes
            return group.tokens, Largest(len(whole), whole[0][0], held, group.tokens - shared)

        return max(starmap(of, enumerate(self.candidates)))[1]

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
        order = corpus.order(settings.training.effective_batch)
        count = settings.training.total_steps(order.steps_per_epoch)
        lengths = np.minimum(corpus.lengths, longest_row or corpus.lengths.max())
        searched = min(count, max(order.steps_per_epoch, _STEPS_SEARCHED))
        batches = sorted(map(np.array, map(order.at, range(1, searched + 1))), key=lambda batch: lengths[batch].max())
        largest = batches[-_CANDIDATES:] + heapq.nlargest(_CANDIDATES, batches, key=lambda batch: lengths[batch].sum())

        def rows(batch: NDArray[np.intp]) -> list[tuple[int, int]]:
            target_tokens = np.minimum(corpus.target_tokens[batch], lengths[batch] - 1)
            return list(zip(lengths[batch].tolist(), target_tokens.tolist(), strict=True))

        def candidates(chosen: list[NDArray[np.intp]]) -> Candidates:
            def read(candidate: int) -> Iterator[Sample]:
                for sample in map(corpus.sample, chosen[candidate]):
                    yield Sample(sample.index, sample.ids[:longest_row], sample.targets[:longest_row])

            return Candidates([*map(rows, chosen)], read)

        typical, worst = candidates([batches[len(batches) // 2]]), candidates(largest)
        return cls(typical, worst, count, corpus.lengths[np.unique(np.concatenate(batches))])

    @classmethod
    def assumed(cls, length: int, settings: Settings) -> "Steps":
        step = Candidates([[(length, length - 1)] * settings.training.most_rows()])
        return cls(step, step, None, np.zeros(0, np.int64))
