"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), on single answers that are labelled as good or bad."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from moro_core.data.samples import Sample
from moro_core.engine.task import Batch, Losses
from moro_core.recipes.preference import AnswerRow, PreferenceTask
from moro_core.run.ledger import Origin

_CLAMPED_FOR_THE_KL_TERM = "with another row's answer, for the KL term, its prompt does not fit in memory"


class KtoTask(PreferenceTask):
    """Moves the log-ratio of a good answer above the KL term, and that of a bad one below it.

    The KL term says how far the model has moved in general. It is the mean log-ratio of each of a step's prompts with
    the answer of the sample before it. Prompt `p` with answer `a` is the sample `p + (a + 1) * size of the corpus`.
    """

    _kl = 0.0

    def samples_for_the_step_mean(self, samples: Sequence[int]) -> list[int]:
        if len(samples) < 2 or self._is_plain_text(samples[0]):  # a lone sample has no other answer, and a KL term of 0
            return []
        return [prompt + (samples[place - 1] + 1) * self._size for place, prompt in enumerate(samples)]

    def use_step_mean(self, step_mean: float) -> None:
        self._kl = max(0.0, step_mean)

    def sample_losses(self, chosen: Tensor, rejected: Tensor, has_chosen: Tensor) -> Tensor:
        return 1 - torch.sigmoid(self._beta * torch.where(has_chosen, chosen - self._kl, self._kl - rejected))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[AnswerRow]:
        batch = super().batch(step, samples, clamps)
        if not any(map(self._is_mismatched, samples)):
            return batch
        # No sample loses a token here, but a clamp for memory changes the step, and so has to be on record.
        for_memory = {self.describe(sample).origin for sample in clamps}
        touched = (each for each in batch.touched if Origin(*each.place) in for_memory)
        return Batch(batch.rows, batch.limits, [replace(each, reason=_CLAMPED_FOR_THE_KL_TERM) for each in touched])

    def evaluate(self, rows: Sequence[AnswerRow]) -> Losses:
        if not self._is_mismatched(rows[0].index):
            return super().evaluate(rows)
        log_ratios = self.log_ratios(rows)
        return Losses(log_ratios.sum(), log_ratios)

    def _is_mismatched(self, sample: int) -> bool:
        return sample >= self._size

    def _answers_of(self, sample: int) -> dict[bool, Sample]:
        if not self._is_mismatched(sample):
            return super()._answers_of(sample)
        prompt, answer = self._corpus.sample(sample % self._size), self._corpus.sample(sample // self._size - 1)
        end, start = int(prompt.targets.argmax()), int(answer.targets.argmax())
        ids = np.concatenate([prompt.ids[:end], answer.ids[start:]])
        return {True: Sample(prompt.index, ids, np.concatenate([prompt.targets[:end], answer.targets[start:]]))}
