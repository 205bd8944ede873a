"""Supervised fine-tuning: the task of predicting each sample's target tokens."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.samples import Sample
from moro_core.engine.task import Backward, Batch, Losses
from moro_core.healing.ladder import Limits
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.model.language_model import ComputedPrefix
from moro_core.recipes.corpus_task import CorpusTask
from moro_core.recipes.model import ReadyToTrain


class SftTask(CorpusTask[Sample]):
    """Cross-entropy, as a mean over the target tokens of a step."""

    def __init__(
        self, ready: ReadyToTrain, corpus: Corpus, order: SampleOrder, settings: Settings, longest_row: int | None
    ) -> None:
        super().__init__(ready, corpus, order, settings, longest_row)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="moro-data")
        self._prefetched: deque[tuple[Sequence[int], Future[list[Sample]]]] = deque(maxlen=2)

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Sample]:
        rows, touched = [], []
        for sample in self._read_unless_prefetched(samples):
            [windows], entries = self._clamped(step, sample.index, [sample], clamps)
            rows += windows
            touched += entries
        planner = with_contents(self._planner, rows)
        return Batch(rows, Limits(self._settings.training.most_rows(len(rows)), planner, self.clamp_length()), touched)

    def forward_backward(self, rows: Sequence[Sample], step_target_tokens: int, backward: Backward) -> Losses:
        loss, by_row = self._model.losses(rows)
        backward(loss / step_target_tokens)
        return Losses(loss, by_row)

    def evaluate(self, rows: Sequence[Sample]) -> Losses:
        by_row = self._model.row_losses(rows)
        return Losses(by_row.sum(), by_row)

    def compute_prefix(self, row: Sample, length: int, *, training: bool) -> ComputedPrefix:
        self._model.use_dropout(training)
        return self._model.compute_prefix(row, length)

    def prefetch(self, samples: Sequence[int]) -> None:
        self._prefetched.append((samples, self._reader.submit(self._read, samples)))

    def close(self) -> None:
        self._reader.shutdown()

    def _read_unless_prefetched(self, samples: Sequence[int]) -> list[Sample]:
        for wanted, reading in self._prefetched:
            if wanted == samples and not reading.exception():
                return reading.result()
        return self._read(samples)

    def _read(self, samples: Sequence[int]) -> list[Sample]:
        return [self._corpus.sample(index) for index in samples]


def with_contents(planner: MicroBatchPlanner, rows: Iterable[Sample]) -> MicroBatchPlanner:
    """Return the planner for these rows. In a prefix, two tokens are alike only if both or neither is a target."""
    if not planner.shares_prefixes:
        return planner
    contents = [(2 * row.ids.astype(np.int64) + row.targets)[: row.needed_tokens] for row in rows]
    return dataclasses.replace(planner, contents=contents)
