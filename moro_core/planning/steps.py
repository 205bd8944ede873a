"""The steps of a run that stand for the rest: the median one, and the one with the longest row."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus
from moro_core.data.samples import Sample
from moro_core.healing.micro_batches import MicroBatchPlanner, PairPlanner
from moro_core.recipes.preference import for_pairs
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
    planner_of: Callable[[int, MicroBatchPlanner], MicroBatchPlanner] = lambda _candidate, planner: planner

    def largest_micro_batch(self, planner: MicroBatchPlanner, micro_batch: int) -> Largest:
        def of(candidate: int, rows: list[tuple[int, int]]) -> tuple[int, Largest]:
            own = self.planner_of(candidate, planner)
            group = max(own.group([length for length, _ in rows], micro_batch), key=lambda each: each.tokens)
            shared, whole = group.prefixes[-1].length if group.prefixes else 0, [rows[row] for row in group.rows]
            prompts = own.pairs if isinstance(own, PairPlanner) and whole[0][0] <= own.packs_up_to else {}
            lengths = [
                rows[row][0] - shared - (prompts.get(row, 0) if row - 1 in group.rows else 0) for row in group.rows
            ]
            sizes = tuple(
                (length, min(targets, length - 1)) for length, (_, targets) in zip(lengths, whole, strict=True)
            )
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

        store, objective = corpus.store, settings.training.objective
        answers = [(store.lengths, store.rows["targets"]), (store.rows["rejected"], store.rows["rejected_targets"])]

        def rows(batch: NDArray[np.intp]) -> list[tuple[int, int]]:
            sizes = (
                (min(int(own[each]), int(lengths[each])), int(targets[each]))
                for each in batch
                for own, targets in answers
            )
            return [(length, min(targets, length - 1)) for length, targets in sizes if length]

        def candidates(chosen: list[NDArray[np.intp]]) -> Candidates:
            def read(candidate: int) -> Iterator[Sample]:
                for index in chosen[candidate]:
                    for text in filter(None, [store.sample(index), store.rejected(index)]):
                        yield Sample(text.index, text.ids[:longest_row], text.targets[:longest_row])

            def planner_of(candidate: int, planner: MicroBatchPlanner) -> MicroBatchPlanner:
                if objective == "sft":
                    return with_contents(planner, read(candidate))
                texts = list(read(candidate)) if objective == "dpo" else []
                return for_pairs(
                    planner, {place: (texts[place - 1], texts[place]) for place in range(1, len(texts), 2)}
                )

            return Candidates([*map(rows, chosen)], planner_of)

        typical, worst = candidates([batches[len(batches) // 2]]), candidates(largest)
        return cls(typical, worst, count, corpus.lengths[np.unique(np.concatenate(batches))])

    @classmethod
    def assumed(cls, length: int, settings: Settings) -> "Steps":
        step = Candidates([[(length, length - 1)] * settings.training.most_rows()])
        return cls(step, step, None, np.zeros(0, np.int64))
