"""The steps of a run that stand for the rest: the median one, and the one with the longest row."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.planning.outlook import Piece


@dataclass(frozen=True)
class Step:
    lengths: NDArray[np.int64]  # longest first, as they are run
    target_tokens: NDArray[np.int64]

    def first_piece(self, micro_batch: int) -> Piece:
        rows = min(micro_batch, len(self.lengths))
        return Piece(rows, int(self.lengths[0]), int(self.target_tokens[:rows].sum()))


@dataclass(frozen=True)
class Steps:
    typical: Step
    worst: Step
    count: int | None
    lengths: NDArray[np.int64]  # of every sample that is trained

    @classmethod
    def of(cls, corpus: Corpus, settings: Settings, longest_row: int | None) -> "Steps":
        order = SampleOrder(corpus.training, settings.project.seed, settings.training.effective_batch)
        count = settings.training.total_steps(order.steps_per_epoch)
        lengths = np.minimum(corpus.lengths, longest_row or corpus.lengths.max())
        batches = [np.array(order.at(step)) for step in range(1, min(count, order.steps_per_epoch) + 1)]
        batches.sort(key=lambda batch: lengths[batch].max() * min(len(batch), settings.training.batch_size))

        def step(batch: NDArray[np.intp]) -> Step:
            rows = batch[np.argsort(-lengths[batch], kind="stable")]
            return Step(lengths[rows], np.minimum(corpus.target_tokens[rows], lengths[rows] - 1))

        return cls(step(batches[len(batches) // 2]), step(batches[-1]), count, lengths[np.concatenate(batches)])

    @classmethod
    def assumed(cls, length: int, settings: Settings) -> "Steps":
        lengths = np.full(settings.training.batch_size, length)
        return cls(step := Step(lengths, lengths - 1), step, None, lengths[:0])
