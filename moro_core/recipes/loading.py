"""From settings to a `Recipe`, for any objective: data, model, task."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from moro_core.checkpoints.folder import Saved
from moro_core.checkpoints.identity import Identity, refuse_changes
from moro_core.config.enough import too_little_training
from moro_core.config.settings import DatasetSettings, Settings
from moro_core.data.cache import reader_version
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.places import excluded_by
from moro_core.data.survey import Survey, first_few, reading_settings
from moro_core.engine.hardware import MemoryGuard
from moro_core.model.language_data import longest_row, tokenize
from moro_core.model.saving import write_model
from moro_core.recipes import DataSummary, Recipe
from moro_core.recipes.answers import ValidationAnswers
from moro_core.recipes.corpus_task import CorpusTask
from moro_core.recipes.dpo import DpoTask
from moro_core.recipes.kto import KtoTask
from moro_core.recipes.model import OpenedModel, Sharding, loaded, require_room_for
from moro_core.recipes.sft import SftTask
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.run.sample_losses import Sources
from moro_core.run.state import RunState
from moro_core.text import counted, listed

_TASKS: dict[str, type[CorpusTask[Any]]] = {"sft": SftTask, "dpo": DpoTask, "kto": KtoTask}


@contextmanager
def load(
    opened: OpenedModel,
    sharding: Sharding | None,
    settings: Settings,
    survey: Survey,
    identity: Identity,
    resumed: Saved | None,
    guard: MemoryGuard,
    journal: Journal,
    progress: Progress,
) -> Iterator[Recipe]:
    """Load the data and the model. Whatever can be refused is refused before the weights are fetched."""
    source, shards = opened.source, sharding.group.size if sharding else 1
    require_room_for(opened.sizes, shards, settings, guard.memory)

    # Data
    files = listed(list(dict.fromkeys(PurePath(file).name for file in survey.fingerprints)), at_most=3)
    progress.begin(f"Tokenizing {counted(survey.rows, 'row')} of {files} ({listed(list(survey.shapes))})")
    corpus = tokenize(survey, source, settings, progress)
    order = corpus.order(settings.training.effective_batch)
    identity = replace(identity, tokens=corpus.fingerprint, tokenizer=source.vocabulary.fingerprint)
    identity = replace(identity, reader=reader_version(), reading=reading_settings(settings.dataset))
    for warning in _warnings(corpus, order, settings):
        journal.warn(warning)
    has_a_balancing_loss = getattr(source.config.get_text_config(), "router_aux_loss_coef", 0)
    if has_a_balancing_loss and (objective := settings.training.objective) != "sft":
        journal.inform(f"The loss that balances this model's experts is no part of {objective}, and is left out")
    if resumed:
        _compare_with_the_checkpoint(resumed, identity, corpus, order, journal)
    summary = _summary(survey, corpus, order, _excluded(settings.dataset, corpus, journal))

    # Model and task
    loading = loaded(opened, sharding, settings, identity, corpus.added_tokens, guard, journal, progress)
    kind = _TASKS[settings.training.objective]
    with loading as ready, closing(kind(ready, corpus, order, settings, longest_row(settings, source))) as task:
        model, rungs = ready.model, ready.rungs
        yield Recipe(
            task=task,
            state=ready.state,
            checkpointing=rungs,
            reference_rows=task.reference_rows(),
            data=summary,
            identity=ready.identity,
            precision=opened.precision,
            write_model=partial(write_model, model.module, ready.parts, source, journal),
            write_answers=ValidationAnswers(model, rungs, source, corpus, guard, settings, journal).write,
            streamed_layers=rungs.streamed_layers,
            shards=shards,
        )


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
    if settings.adapter.dropout and (objective := settings.training.objective) != "sft":
        yield f"adapter.dropout has no effect with {objective}, which compares log-probabilities and so needs no noise"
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
