"""Running both models over the same rows, for their losses and their answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from moro_core.config.settings import Settings
from moro_core.data.samples import Sample
from moro_core.data.token_store import TokenStore
from moro_core.engine.inference import HealedInference, Inference
from moro_core.engine.task import Batch, R, SampleInfo
from moro_core.evaluation.cases import Case
from moro_core.evaluation.models import SIDES, BaseAndTuned
from moro_core.evaluation.results import ByMeasure, Results
from moro_core.healing.ladder import Limits
from moro_core.model.generation import Completion
from moro_core.model.language_model import LanguageModel
from moro_core.model.loss import losses_of
from moro_core.recipes.answers import Answering
from moro_core.recipes.corpus_task import planner_for
from moro_core.run.faults import DoesNotFit
from moro_core.run.journal import Journal
from moro_core.run.rewards import Rewards, ScoredAnswer, scored

_ROWS_AT_ONCE = {"cpu": 16, "cuda": 64, "mps": 16}
_FIRST_CLAMP = 4096
_WORK_OF_A_LOSS = 0.1  # beside that of an answer, for the progress bar

BothModels = tuple[ByMeasure, ByMeasure]
Output = TypeVar("Output")
Healed = Callable[[list[int]], list[tuple[R, Output]]]


class Rows(NamedTuple):
    """Cases in tokens. The two have the same order."""

    cases: list[Case]
    store: TokenStore
    have_rewards: bool = False  # they are pairs, or labelled as good or bad


class Measuring:
    """Measures a batch of rows with one model and then with the other, so that it can be stopped at any time."""

    def __init__(
        self,
        models: BaseAndTuned,
        step: int,
        settings: Settings,
        journal: Journal,
        poll: Callable[[float, float], None],
    ) -> None:
        """`poll` is given the work that is done, and all the work. It may raise, to stop it."""
        self._models, self._step, self._settings, self._journal, self._poll = models, step, settings, journal, poll
        self._done = self._under_way = self._share_done = self._total = 0.0
        self.results = Results(models)

    def measure(self, rows: Rows, calls: Rows, general: Rows, longest_row: int | None, new_tokens: int) -> None:
        """Fill in `results`. `calls` are some of the rows, each cut off after a tool call."""
        self._total = len(rows.cases) + len(calls.cases) + _WORK_OF_A_LOSS * len(general.cases)
        self._answers_and_losses(rows, longest_row, new_tokens)
        answer = self._answerer(calls, new_tokens)
        for samples in self._batches(calls):
            for sample, both in answer(samples).items():
                self.results.add_answers(calls.cases[sample], calls.store.prompt(sample), *both, only="right_tool_call")
        self._general_losses(general)

    def _answers_and_losses(self, rows: Rows, longest_row: int | None, new_tokens: int) -> None:
        scoring, results = _Scoring(self._models.model, rows.store, longest_row, self._settings), self.results
        score, answer = self._healed(scoring), self._answerer(rows, new_tokens)
        of_the_rejected = _Scoring(self._models.model, rows.store, longest_row, self._settings, reads_rejected=True)
        score_the_rejected = self._healed(of_the_rejected)
        for samples in self._batches(rows):
            with_a_reference = [each for each in samples if rows.cases[each].has_reference]
            losses, answers = self._losses(with_a_reference, scoring, score), answer(samples)
            if rows.have_rewards:
                with_a_rejected = [each for each in samples if of_the_rejected.has(each)]
                rejected = self._losses(with_a_rejected, of_the_rejected, score_the_rejected)
                for sample in samples:
                    if (sample in losses, sample in rejected) == (
                        sample in with_a_reference,
                        sample in with_a_rejected,
                    ):
                        results.rewards.append(
                            Rewards(self._scored(losses.get(sample)), self._scored(rejected.get(sample)))
                        )
            for sample in samples:
                if sample in losses:
                    results.add(*losses[sample])
                elif sample in with_a_reference:
                    results.unscored.append(rows.store.origin(sample))
                if sample in answers:
                    results.add_answers(rows.cases[sample], rows.store.prompt(sample), *answers[sample])
                else:
                    results.unanswered.append(rows.store.origin(sample))
            results.done += samples
            results.clamped += (rows.store.origin(each) for each in losses if each in scoring.clamped)

    def _scored(self, losses: BothModels | None) -> ScoredAnswer | None:
        if not losses:
            return None
        (base, tokens), (tuned, _) = (each["loss"] for each in losses)
        return scored(base - tuned, int(tokens), self._settings.training.beta)

    def _general_losses(self, rows: Rows) -> None:
        scoring = _Scoring(self._models.model, rows.store, self._models.source.context_length, self._settings)
        score = self._healed(scoring)
        for samples in self._batches(rows, _WORK_OF_A_LOSS):
            losses = self._losses([each for each in samples if rows.cases[each].has_reference], scoring, score)
            for sample, (base, tuned) in losses.items():
                name = "general_instruction_loss" if rows.cases[sample].last_answer else "general_text_loss"
                self.results.add({name: base["loss"]}, {name: tuned["loss"]})

    def _answerer(self, rows: Rows, new_tokens: int) -> Callable[[list[int]], dict[int, tuple[Completion, Completion]]]:
        """Return a function that gives both models' answers to some samples, as far as those fit."""
        models = self._models

        def should_continue(written: Tensor) -> bool:
            self._report((SIDES.index(models.side) + written.shape[1] / new_tokens) / len(SIDES))
            return True

        answering = Answering(models.generator, rows.store, new_tokens, models.source.context_length, should_continue)
        healed = self._healed(answering)

        def answer(samples: list[int]) -> dict[int, tuple[Completion, Completion]]:
            outputs = self._with_both_models(healed, list(filter(answering.has_room, samples)))
            base, tuned = ({prompt.index: completion for prompt, completion in each} for each in outputs)
            return {sample: (base[sample], tuned[sample]) for sample in samples if sample in tuned}

        return answer

    def _losses(
        self, samples: list[int], scoring: "_Scoring", score: Healed[Sample, list[float]]
    ) -> dict[int, BothModels]:
        """Return both models' losses. After a new clamp they are taken again, so that both see the same context."""
        while True:
            clamped = dict(scoring.clamped)
            base, tuned = map(_summed, self._with_both_models(score, samples))
            if scoring.clamped == clamped:
                return {sample: (base[sample], tuned[sample]) for sample in samples if sample in tuned}

    def _with_both_models(self, run: Healed[R, Output], samples: list[int]) -> list[list[tuple[R, Output]]]:
        outputs = []
        for side in SIDES:
            self._models.use(side)
            outputs.append(run(samples))
            samples = list(dict.fromkeys(row.index for row, _ in outputs[-1]))  # the others do not fit
        return outputs

    def _batches(self, rows: Rows, work_of_a_row: float = 1.0) -> Iterator[list[int]]:
        size = _ROWS_AT_ONCE[self._models.model.device.type]
        for start in range(0, len(rows.cases), size):
            samples = list(range(start, min(start + size, len(rows.cases))))
            self._under_way, self._share_done = work_of_a_row * len(samples), 0.0
            yield samples
            self._done += self._under_way

    def _report(self, share_of_the_batch: float = 0.0) -> None:
        self._share_done = max(self._share_done, share_of_the_batch)
        self._poll(self._done + self._share_done * self._under_way, self._total)

    def _healed(self, inference: Inference[R, Output]) -> Healed[R, Output]:
        """Return a function that runs samples on the OOM ladder, and leaves out any that do not fit even alone."""
        models = self._models
        healed = HealedInference(inference, models.rungs, models.guard, self._settings, self._journal)

        def run(samples: list[int]) -> list[tuple[R, Output]]:
            with suppress(DoesNotFit):
                return healed.run(self._step, samples, self._report) if samples else []
            outputs = []
            with suppress(DoesNotFit):  # and then no longer one fits either
                for sample in sorted(samples, key=lambda sample: inference.describe(sample).tokens)[:-1]:
                    outputs += healed.run(self._step, [sample], self._report)
            return outputs

        return run


