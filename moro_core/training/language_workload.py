"""The built-in workload: a causal language model on a corpus."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from moro_core.config.settings import Settings, TrainingSettings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.rows import Origin
from moro_core.data.samples import Sample
from moro_core.healing.damage import REFERENCE_ROWS
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import modes_in_use
from moro_core.run.events import CheckpointingMode, SampleTouched
from moro_core.training.workload import Batch

_ENOUGH_TOKENS_ON_A_CPU = 448


class LanguageWorkload:
    reads_text = True

    def __init__(
        self, model: LanguageModel, corpus: Corpus, order: SampleOrder, settings: Settings, longest_row: int | None
    ) -> None:
        self._model, self._corpus, self._settings, self._longest_row = model, corpus, settings, longest_row
        # Until the first epoch ends, its last rows cannot have been learned by heart. The shorter ones cost less.
        last = [row for row in order.last_of_the_first_epoch(2 * REFERENCE_ROWS) if corpus.target_tokens[row]]
        self._reference = [[row] for row in sorted(last, key=self.length)[:REFERENCE_ROWS]]
        self._percentiles: dict[float, int] = {}
        self.layers, self.planner = model.checkpointing.layers, planner_for(model, settings.training, model.device.type)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="moro-data")
        self._ahead: deque[tuple[Sequence[int], Future[list[Sample]]]] = deque(maxlen=2)

    def close(self) -> None:
        self._reader.shutdown()

    @property
    def checkpointing_modes(self) -> Sequence[CheckpointingMode]:
        return modes_in_use(self._model.checkpointing.modes, self._settings.training)

    @property
    def clamp_length(self) -> int:
        percentile = self._settings.healing.clamp_percentile
        if percentile not in self._percentiles:
            self._percentiles[percentile] = self._corpus.length_at(percentile)
        return self._percentiles[percentile]

    def length(self, sample: int) -> int:
        return int(self._corpus.lengths[sample])

    def look_ahead(self, samples: Sequence[int]) -> None:
        self._ahead.append((samples, self._reader.submit(self._read, samples)))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Sample]:
        batch: Batch[Sample] = Batch([], [])
        mode = self._settings.healing.clamp
        ahead = next((reading for wanted, reading in self._ahead if wanted == samples), None)
        for sample in ahead.result() if ahead and not ahead.exception() else self._read(samples):
            length = clamps.get(sample.index) or self._longest_row or len(sample)
            batch.rows.extend(sample.clamped(length, mode))
            if len(sample) > length:
                reason = "it does not fit in memory" if sample.index in clamps else "it is over dataset.max_seq_length"
                origin, dropped = self.origin(sample.index), sample.tokens_dropped(length, mode)
                batch.touched.append(
                    origin.touched(step, mode, reason, len(sample), dropped=dropped, clamp_length=length)
                )
        return batch

    def row_losses(self, rows: Sequence[Sample]) -> Tensor:
        return self._model.row_losses(rows)

    def reference_batches(self) -> list[list[int]]:
        return self._reference

    def choose_other_reference_rows(self) -> None:
        """Keep the reference rows: where most of a random few are not finite, so are most rows."""

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        """Do nothing, since each step seeds its own dropout."""
        return nullcontext()

    def begin(self, step: int) -> None:
        """Dropout depends on the step alone, so no generator's state has to be saved. The CPU's reads 32 bits."""
        device = self._model.device
        generator: Any = torch.mps if device.type == "mps" else torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        generator.manual_seed((self._settings.project.seed * 1_000_003 + step) % 2**32)

    def learn(self, rows: Sequence[Sample], step_target_tokens: int, backward: Callable[[Tensor], None]) -> Tensor:
        backward((loss := self._model.loss(rows)) / step_target_tokens)
        return loss

    def can_apply(self, level: int) -> bool:
        return True

    def set_recompute(self, mode: CheckpointingMode, layers: int) -> None:
        self._model.checkpointing.switch(mode, layers)

    def origin(self, sample: int) -> Origin:
        return self._corpus.origin(sample)

    def skipped(self, step: int, sample: int, reason: str) -> SampleTouched:
        tokens = self.length(sample)
        return self.origin(sample).touched(step, "skip", reason, tokens, dropped=tokens)

    def _read(self, samples: Sequence[int]) -> list[Sample]:
        return [self._corpus.sample(index) for index in samples]


def planner_for(model: LanguageModel | None, training: TrainingSettings, device_type: str) -> MicroBatchPlanner:
    automatic = _ENOUGH_TOKENS_ON_A_CPU if device_type == "cpu" and training.fast_paths else math.inf
    enough = automatic if training.micro_batch_tokens == "auto" else training.micro_batch_tokens
    return MicroBatchPlanner(model.packer.longest_row if model and model.packer and model.packer.packs else 0, enough)
