"""From settings to a memory plan."""

import gc
from dataclasses import replace

from moro_core.config.enough import too_little_training
from moro_core.config.settings import Settings
from moro_core.data.survey import Survey
from moro_core.device.host import resident_mb, trim_heap
from moro_core.model.language_data import longest_row, tokenize
from moro_core.model.sizes import KERNELS_MB
from moro_core.model.source import ModelSource
from moro_core.planning.advice import advise
from moro_core.planning.footprint import Footprint
from moro_core.planning.forecast import forecast, longest_whole_row
from moro_core.planning.memory_plan import MemoryPlan
from moro_core.planning.steps import Steps
from moro_core.planning.this_machine import card_for
from moro_core.run.progress import Progress

_ASSUMED_LENGTH = 1024
_LONGEST_CONTEXT = 2**20  # for a model that names none


class Planner:
    def __init__(self, settings: Settings, data: Survey | None, progress: Progress, workers: int = 1) -> None:
        self._card = replace(card_for(settings.training.device, settings.memory), workers=workers)
        self._source = ModelSource(settings)
        self._notes: list[str] = []
        self._limit = limit = longest_row(settings, self._source)
        if data:
            progress.begin("Tokenizing")
            corpus = tokenize(data, self._source, settings, progress)
            self.steps = Steps.of(corpus, settings, limit)
            self._samples: int | None = len(corpus.training)
        else:
            length = min(limit or _ASSUMED_LENGTH, settings.dataset.max_seq_length or _ASSUMED_LENGTH)
            self.steps, self._samples = Steps.assumed(length, settings), None
            self._notes.append(f"No data is named, so every row is taken to have {length:,} tokens.")
        gc.collect()
        trim_heap()
        self._process_mb = resident_mb() + KERNELS_MB  # a trainer holds the same libraries, tokenizer and index

    def memory_plan(self, settings: Settings) -> MemoryPlan:
        footprint, plan, steps = self.footprint(settings), self._card.memory_plan(), self.steps
        plan.model, plan.samples, plan.steps = settings.model.name, self._samples, steps.count
        plan.parameters, plan.trainable_parameters = footprint.sizes.parameters, footprint.sizes.trained
        plan.precision, plan.quantization = footprint.precision, footprint.quantization
        plan.typical = forecast(steps.typical, footprint, settings)
        plan.worst = worst = forecast(steps.worst, footprint, settings)
        plan.peak_mb, plan.level, plan.longest_row = worst.peak_mb, worst.level, steps.worst.longest
        plan.fits = worst.level is not None if settings.healing.enabled else worst.peak_mb <= plan.usable_mb
        context = self._source.context_length or _LONGEST_CONTEXT
        plan.longest_whole_row = longest_whole_row(footprint, worst, steps.worst.longest, context)
        plan.least_shards = footprint.enough_workers or footprint.least_shards
        plan.streamed_layers = footprint.streaming.layers if footprint.streaming else 0
        clamped_over = plan.longest_whole_row if worst.level == 4 else self._limit
        if clamped_over and ((clamped := int((steps.lengths > clamped_over).sum())) or worst.level == 4):
            plan.clamped_over, plan.samples_clamped = clamped_over, clamped
        plan.recommendations = list(advise(steps, settings, footprint, self.footprint))
        plan.notes += self._notes
        if steps.count and (warning := too_little_training(settings, steps.count)):
            plan.notes.append(f"{warning}.")
        if footprint.is_rough:
            plan.notes.append("This model cannot be run without its weights, so its activations are a rough guess.")
        return plan

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(self._source, settings, self._card, self._process_mb)
