"""What the tasks of all objectives do alike with a corpus: order, locate, clamp and plan its samples."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic

import torch

from moro_core.config.settings import Settings, TrainingSettings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.samples import Sample
from moro_core.engine.task import Backward, Batch, Losses, R, SampleInfo
from moro_core.healing.damage import REFERENCE_ROWS
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.model.language_model import LanguageModel
from moro_core.recipes.model import ReadyToTrain
from moro_core.run.events import SampleTouched

# By device: the tokens that keep it busy, and those that take as long as starting one more pass. Only the CPU's are
# measured. They are fixed, and not fitted to the memory that is free, so that a resumed run adds in the same order.
_ENOUGH_TOKENS, _COST_OF_A_PASS = {"cpu": 1024, "cuda": 8192, "mps": 1024}, {"cpu": 64, "cuda": 2048, "mps": 256}
_MOST_TOKENS_WITH_ALL_LOGITS = 2048
_SEEDS_APART = 0x9E3779B1  # 2**32 over the golden ratio, whose multiples keep furthest from each other


class CorpusTask(ABC, Generic[R]):
    """A `Task` on a language model and a corpus, without its rows and its loss."""

    def __init__(
        self, ready: ReadyToTrain, corpus: Corpus, order: SampleOrder, settings: Settings, longest_row: int | None
    ) -> None:
        self._model, self._corpus, self._order, self._settings = ready.model, corpus, order, settings
        self._longest_row, self._length_at = longest_row, cache(corpus.length_at)
        self._planner = planner_for(ready.model, settings.training, ready.model.device.type)

    @abstractmethod
    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[R]: ...

    @abstractmethod
    def forward_backward(self, rows: Sequence[R], step_target_tokens: int, backward: Backward) -> Losses: ...

    @abstractmethod
    def evaluate(self, rows: Sequence[R]) -> Losses: ...

    def samples_at(self, step: int) -> list[int]:
        return self._order.at(step)

    def describe(self, sample: int) -> SampleInfo:
        return SampleInfo(self._corpus.origin(sample), int(self._corpus.lengths[sample]))

    def locate(self, place: str) -> list[int]:
        return self._corpus.locate(place)

    def begin_attempt(self, step: int, worker: int = 0) -> None:
        """Seed dropout by the step, so that no generator's state has to be saved. The CPU's seed has 32 bits."""
        device = self._model.device
        generator: Any = torch.mps if device.type == "mps" else torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        generator.manual_seed((self._settings.project.seed * 1_000_003 + step + worker * _SEEDS_APART) % 2**32)

    def clamp_length(self) -> int:
        return self._length_at(self._settings.healing.clamp_percentile)

    def reference_rows(self) -> "LastOfTheFirstEpoch":
        return LastOfTheFirstEpoch(self._short_rows_of(self._order.last_of_the_first_epoch(2 * REFERENCE_ROWS)))

    def close(self) -> None:
        """Give up whatever the task holds."""

    def _short_rows_of(self, samples: Iterable[int]) -> list[int]:
        """Choose the reference rows among some samples. Short ones cost less."""
        usable = [sample for sample in samples if self._corpus.target_tokens[sample]]
        return sorted(usable, key=lambda sample: self._corpus.lengths[sample])[:REFERENCE_ROWS]

    def _clamped(
        self, step: int, sample: int, texts: Sequence[Sample], clamps: Mapping[int, int]
    ) -> tuple[list[list[Sample]], list[SampleTouched]]:
        """Return the rows of each of a sample's texts, and its entry for the ledger if any was too long."""
        longest, mode = max(map(len, texts)), self._settings.healing.clamp
        length = clamps.get(sample) or self._longest_row or longest
        rows = [text.clamped(length, mode) for text in texts]
        if longest <= length:
            return rows, []
        why = "it does not fit in memory" if sample in clamps else "it is over dataset.max_seq_length"
        dropped = sum(text.tokens_dropped(length, mode) for text in texts if len(text) > length)
        origin = self.describe(sample).origin
        return rows, [origin.touched(step, mode, why, longest, dropped=dropped, clamp_length=length)]


@dataclass(frozen=True)
class LastOfTheFirstEpoch:
    """The `ReferenceRows` of a corpus. Until the first epoch ends, its last rows cannot have been learned by heart."""

    samples: list[int]
    usual_rise: float = 0.0
    stand_ins_for: Callable[[Sequence[int]], list[int]] = list
    are_text, may_be_forgotten = True, False

    def batches(self) -> list[list[int]]:
        return [[sample] for sample in self.samples]

    def replace(self) -> None:
        """Keep the rows: where most of a random few are not finite, so are most rows."""

    def isolated(self) -> AbstractContextManager[None]:
        """Do nothing, since each attempt seeds its own dropout."""
        return nullcontext()


def planner_for(model: LanguageModel | None, training: TrainingSettings, device_type: str) -> MicroBatchPlanner:
    """Return how rows are grouped into micro-batches for a model. Without one, they are taken to be padded."""
    enough: float = model.streaming.micro_batch_tokens if model and model.streaming else _ENOUGH_TOKENS[device_type]
    if training.micro_batch_tokens != "auto":
        enough = training.micro_batch_tokens
    elif training.batch_size != "auto" and not training.fast_paths:
        enough = math.inf
    elif not (model and model.has_chunked_loss):
        enough = min(enough, _MOST_TOKENS_WITH_ALL_LOGITS)
    packs_up_to = model.packer.longest_row if model and model.packer and model.packer.packs else 0
    cost_of_a_pass = _COST_OF_A_PASS[device_type] if training.fast_paths else math.inf
    return MicroBatchPlanner(packs_up_to, enough, cost_of_a_pass, bool(model and model.shares_prefixes))
