"""Loads a language model and its data, and makes a trainee of them."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path, PurePath

import msgspec
import torch

from moro_core.checkpoints.folder import Identity
from moro_core.config.enough import too_little_training
from moro_core.config.settings import Settings
from moro_core.data.cache import reader_version
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.samples import Sample
from moro_core.data.survey import Survey, first_few, reading_settings
from moro_core.device.choice import DTYPES, choose_precision, open_device
from moro_core.device.memory import Memory
from moro_core.errors import BadInput
from moro_core.files import atomic_folder
from moro_core.healing.detector import Detector
from moro_core.model.fast import switch_on
from moro_core.model.language_data import longest_row, tokenize
from moro_core.model.language_model import LanguageModel
from moro_core.model.loading import ModelSource
from moro_core.model.saving import save_model
from moro_core.model.sizes import count_sizes
from moro_core.run.faults import Leaving
from moro_core.run.journal import Journal
from moro_core.run.model_card import write_card
from moro_core.run.progress import Progress
from moro_core.run.state import RunState
from moro_core.text import counted, listed, size
from moro_core.training.budget_watch import BudgetWatch
from moro_core.training.drills import Drills
from moro_core.training.health_watch import HealthWatch
from moro_core.training.inbox import Inbox
from moro_core.training.job import Job
from moro_core.training.language_workload import LanguageWorkload
from moro_core.training.learner import Learner, OwnLearner
from moro_core.training.resume import Start, refuse_changes
from moro_core.training.surroundings import Surroundings
from moro_core.training.trainee import Trainee


class LanguageRun:
    def __init__(self, job: Job, journal: Journal, inbox: Inbox, cleanup: ExitStack) -> None:
        self._job, self._settings, self._journal, self._inbox = job, job.settings, journal, inbox
        self._cleanup, self._progress = cleanup, Progress(journal.emit, journal.pulse, inbox.collect)
        cleanup.enter_context(_determinism(job.settings.training.deterministic))
        opened = open_device(job.settings, journal, restarted=job.restarted, place=job.place)
        self._memory = cleanup.enter_context(closing(opened))
        self._budget = BudgetWatch(self._memory, journal)
        self._health = HealthWatch(self._memory, [job.run.path, job.checkpoint_folder], job.settings.health, journal)
        self._precision = choose_precision(job.settings.training.precision, self._memory.device)

    @contextmanager
    def loaded(self, data: Survey, identity: Identity, start: Start | None) -> Iterator[Trainee[Sample]]:
        """With a `start`, data that does not match it is refused before the weights are loaded."""
        with self._health.watching():
            with self._journal.heartbeat.opaque():
                self._budget.refresh()
                self._progress.begin(f"Opening {self._settings.model.name}")
                trainee = self._assemble(ModelSource(self._settings.model), data, identity, start)
            yield trainee

    def _write_model(self, model: LanguageModel, source: ModelSource, folder: Path, step: int) -> None:
        with atomic_folder(folder) as draft:
            save_model(model.module, source.tokenizer, draft)
            write_card(draft, self._journal.state, step, is_over=True)

    def _assemble(self, source: ModelSource, data: Survey, identity: Identity, start: Start | None) -> Trainee[Sample]:
        settings, journal = self._settings, self._journal
        _require_room(self._memory, count_sizes(source, settings, DTYPES[self._precision]).total_mb, settings)
        corpus = self._tokenize(data, source)
        reader, reading = reader_version(), reading_settings(settings.dataset)
        identity = msgspec.structs.replace(
            identity, tokens=corpus.fingerprint, reader=reader, reading=reading, tokenizer=source.tokenizer_fingerprint
        )
        order = SampleOrder(corpus.training, settings.project.seed, settings.training.effective_batch)
        self._compare(start, identity, corpus, order)
        self._warn_of_a_futile_run(corpus, order)
        model, learner, fingerprint = self._load(source)
        identity = msgspec.structs.replace(identity, model=fingerprint)
        workload = LanguageWorkload(model, corpus, order, settings, longest_row(settings, source))
        self._cleanup.callback(workload.close)
        return Trainee(
            workload,
            learner,
            Detector(settings.healing),
            Surroundings(settings, journal, self._budget, self._health, Drills(journal), self._precision, self._pulse),
            identity,
            order,
            samples=len(corpus.training),
            validation=corpus.validation.tolist(),
            left_out=corpus.left_out,
            fingerprints=data.fingerprints,
            write_model=partial(self._write_model, model, source),
        )

    def _tokenize(self, data: Survey, source: ModelSource) -> Corpus:
        files = listed([PurePath(file).name for file in data.fingerprints], at_most=3)
        self._progress.begin(f"Tokenizing {counted(data.rows, 'row')} of {files} ({listed(list(data.shapes))})")
        corpus = tokenize(data, source, self._settings, self._progress)
        for line in [*corpus.remarks, *(f"Skipped {line}" for line in first_few(corpus.skips))]:
            self._journal.warn(line)
        return corpus

    def _compare(self, start: Start | None, identity: Identity, corpus: Corpus, order: SampleOrder) -> None:
        if not start or not start.saved:
            return
        checkpoint, saved = start.saved
        refuse_changes(saved.identity, identity, checkpoint.path)
        tokens = saved.identity.tokens
        if tokens != identity.tokens if tokens else _differs_from_the_record(self._journal.state, corpus, order):
            self._journal.warn(
                "This version of moro reads the data differently from the one that saved the checkpoint, so the "
                "steps from here on have other samples than they would have had. `moro data` shows them"
            )

    def _warn_of_a_futile_run(self, corpus: Corpus, order: SampleOrder) -> None:
        training = self._settings.training
        if warning := too_little_training(self._settings, training.total_steps(order.steps_per_epoch)):
            self._journal.warn(warning)
        if training.early_stopping_patience and not len(corpus.validation):
            self._journal.warn("training.early_stopping_patience has no effect, since no row is held out")

    def _load(self, source: ModelSource) -> tuple[LanguageModel, Learner, str]:
        dtype = DTYPES[self._precision]
        try:
            module, fingerprint = source.load(self._settings, dtype, self._memory.device, self._progress)
            model = LanguageModel(module, self._memory.device, dtype, self._check_in)
            is_quantized, notices = source.quantization(self._settings) != "none", []
            if self._settings.training.fast_paths:
                notices = switch_on(model, self._settings, self._memory.ran_out, is_quantized=is_quantized)
            learner = OwnLearner(model.trainable(), self._settings.training, scales_loss=dtype == torch.float16)
        except (RuntimeError, MemoryError) as error:
            if not self._memory.ran_out(error):
                raise
            raise _does_not_fit(self._memory, "more", self._settings) from None
        self._memory.flush()
        gc.freeze()  # what is loaded stays, so the collection in each flush need not walk through it
        self._cleanup.callback(gc.unfreeze)
        self._budget.refresh()
        _require_room(self._memory, self._memory.used_mb(), self._settings)
        for notice in notices:
            self._journal.inform(notice)
        if self._settings.training.gradient_checkpointing and model.checkpointing.modes == ["off"]:
            self._journal.warn("This model has no activation checkpointing, so it trains without")
        return model, learner, fingerprint

    def _check_in(self) -> None:
        self._journal.heartbeat.beat()
        self._memory.check()

    def _pulse(self) -> None:
        self._health.check()
        self._inbox.collect()
        if self._job.run.was_deleted:  # and another worker leads, and saves what it can
            raise Leaving("The run directory was deleted.")


def _differs_from_the_record(state: RunState, corpus: Corpus, order: SampleOrder) -> bool:
    """For a checkpoint without a fingerprint of its tokens."""
    if state.ready and state.ready.samples != len(corpus.training):
        return True
    if not (last := state.last_step) or any(entry.step == last.step for entry in state.data_loss.entries):
        return False
    samples = order.at(last.step)
    return (last.tokens, last.target_tokens) != (corpus.lengths[samples].sum(), corpus.target_tokens[samples].sum())


@contextmanager
def _determinism(wanted: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if wanted:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if wanted:
            torch.use_deterministic_algorithms(before)


def _require_room(memory: Memory, needed_mb: float, settings: Settings) -> None:
    if needed_mb >= memory.budget.usable_mb:
        raise _does_not_fit(memory, f"at least {size(needed_mb)}", settings)


def _does_not_fit(memory: Memory, need: str, settings: Settings) -> BadInput:
    if not memory.budget.usable_mb:
        return BadInput(f"{memory.name} has {memory.budget.explain()}. Raise --vram, or lower --vram-safety-margin.")
    lighter = "set adapter.type to lora, " if settings.adapter.type != "lora" else ""
    lighter = lighter or "set model.quantization to nf4, " * (settings.model.quantization != "nf4")
    return BadInput(
        f"{memory.name} has {memory.budget.explain()}, and {settings.model.name} needs {need} before its first step. "
        f"Raise --vram, lower --vram-safety-margin, {lighter}or choose a smaller model. `moro plan` shows what fits."
    )
