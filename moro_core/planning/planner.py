"""From settings to an outlook."""

import gc

from moro_core.config.enough import too_little_training
from moro_core.config.settings import Settings
from moro_core.data.survey import Survey
from moro_core.device.host import resident_mb, trim_heap
from moro_core.model.language_data import longest_row, tokenize
from moro_core.model.loading import ModelSource
from moro_core.planning.advice import advise
from moro_core.planning.footprint import Footprint
from moro_core.planning.forecast import forecast, longest_that_fits
from moro_core.planning.outlook import Outlook
from moro_core.planning.steps import Steps
from moro_core.planning.this_machine import card_for
from moro_core.run.progress import Progress

_ASSUMED_LENGTH = 1024
_KERNELS_MB = 50  # the code and the buffers that a first pass brings into RAM


class Planner:
    def __init__(self, settings: Settings, data: Survey | None, progress: Progress) -> None:
        self._card, self._source = card_for(settings.training.device, settings.memory), ModelSource(settings.model)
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
        self._process_mb = resident_mb() + _KERNELS_MB  # a trainer holds the same libraries, tokenizer and index

    def outlook(self, settings: Settings) -> Outlook:
        footprint, outlook, steps = self.footprint(settings), self._card.outlook(), self.steps
        outlook.model, outlook.samples, outlook.steps = settings.model.name, self._samples, steps.count
        outlook.parameters, outlook.trainable_parameters = footprint.sizes.parameters, footprint.sizes.trained
        outlook.precision, outlook.quantization = footprint.precision, footprint.quantization
        outlook.typical = forecast(steps.typical, footprint, settings)
        outlook.worst = worst = forecast(steps.worst, footprint, settings)
        outlook.peak_mb, outlook.level, outlook.longest_row = worst.peak_mb, worst.level, steps.worst.longest
        outlook.fits = worst.level is not None if settings.healing.enabled else worst.level == 0
        clamped_over = longest_that_fits(footprint, steps.worst.longest) if worst.level == 4 else self._limit
        if clamped_over and ((clamped := int((steps.lengths > clamped_over).sum())) or worst.level == 4):
            outlook.clamped_over, outlook.samples_clamped = clamped_over, clamped
        outlook.recommendations = list(advise(steps, settings, footprint, self.footprint))
        outlook.notes += self._notes
        if steps.count and (warning := too_little_training(settings, steps.count)):
            outlook.notes.append(f"{warning}.")
        if footprint.is_rough:
            outlook.notes.append("This model cannot be run without its weights, so its activations are a rough guess.")
        return outlook

    def footprint(self, settings: Settings) -> Footprint:
        return Footprint(self._source, settings, self._card, self._process_mb)
