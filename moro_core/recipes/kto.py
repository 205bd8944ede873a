"""Kahneman-Tversky optimization (Ethayarajh et al., 2024), on single answers that are labelled as good or bad."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moro_core.data.samples import Sample
from moro_core.engine.task import Losses
from moro_core.recipes.preference import AnswerRow, PreferenceTask


class KtoTask(PreferenceTask):
    """Moves the log-ratio of a good answer above the KL term, and that of a bad one below it.

    The KL term says how far the model has moved in general. It is the mean log-ratio of each of a step's prompts with
    the answer of the sample before it. Prompt `p` with answer `a` is the sample `p + (a + 1) * size of the corpus`.
    """

    _kl = 0.0

    def baseline_samples(self, samples: Sequence[int]) -> list[int]:
        mismatched = ((prompt, samples[place - 1]) for place, prompt in enumerate(samples) if prompt >= 0)
        return [prompt + (answer + 1) * self._size for prompt, answer in mismatched]

    def use_baseline(self, baseline: float) -> None:
        self._kl = max(0.0, baseline)

    def sample_losses(self, chosen: Tensor, rejected: Tensor, has_chosen: Tensor) -> Tensor:
        return 1 - torch.sigmoid(self._beta * torch.where(has_chosen, chosen - self._kl, self._kl - rejected))

    def evaluate(self, rows: Sequence[AnswerRow]) -> Losses:
        if rows[0].index < self._size:
            return super().evaluate(rows)
        log_ratios = self.log_ratios(rows)
        return Losses(log_ratios.sum(), log_ratios)

    def _answers_of(self, sample: int) -> dict[bool, Sample]:
        if sample < self._size:
            return super()._answers_of(sample)
        prompt, answer = self._corpus.sample(sample % self._size), self._corpus.sample(sample // self._size - 1)
        end, start = int(prompt.targets.argmax()), int(answer.targets.argmax())
        ids = np.concatenate([prompt.ids[:end], answer.ids[start:]])
        return {True: Sample(prompt.index, ids, np.concatenate([prompt.targets[:end], answer.targets[start:]]))}
