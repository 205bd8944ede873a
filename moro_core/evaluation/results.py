"""Both models' losses and answers, as the counts that each measure adds up."""

from collections import Counter, defaultdict
from statistics import fmean

from moro_core.data.rendering.reasoning import split_off_reasoning, tags_of
from moro_core.data.samples import Prompt
from moro_core.evaluation.cases import Case
from moro_core.evaluation.judging import is_json, makes_the_same_calls, repeats_itself
from moro_core.evaluation.models import SIDES, BaseAndTuned, Side
from moro_core.evaluation.statistics import Counts, chrf_counts, figure
from moro_core.model.generation import Completion
from moro_core.run.evaluations import AnswerPair, JudgedAnswer
from moro_core.run.ledger import Origin
from moro_core.run.rewards import Rewards, accuracies

ByMeasure = dict[str, Counts]


class Results:
    """What both models have given so far. A row counts for a measure only once it has that for both."""

    def __init__(self, models: BaseAndTuned) -> None:
        self._generator, self._tags = models.generator, tags_of(str(models.source.tokenizer.chat_template))
        self.counts = defaultdict[str, dict[Side, list[Counts]]](lambda: {side: [] for side in SIDES})
        self.answers: list[AnswerPair] = []
        self.rewards: list[Rewards] = []
        self.done: list[int] = []  # the samples
        self.clamped: list[Origin] = []
        self.unscored: list[Origin] = []
        self.unanswered: list[Origin] = []

    def add(self, base: ByMeasure, tuned: ByMeasure) -> None:
        for name in base.keys() & tuned.keys():
            self.counts[name]["base"].append(base[name])
            self.counts[name]["tuned"].append(tuned[name])

    def count_the_rewards(self) -> None:
        """Add the measures of all `rewards`. The base is the reference, so its rewards are 0, and it is at chance."""
        by_sample, kinds = accuracies(self.rewards), Counter(tuple(map(bool, each)) for each in self.rewards)
        mean = fmean(by_sample or [0])
        for sample, accuracy in zip(self.rewards, by_sample, strict=True):
            # A lone answer also moves the accuracy of each that it is compared with, which the bootstrap has to see.
            influence = len(by_sample) / kinds[tuple(map(bool, sample))]
            margin = [value for answer in sample for value in ((answer.reward, 1) if answer else (0, 0))]
            self.add(
                {"reward_accuracy": (0.5, 1), "reward_margin": (0, margin[1], 0, margin[3])},
                {"reward_accuracy": (mean + influence * (accuracy - mean), 1), "reward_margin": margin},
            )

    def add_answers(
        self, case: Case, prompt: Prompt, base: Completion, tuned: Completion, only: str | None = None
    ) -> None:
        """Judge both models' answers to a row, by every measure that applies or `only` by one."""
        generator, origin = self._generator, case.example.origin
        reference = generator.up_to_the_stop(prompt.reference) if case.has_reference else None
        (of_the_base, base_answer), (of_the_tuned, tuned_answer) = (
            self._judge(case, answer, reference) for answer in (base, tuned)
        )
        self.add({only: of_the_base[only]} if only else of_the_base, of_the_tuned)
        self.answers.append(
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

    def _judge(self, case: Case, answer: Completion, reference: Completion | None) -> tuple[ByMeasure, JudgedAnswer]:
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
        whole = self._generator.text(answer.ids).strip()
        counts |= {name: (is_so, 1) for name, is_so in holds.items()}
        return counts, JudgedAnswer(text=whole, stopped=answer.has_stopped, failed_checks=failed)

    def _without_reasoning(self, answer: Completion) -> str:
        return split_off_reasoning(self._generator.text(answer.ids), self._tags)[1].strip()


def _rank_score(counts: ByMeasure) -> float:
    """Return a score by which to rank the answers to one row."""
    weights = {"chrf": 1, "right_tool_call": 100, "checks_passed": 100}
    return sum(weight * figure(name, counts[name]) for name, weight in weights.items() if name in counts)
