"""Supervised fine-tuning of a causal language model: settings, data, model, task."""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from moro_core.checkpoints.folder import Saved
from moro_core.checkpoints.identity import Identity, refuse_changes
from moro_core.config.enough import too_little_training
from moro_core.config.settings import DatasetSettings, Settings, TrainingSettings
from moro_core.data.cache import reader_version
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.places import excluded_by
from moro_core.data.samples import Sample
from moro_core.data.survey import Survey, first_few, reading_settings
from moro_core.device.choice import choose_precision
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.task import Backward, Batch, Losses, SampleInfo
from moro_core.healing.damage import REFERENCE_ROWS
from moro_core.healing.ladder import Limits
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.model.language_data import longest_row, tokenize
from moro_core.model.language_model import ComputedPrefix, LanguageModel
from moro_core.model.saving import write_model
from moro_core.model.source import ModelSource
from moro_core.recipes import DataSummary, Recipe
from moro_core.recipes.answers import ValidationAnswers
from moro_core.recipes.model import loaded, require_room_for
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.run.sample_losses import Sources
from moro_core.run.state import RunState
from moro_core.text import counted, listed

# By device: the tokens that keep it busy, and those that take as long as starting one more pass. Only the CPU's are
# measured. They are fixed, and not fitted to the memory that is free, so that a resumed run adds in the same order.
_ENOUGH_TOKENS, _COST_OF_A_PASS = {"cpu": 1024, "cuda": 8192, "mps": 1024}, {"cpu": 64, "cuda": 2048, "mps": 256}
_MOST_TOKENS_WITH_ALL_LOGITS = 2048


@contextmanager
def load(
    settings: Settings,
    survey: Survey,
    identity: Identity,
    resumed: Saved | None,
    guard: MemoryGuard,
    journal: Journal,
    progress: Progress,
) -> Iterator[Recipe]:
    """Load the data and the model. Whatever can be refused is refused before the weights are fetched."""
    # Settings
    progress.begin(f"Opening {settings.model.name}")
    source = ModelSource(settings, as_first_released=identity.is_of_the_first_release)
    precision = choose_precision(settings.training.precision, guard.memory.device)
    sizes = require_room_for(source, settings, precision, guard.memory)

    # Data
    files = listed(list(dict.fromkeys(PurePath(file).name for file in survey.fingerprints)), at_most=3)
    progress.begin(f"Tokenizing {counted(survey.rows, 'row')} of {files} ({listed(list(survey.shapes))})")
    corpus = tokenize(survey, source, settings, progress)
    order = corpus.order(settings.training.effective_batch)
    identity = replace(identity, tokens=corpus.fingerprint, tokenizer=source.vocabulary.fingerprint)
    identity = replace(identity, reader=reader_version(), reading=reading_settings(settings.dataset))
    for warning in _warnings(corpus, order, settings):
        journal.warn(warning)
    if resumed:
        _compare_with_the_checkpoint(resumed, identity, corpus, order, journal)
    summary = _summary(survey, corpus, order, _excluded(settings.dataset, corpus, journal))

    # Model and task
    loading = loaded(source, sizes, settings, identity, corpus.added_tokens, precision, guard, journal, progress)
    with (
        loading as (model, rungs, state, identity),
        closing(SftTask(model, corpus, order, settings, longest_row(settings, source))) as task,
    ):
        yield Recipe(
            task=task,
            state=state,
            checkpointing=rungs,
            reference_rows=_LastOfTheFirstEpoch.of(corpus, order),
            data=summary,
            identity=identity,
            precision=precision,
            write_model=partial(write_model, model.module, source, journal),
            write_answers=ValidationAnswers(model, rungs, source, corpus, guard, settings, journal).write,
            streamed_layers=rungs.streamed_layers,
        )


class SftTask:
    """The `Task` of predicting each sample's target tokens."""

    def __init__(
        self, model: LanguageModel, corpus: Corpus, order: SampleOrder, settings: Settings, longest_row: int | None
    ) -> None:
        self._model, self._corpus, self._order, self._settings = model, corpus, order, settings
        self._longest_row, self._length_at = longest_row, cache(corpus.length_at)
        self._planner = planner_for(model, settings.training, model.device.type)
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="moro-data")
        self._prefetched: deque[tuple[Sequence[int], Future[list[Sample]]]] = deque(maxlen=2)

    def samples_at(self, step: int) -> list[int]:
        return self._order.at(step)

    def describe(self, sample: int) -> SampleInfo:
        return SampleInfo(self._corpus.origin(sample), int(self._corpus.lengths[sample]))

    def locate(self, place: str) -> list[int]:
        return self._corpus.locate(place)

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Sample]:
        rows, touched, mode = list[Sample](), [], self._settings.healing.clamp
        for sample in self._read_unless_prefetched(samples):
            length = clamps.get(sample.index) or self._longest_row or len(sample)
            rows.extend(sample.clamped(length, mode))
            if len(sample) > length:
                why = "it does not fit in memory" if sample.index in clamps else "it is over dataset.max_seq_length"
                origin, dropped = self._corpus.origin(sample.index), sample.tokens_dropped(length, mode)
                touched.append(origin.touched(step, mode, why, len(sample), dropped=dropped, clamp_length=length))
        planner = with_contents(self._planner, rows)
        return Batch(rows, Limits(self._settings.training.most_rows(len(rows)), planner, self.clamp_length()), touched)

    def begin_attempt(self, step: int) -> None:
        """Seed dropout by the step, so that no generator's state has to be saved. The CPU's seed has 32 bits."""
        device = self._model.device
        generator: Any = torch.mps if device.type == "mps" else torch.default_generator
        if device.type == "cuda":
            generator = torch.cuda.default_generators[device.index]
        generator.manual_seed((self._settings.project.seed * 1_000_003 + step) % 2**32)

    def forward_backward(self, rows: Sequence[Sample], step_target_tokens: int, backward: Backward) -> Losses:
        loss, by_row = self._model.losses(rows)
        backward(loss / step_target_tokens)
        return Losses(loss, by_row)

    def evaluate(self, rows: Sequence[Sample]) -> Tensor:
        return self._model.row_losses(rows)

    def compute_prefix(self, row: Sample, length: int, *, training: bool) -> ComputedPrefix:
        self._model.use_dropout(training)
        return self._model.compute_prefix(row, length)

    def clamp_length(self) -> int:
        return self._length_at(self._settings.healing.clamp_percentile)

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


