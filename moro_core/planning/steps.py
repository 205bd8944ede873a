"""The steps of a run that stand for the rest: the median one, and the one with the longest row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.planning.outlook import Piece

_STEPS_SEARCHED = 20_000  # and a whole epoch at least


@dataclass(frozen=True)
class Step:
    """It may stand for several: an epoch's short last step can hold the longest row, and another the largest piece."""

    candidates: list[list[tuple[int, int]]]  # each row's length and target tokens, longest first, as they are run

    def first_piece(self, micro_batch: int) -> Piece:
        rows = max((rows[:micro_batch] for rows in self.candidates), key=lambda rows: len(rows) * rows[0][0])
        return Piece(len(rows), rows[0][0], sum(target_tokens for _, target_tokens in rows))

    @property
    def longest(self) -> int:
        return self.first_piece(1).length


@dataclass(frozen=True)
class Steps:
    typical: Step
    worst: Step
    count: int | None
    lengths: NDArray[np.int64]  # of every sample that is trained, before any clamp

    @classmethod
    def of(cls, corpus: Corpus, settings: Settings, longest_row: int | None) -> "Steps":
        order = SampleOrder(corpus.training, settings.project.seed, settings.training.effective_batch)
        count = settings.training.total_steps(order.steps_per_epoch)
        lengths = np.minimum(corpus.lengths, longest_row or corpus.lengths.max())
        searched = min(count, max(order.steps_per_epoch, _STEPS_SEARCHED))
        batches = sorted(map(np.array, map(order.at, range(1, searched + 1))), key=lambda batch: lengths[batch].max())
        worst_of_each_size = {len(batch): batch for batch in batches}

        def rows(batch: NDArray[np.intp]) -> list[tuple[int, int]]:
            target_tokens = np.minimum(corpus.target_tokens[batch], lengths[batch] - 1)
            return sorted(zip(lengths[batch].tolist(), target_tokens.tolist(), strict=True), reverse=True)

        typical, worst = Step([rows(batches[len(batches) // 2])]), Step([*map(rows, worst_of_each_size.values())])
        return cls(typical, worst, count, corpus.lengths[np.unique(np.concatenate(batches))])

    @classmethod
    def assumed(cls, length: int, settings: Settings) -> "Steps":
        step = Step([[(length, length - 1)] * settings.training.batch_size])
        return cls(step, step, None, np.zeros(0, np.int64))