class _Scoring:
    """The `Inference` that gives each row's summed loss, and how many of its targets are the likeliest token."""

    def __init__(
        self,
        model: LanguageModel,
        store: TokenStore,
        longest_row: int | None,
        settings: Settings,
        *,
        reads_rejected: bool = False,
    ) -> None:
        """With `reads_rejected`, it scores a pair's rejected answer, or an answer that is labelled as bad."""
        self._model, self._store, self._mode = model, store, settings.healing.clamp
        self._reads_rejected, self._lengths = reads_rejected, store.lengths
        if reads_rejected:
            self._lengths = np.where(store.rows["is_undesirable"], store.lengths, store.rows["rejected"])
        self._planner = planner_for(model, settings.training, model.device.type)
        too_long = np.flatnonzero(self._lengths > longest_row).tolist() if longest_row else []
        self.clamped: dict[int, int] = dict.fromkeys(too_long, longest_row or 0)  # by sample, its new length

    def has(self, sample: int) -> bool:
        return bool(self._lengths[sample])

    def describe(self, sample: int) -> SampleInfo:
        return SampleInfo(self._store.origin(sample), int(self._lengths[sample]))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Sample]:
        rows, self.clamped = [], self.clamped | dict(clamps)
        for index in samples:
            sample = (self._store.rejected(index) if self._reads_rejected else None) or self._store.sample(index)
            rows += sample.clamped(self.clamped.get(sample.index) or len(sample), self._mode)
        return Batch(rows, Limits(max(1, len(rows)), self._planner, _FIRST_CLAMP), [])

    def infer(self, rows: Sequence[Sample]) -> list[list[float]]:
        return self._model.sums_by_row(rows, _hit_and_loss).tolist()


def _hit_and_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.stack([logits.argmax(-1) == targets, losses_of(logits, targets)], dim=1)


def _summed(windows: list[tuple[Sample, list[float]]]) -> dict[int, ByMeasure]:
    totals = defaultdict[int, Any](lambda: np.zeros(3))
    for row, (hits, loss) in windows:
        totals[row.index] += hits, loss, row.target_tokens
    return {
        sample: {"loss": (loss, tokens), "token_accuracy": (hits, tokens)}
        for sample, (hits, loss, tokens) in totals.items()
        if tokens
    }
