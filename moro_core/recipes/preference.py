"""What DPO and KTO share: each answer's log-probability, set against that under the model as the run began.

A row is one answer with its prompt, or a window of that. A sample's loss depends on all its rows. If they are not in
one micro-batch, the log-ratios of the others enter as constants, which leaves each row its exact gradient.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus, SampleOrder
from moro_core.data.samples import Sample
from moro_core.engine.task import Backward, Batch, Losses, SampleInfo
from moro_core.healing.damage import REFERENCE_ROWS, USUAL_RISE_UNDER_REWARDS
from moro_core.healing.ladder import Limits
from moro_core.healing.micro_batches import MicroBatchPlanner, PairPlanner
from moro_core.model.inputs import Branch, shared_tokens
from moro_core.model.layers import dropout_rates
from moro_core.model.starting_weights import StartingWeights
from moro_core.recipes.corpus_task import CorpusTask, LastOfTheFirstEpoch
from moro_core.recipes.model import ReadyToTrain
from moro_core.run.rewards import Rewards, ScoredAnswer, scored


@dataclass(frozen=True, eq=False)
class AnswerRow:
    """An answer with its prompt, or a window of that."""

    index: int
    text: Sample
    is_chosen: bool  # or labelled as good
    target_tokens: int  # its weight in the mean: 1 for a sample's first row, which carries the sample's loss
    siblings: list["AnswerRow"]  # all the rows of its sample, itself among them

    def __len__(self) -> int:
        return len(self.text)


class PreferenceTask(CorpusTask[AnswerRow]):
    """A loss on the log-ratios of each sample's answers, as a mean over the samples of a step.

    Such a loss says little about damage, so the checks measure the cross-entropy of chosen answers. For that, a
    sample's number less the size of the corpus stands for its chosen answer as plain supervised text.
    """

    def __init__(
        self, ready: ReadyToTrain, corpus: Corpus, order: SampleOrder, settings: Settings, longest_row: int | None
    ) -> None:
        super().__init__(ready, corpus, order, settings, longest_row)
        self._beta, self._size = settings.training.beta, len(corpus.lengths)
        self._start, self._held_out = StartingWeights(ready.model, ready.offloader), set(corpus.validation.tolist())
        self._log_ratios: dict[AnswerRow, float] = {}  # that this attempt has computed
        self._at_the_start: dict[tuple[int, ...], Tensor] = {}  # the log-probabilities of held-out micro-batches
        for layer in ready.model.module.modules():  # it would drown the small differences that are learned
            vars(layer).update(dict.fromkeys(dropout_rates(layer), 0.0))

    @abstractmethod
    def sample_losses(self, chosen: Tensor, rejected: Tensor, has_chosen: Tensor) -> Tensor:
        """Return each sample's loss, given the log-ratios of its answers. An answer that it lacks has 0."""

    def describe(self, sample: int) -> SampleInfo:
        index = sample % self._size
        return super().describe(index)._replace(target_tokens=int(self._corpus.target_tokens[index]))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[AnswerRow]:
        rows, touched = list[AnswerRow](), []
        for sample in samples:
            answers, own = self._answers_of(sample), list[AnswerRow]()
            windows, entries = self._clamped(step, sample, list(answers.values()), clamps)
            for is_chosen, texts in zip(answers, windows, strict=True):
                for text in texts:
                    own.append(
                        AnswerRow(
                            sample,
                            text,
                            is_chosen,
                            text.target_tokens if self._is_plain_text(sample) else int(not own),
                            own,
                        )
                    )
            rows += own
            touched += entries
        seconds = (place for place, row in enumerate(rows) if _is_a_whole_pair(row.siblings) and not row.is_chosen)
        planner = for_pairs(self._planner, {place: (rows[place - 1].text, rows[place].text) for place in seconds})
        most_rows = self._settings.training.most_rows(len(rows))
        return Batch(rows, Limits(most_rows, planner, self.clamp_length()), touched)

    def begin_attempt(self, step: int, worker: int = 0) -> None:
        super().begin_attempt(step, worker)
        self._log_ratios.clear()

    def forward_backward(self, rows: Sequence[AnswerRow], step_target_tokens: int, backward: Backward) -> Losses:
        samples = list({id(row.siblings): row.siblings for row in rows}.values())
        with torch.no_grad():  # one at a time, and first, so that they need no more memory than these rows
            for absent in (row for sample in samples for row in sample if row not in rows):
                if absent not in self._log_ratios:
                    self._log_ratios[absent] = float(self.log_ratios([absent]))
        present = [row for sample in samples for row in sample if row in rows]
        log_ratios = self.log_ratios(present)
        chosen, rejected = self._by_answer(samples, dict(zip(present, log_ratios, strict=True)))
        has_chosen = torch.tensor([sample[0].is_chosen for sample in samples], device=chosen.device)
        losses = self.sample_losses(chosen, rejected, has_chosen)
        backward(losses.sum() / step_target_tokens)

        self._log_ratios.update(zip(present, log_ratios.tolist(), strict=True))
        carried = {sample[0]: loss for sample, loss in zip(samples, losses.tolist(), strict=True)}
        by_row = torch.tensor([carried.get(row, 0.0) for row in rows])
        return Losses(by_row.sum(), by_row, [self._rewards_of(row.siblings) for row in rows if row in carried])

    def evaluate(self, rows: Sequence[AnswerRow]) -> Losses:
        if not self._is_plain_text(rows[0].index):
            return self.forward_backward(rows, 1, lambda _: None)
        by_row = self._model.row_losses([row.text for row in rows])
        return Losses(by_row.sum(), by_row)

    def log_ratios(self, rows: Sequence[AnswerRow]) -> Tensor:
        """Return each row's log-probability less that at the start. What rows begin with alike is computed once."""
        texts = [row.text for row in rows]
        if self._model.shares_prefixes:
            texts[1:] = (
                Branch(text.index, text.ids, text.targets, shared_tokens(before, text))
                for before, text in pairwise(texts)
            )
        at_the_start = self._log_probabilities_at_the_start(texts)
        return self._model.log_probabilities(texts) - at_the_start

    def reference_rows(self) -> LastOfTheFirstEpoch:
        last = self._order.last_of_the_first_epoch(4 * REFERENCE_ROWS)
        short = self._short_rows_of(filter(self._corpus.store.is_desirable, last))
        return LastOfTheFirstEpoch(self._as_plain_text(short), USUAL_RISE_UNDER_REWARDS, self._as_plain_text)

    def _answers_of(self, sample: int) -> dict[bool, Sample]:
        """Return the texts of a sample, each under whether its answer is the chosen one."""
        store, index = self._corpus.store, sample % self._size
        answers = {store.is_desirable(index): store.sample(index)}
        if not self._is_plain_text(sample) and (rejected := store.rejected(index)):
            answers[False] = rejected
        return answers

    def _is_plain_text(self, sample: int) -> bool:
        return sample < 0

    def _as_plain_text(self, samples: Sequence[int]) -> list[int]:
        return [sample - self._size for sample in samples if self._corpus.store.is_desirable(sample)]

    def _log_probabilities_at_the_start(self, texts: Sequence[Sample]) -> Tensor:
        """They are kept only for a micro-batch that comes again as it is. In another, they would round otherwise."""
        key = tuple(hash(text.ids.tobytes() + text.targets.tobytes()) for text in texts)
        if key in self._at_the_start:
            return self._at_the_start[key].to(self._model.device)
        with torch.no_grad(), self._start.in_place():
            log_probabilities = self._model.log_probabilities(texts)
        if texts[0].index in self._held_out:
            self._at_the_start[key] = log_probabilities.cpu()
        return log_probabilities

    def _by_answer(
        self, samples: Sequence[Sequence[AnswerRow]], computed: Mapping[AnswerRow, Tensor]
    ) -> Iterable[Tensor]:
        """Return the log-ratio of each sample's chosen answer, and that of its rejected one."""
        zero = next(iter(computed.values())).new_zeros(())

        def total(rows: Iterable[AnswerRow]) -> Tensor:
            value = zero
            for row in rows:
                value = value + (computed[row] if row in computed else self._log_ratios[row])
            return value

        return (
            torch.stack([total(row for row in sample if row.is_chosen == is_chosen) for sample in samples])
            for is_chosen in (True, False)
        )

    def _rewards_of(self, sample: Sequence[AnswerRow]) -> Rewards:
        def answer(rows: Sequence[AnswerRow]) -> ScoredAnswer | None:
            return scored(
                sum(self._log_ratios[row] for row in rows), sum(row.text.target_tokens for row in rows), self._beta
            )

        return Rewards(*(answer([row for row in sample if row.is_chosen == is_chosen]) for is_chosen in (True, False)))


def for_pairs(planner: MicroBatchPlanner, pairs: Mapping[int, tuple[Sample, Sample]]) -> PairPlanner:
    """Return a planner that keeps pairs together. Each is given under the position of its second row."""
    shared = {place: shared_tokens(*pair) if planner.shares_prefixes else 0 for place, pair in pairs.items()}
    return PairPlanner(planner.packs_up_to, planner.enough_tokens, planner.cost_of_a_pass, pairs=shared)


def _is_a_whole_pair(rows: Sequence[AnswerRow]) -> bool:
    return [row.is_chosen for row in rows] == [True, False]