def with_contents(planner: MicroBatchPlanner, rows: Iterable[Sample]) -> MicroBatchPlanner:
    """Return the planner for these rows. In a prefix, two tokens are alike only if both or neither is a target."""
    if not planner.shares_prefixes:
        return planner
    contents = [(2 * row.ids.astype(np.int64) + row.targets)[: row.needed_tokens] for row in rows]
    return dataclasses.replace(planner, contents=contents)


@dataclass(frozen=True)
class _LastOfTheFirstEpoch:
    """The `ReferenceRows` of a corpus. Until the first epoch ends, its last rows cannot have been learned by heart."""

    samples: list[int]
    are_text, may_be_forgotten = True, False

    @classmethod
    def of(cls, corpus: Corpus, order: SampleOrder) -> "_LastOfTheFirstEpoch":
        last = [sample for sample in order.last_of_the_first_epoch(2 * REFERENCE_ROWS) if corpus.target_tokens[sample]]
        return cls(sorted(last, key=lambda sample: corpus.lengths[sample])[:REFERENCE_ROWS])  # short ones cost less

    def batches(self) -> list[list[int]]:
        return [[sample] for sample in self.samples]

    def replace(self) -> None:
        """Keep the rows: where most of a random few are not finite, so are most rows."""

    def isolated(self) -> AbstractContextManager[None]:
        """Do nothing, since each attempt seeds its own dropout."""
        return nullcontext()


def _summary(survey: Survey, corpus: Corpus, order: SampleOrder, excluded: frozenset[int]) -> DataSummary:
    return DataSummary(
        samples=len(corpus.training),
        steps_per_epoch=order.steps_per_epoch,
        held_out=corpus.validation.tolist(),
        left_out=corpus.left_out,
        fingerprints=survey.fingerprints,
        held_out_fingerprint=corpus.held_out_fingerprint,
        excluded=excluded,
        sources=Sources(corpus.store.summary.files, str(corpus.store.folder) if corpus.store.folder else None),
    )


def _excluded(dataset: DatasetSettings, corpus: Corpus, journal: Journal) -> frozenset[int]:
    found = excluded_by(dataset, corpus.locate)
    if held_out := [found.pop(sample) for sample in corpus.validation.tolist() if sample in found]:
        journal.warn(f"dataset.exclude has no effect on rows that are held out for validation: {listed(held_out)}")
    return frozenset(found)


def _warnings(corpus: Corpus, order: SampleOrder, settings: Settings) -> Iterator[str]:
    yield from corpus.remarks
    yield from (f"Skipped {line}" for line in first_few(corpus.skips))
    steps = settings.training.total_steps(order.steps_per_epoch)
    if too_little := too_little_training(settings, steps):
        yield too_little
    if (settings.training.warmup_steps or 0) > steps:
        yield f"training.warmup_steps outlasts the run's {counted(steps, 'step')}, so the learning rate never peaks"
    if settings.training.early_stopping_patience and not len(corpus.validation):
        yield "training.early_stopping_patience has no effect, since no row is held out"


def _compare_with_the_checkpoint(
    resumed: Saved, identity: Identity, corpus: Corpus, order: SampleOrder, journal: Journal
) -> None:
    """Refuse other tokens than the checkpoint's, or only warn of them if an upgrade of moro is the cause."""
    refuse_changes(resumed.state.identity, identity, resumed.checkpoint.path)
    tokens = resumed.state.identity.tokens
    if tokens != identity.tokens if tokens else _differs_from_the_journal(journal.state, corpus, order):
        journal.warn(
            "This version of moro reads the data differently from the one that saved the checkpoint, so the "
            "steps from here on have other samples than they would have had. `moro data` shows them"
        )


def _differs_from_the_journal(run: RunState, corpus: Corpus, order: SampleOrder) -> bool:
    """Compare the data with the last recorded step, for a checkpoint without a fingerprint of its tokens."""
    if run.ready and run.ready.samples != len(corpus.training):
        return True
    if not (last := run.last_step) or any(entry.step == last.step for entry in run.data_loss.entries):
        return False
    samples = order.at(last.step)
    return (last.tokens, last.target_tokens) != (corpus.lengths[samples].sum(), corpus.target_tokens[samples].sum())
