"""Running both models over the same rows, and counting what each measure needs of their losses and answers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from moro_core.config.settings import Settings
from moro_core.data.rendering.reasoning import split_off_reasoning, tags_of
from moro_core.data.samples import Prompt, Sample
from moro_core.data.token_store import TokenStore
from moro_core.engine.inference import HealedInference, Inference
from moro_core.engine.task import Batch, R, SampleInfo
from moro_core.evaluation.cases import Case
from moro_core.evaluation.judging import is_json, makes_the_same_calls, repeats_itself
from moro_core.evaluation.models import BaseAndTuned, Side
from moro_core.evaluation.statistics import Counts, chrf_counts, figure
from moro_core.healing.ladder import Limits
from moro_core.model.generation import Completion
from moro_core.model.language_model import LanguageModel
from moro_core.model.loss import losses_of
from moro_core.recipes.answers import Answering
from moro_core.recipes.sft import planner_for
from moro_core.run.evaluations import AnswerPair, JudgedAnswer
from moro_core.run.faults import DoesNotFit
from moro_core.run.journal import Journal
from moro_core.run.ledger import Origin

SIDES: tuple[Side, Side] = ("base", "tuned")
_ROWS_AT_ONCE = {"cpu": 16, "cuda": 64, "mps": 16}
_FIRST_CLAMP = 4096

Output = TypeVar("Output")
ByMeasure = dict[str, Counts]
Healed = Callable[[list[int]], list[tuple[R, Output]]]


class Rows(NamedTuple):
    """Cases in tokens. The two have the same order."""

    cases: list[Case]
    store: TokenStore


class Results:
    """What both models have given so far. A row counts for a measure only once it has that for both."""

    def __init__(self) -> None:
        self.counts = defaultdict[str, dict[Side, list[Counts]]](lambda: {side: [] for side in SIDES})
        self.answers: list[AnswerPair] = []
        self.done: list[int] = []  # the samples
        self.clamped: list[Origin] = []
        self.unscored: list[Origin] = []
        self.unanswered: list[Origin] = []

    def add(self, base: ByMeasure, tuned: ByMeasure) -> None:
        for name in base.keys() & tuned.keys():
            self.counts[name]["base"].append(base[name])
            self.counts[name]["tuned"].append(tuned[name])


class Measuring:
    """Measures a batch of rows with one model and then with the other, so that it can be stopped at any time."""

    def __init__(
        self, models: BaseAndTuned, step: int, settings: Settings, journal: Journal, poll: Callable[[float], None]
    ) -> None:
        """`poll` is given the rows that are done so far, with a fraction. It may raise, to stop the work."""
        self._models, self._step, self._settings, self._journal, self._report = models, step, settings, journal, poll
        self._tags = tags_of(str(models.source.tokenizer.chat_template))
        self._rows_done = self._rows_under_way = 0.0
        self.results = Results()

    def answers_and_losses(self, rows: Rows, longest_row: int | None, new_tokens: int) -> None:
        def should_continue(written: Tensor) -> bool:
            half = self._rows_under_way / len(SIDES)
            self._report(self._rows_done + half * (SIDES.index(self._models.side) + written.shape[1] / new_tokens))
            return True

        models, results = self._models, self.results
        scoring = _Scoring(models.model, rows.store, longest_row, self._settings)
        answering = Answering(models.generator, rows.store, new_tokens, models.source.context_length, should_continue)
        score, answer = self._healed(scoring), self._healed(answering)
        for samples in self._batches(rows):
            with_a_reference = [each for each in samples if rows.cases[each].has_reference]
            losses = self._losses(with_a_reference, scoring, score)
            answers = self._with_both_models(answer, list(filter(answering.has_room, samples)))
            base, tuned = ({prompt.index: completion for prompt, completion in each} for each in answers)
            for sample in samples:
                origin = rows.store.origin(sample)
                if sample in losses:
                    results.add(*losses[sample])
                elif sample in with_a_reference:
                    results.unscored.append(origin)
                if sample in base and sample in tuned:
                    self._judge(rows.cases[sample], rows.store.prompt(sample), base[sample], tuned[sample])
                else:
                    results.unanswered.append(origin)
            results.done += samples
            results.clamped += (rows.store.origin(each) for each in losses if each in scoring.clamped)

    def general_losses(self, rows: Rows) -> None:
        scoring = _Scoring(self._models.model, rows.store, self._models.source.context_length, self._settings)
        score = self._healed(scoring)
        for samples in self._batches(rows):
            losses = self._losses([each for each in samples if rows.cases[each].has_reference], scoring, score)
            for sample, (base, tuned) in losses.items():
                name = "general_instruction_loss" if rows.cases[sample].last_answer else "general_text_loss"
                self.results.add({name: base["loss"]}, {name: tuned["loss"]})

    def _losses(
        self, samples: list[int], scoring: "_Scoring", score: Healed[Sample, list[float]]
    ) -> dict[int, tuple[ByMeasure, ByMeasure]]:
        """Return both models' losses. After a new clamp they are taken again, so that both see the same context."""
        while True:
            clamped = dict(scoring.clamped)
            base, tuned = map(_summed, self._with_both_models(score, samples))
            if scoring.clamped == clamped:
                return {sample: (base[sample], tuned[sample]) for sample in samples if sample in base.keys() & tuned}

    def _with_both_models(self, run: Healed[R, Output], samples: list[int]) -> list[list[tuple[R, Output]]]:
        outputs = []
        for side in SIDES:
            self._models.use(side)
            outputs.append(run(samples))
            samples = list(dict.fromkeys(row.index for row, _ in outputs[-1]))  # the others do not fit
        return outputs

    def _batches(self, rows: Rows) -> Iterator[list[int]]:
        size = _ROWS_AT_ONCE[self._models.model.device.type]
        for start in range(0, len(rows.cases), size):
            samples = list(range(start, min(start + size, len(rows.cases))))
            self._rows_under_way = len(samples)
            self._report(self._rows_done)
            yield samples
            self._rows_done += len(samples)

    def _healed(self, inference: Inference[R, Output]) -> Healed[R, Output]:
        """Return a function that runs samples on the OOM ladder, and leaves out any that do not fit even alone."""
        models = self._models
        healed = HealedInference(inference, models.model.checkpointing, models.guard, self._settings, self._journal)

        def poll() -> None:
            self._report(self._rows_done)

        def run(samples: list[int]) -> list[tuple[R, Output]]:
            with suppress(DoesNotFit):
                return healed.run(self._step, samples, poll) if samples else []
            outputs = []
            with suppress(DoesNotFit):  # and then no longer one fits either
                for sample in sorted(samples, key=lambda sample: inference.describe(sample).tokens)[:-1]:
                    outputs += healed.run(self._step, [sample], poll)
            return outputs

        return run

    def _judge(self, case: Case, prompt: Prompt, base: Completion, tuned: Completion) -> None:
        generator, origin = self._models.generator, case.example.origin
        reference = generator.up_to_the_stop(prompt.reference) if case.has_reference else None
        (of_the_base, base_answer), (of_the_tuned, tuned_answer) = (
            self._judge_one(case, answer, reference) for answer in (base, tuned)
        )
        self.results.add(of_the_base, of_the_tuned)
        self.results.answers.append(
            AnswerPair(
                file=origin.file,
                line=origin.line,
                row=origin.row,
                prompt=generator.text(prompt.ids),
                question=case.question or generator.text(prompt.ids),
                reference=generator.text(reference.ids).strip() if reference else None,
                base=base_answer,
                tuned=tuned_answer,
                gain=round(_rank_score(of_the_tuned) - _rank_score(of_the_base), 2),
            )
        )

    def _judge_one(
        self, case: Case, answer: Completion, reference: Completion | None
    ) -> tuple[ByMeasure, JudgedAnswer]:
        if reference and not reference.has_stopped:  # it is a part of a long text
            answer = answer._replace(ids=answer.ids[: len(reference.ids)])
        text, turn = self._without_reasoning(answer), case.last_answer
        failed = list(case.checks.failed_by(text))
        is_repetitive = repeats_itself(answer.ids) and not (reference and repeats_itself(reference.ids))
        holds = {"stop_rate": answer.has_stopped, "repeat_rate": is_repetitive}
        counts: ByMeasure = {}
        if case.checks:
            holds["checks_passed"] = not failed
        if reference:
            expected = self._without_reasoning(reference)
            holds["exact_match"], counts["chrf"] = text == expected, chrf_counts(text, expected)
            if turn and turn.calls:
                holds["right_tool_call"] = makes_the_same_calls(text, expected, turn)
            elif is_json(expected, may_be_fenced=True):
                holds["valid_json"] = is_json(text, may_be_fenced=expected.startswith("```"))
        whole = self._models.generator.text(answer.ids).strip()
        counts |= {name: (is_so, 1) for name, is_so in holds.items()}
        return counts, JudgedAnswer(text=whole, stopped=answer.has_stopped, failed_checks=failed)

    def _without_reasoning(self, answer: Completion) -> str:
        return split_off_reasoning(self._models.generator.text(answer.ids), self._tags)[1].strip()


class _Scoring:
    """The `Inference` that gives each row's summed loss, and how many of its targets are the likeliest token."""

    def __init__(self, model: LanguageModel, store: TokenStore, longest_row: int | None, settings: Settings) -> None:
        self._model, self._store, self._mode = model, store, settings.healing.clamp
        self._planner = planner_for(model, settings.training, model.device.type)
        too_long = np.flatnonzero(store.lengths > longest_row).tolist() if longest_row else []
        self.clamped: dict[int, int] = dict.fromkeys(too_long, longest_row or 0)  # by sample, its new length

    def describe(self, sample: int) -> SampleInfo:
        return SampleInfo(self._store.origin(sample), int(self._store.lengths[sample]))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Sample]:
        rows, self.clamped = [], self.clamped | dict(clamps)
        for sample in map(self._store.sample, samples):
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


def _rank_score(counts: ByMeasure) -> float:
    """Return a score by which to rank the answers to one row."""
    weights = {"chrf": 1, "right_tool_call": 100, "checks_passed": 100}
    return sum(weight * figure(name, counts[name]) for name, weight in weights.items() if name in counts)
