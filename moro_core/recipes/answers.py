"""Answers to held-out prompts: generated on the OOM ladder, and at each validation within a share of the time."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import fmean

from torch import Tensor

from moro_core.config.settings import DEFAULT_NEW_TOKENS, Settings
from moro_core.data.corpus import Corpus
from moro_core.data.samples import Prompt
from moro_core.data.token_store import TokenStore
from moro_core.device.errors import OF_A_BROKEN_DEVICE, classify
from moro_core.engine.attempt import Poll
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.inference import HealedInference
from moro_core.engine.task import ActivationCheckpointing, Batch, SampleInfo
from moro_core.healing.ladder import Limits
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.model.generation import Completion, Generator, ShouldContinue
from moro_core.model.language_data import longest_row
from moro_core.model.language_model import LanguageModel
from moro_core.model.source import ModelSource
from moro_core.run.answers import Answer, AnswersAtAStep, remove_answers_from, write_answers
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import DoesNotFit, Halt, Leaving, OomWithoutHealing, StopRequested
from moro_core.run.journal import Journal
from moro_core.run.state import RunState
from moro_core.text import first_line

_PADDING_WORTH_A_BATCH = 2048  # tokens
_CANDIDATES, _MOST_MISFITS = 64, 2
_SHARE_OF_THE_TIME, _SECONDS_TO_SPARE, _FEWEST_TOKENS = 0.05, 1.0, 8
_PART_OF_THE_LAST = 0.5  # of that time, so that the finished model's answers are the last to be cut
_PASSES_IN_A_STEP, _RECENT_STEPS = 2, 50  # a step takes at least twice as long as a validation of its rows
_TOO_SLOW = (
    "To stay within 5% of the time, some validations answer no held-out prompt. "
    f"Any evaluation.max_new_tokens but {DEFAULT_NEW_TOKENS} lifts that limit"
)


class Answering:
    """The `Inference` that answers the last prompt of each sample."""

    def __init__(
        self,
        generator: Generator,
        store: TokenStore,
        most_tokens: int,
        context: int | None,
        should_continue: ShouldContinue,
    ) -> None:
        self._generator, self._store, self._should_continue = generator, store, should_continue
        self._most_tokens, self._context = most_tokens, context or math.inf

    def has_room(self, sample: int) -> bool:
        """Return whether the model's context holds a sample's prompt, and at least one token more."""
        return 0 < self._store.prompt_length(sample) < self._context

    def describe(self, sample: int) -> SampleInfo:
        return SampleInfo(self._store.origin(sample), self._store.prompt_length(sample))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Prompt]:
        rows = [self._store.prompt(sample, self._room_after(sample)) for sample in samples]
        # A row that the context cuts short would cut its whole micro-batch short.
        most_rows = len(rows) if all(row.target_tokens == self._most_tokens for row in rows) else 1
        planner = MicroBatchPlanner(cost_of_a_pass=_PADDING_WORTH_A_BATCH)
        return Batch(rows, Limits(most_rows, planner, 0, can_apply=lambda level: level == 2), [])

    def infer(self, rows: Sequence[Prompt]) -> list[Completion]:
        return self._generator.complete([row.ids for row in rows], rows[0].target_tokens, self._should_continue)

    def _room_after(self, sample: int) -> int:
        return int(min(self._most_tokens, self._context - self._store.prompt_length(sample)))


class ValidationAnswers:
    """Answers the same few held-out prompts at each validation, and writes that into the run."""

    def __init__(
        self,
        model: LanguageModel,
        checkpointing: ActivationCheckpointing,
        source: ModelSource,
        corpus: Corpus,
        guard: MemoryGuard,
        settings: Settings,
        journal: Journal,
    ) -> None:
        self._store, self._settings, self._journal = corpus.store, settings, journal
        self._generator, most_tokens = Generator(model, source.vocabulary), settings.evaluation.max_new_tokens
        answering = Answering(self._generator, corpus.store, most_tokens, source.context_length, self._should_continue)
        self._samples = _a_few_short_ones(corpus, settings.evaluation.prompts, longest_row(settings, source))
        if len(corpus.validation) and settings.evaluation.prompts and not self._samples:
            journal.inform("No held-out prompt is answered, since they are all longer than a row may be")
        self._memory, self._misfits = guard.memory, 0
        self._inference = HealedInference(answering, checkpointing, guard, settings, journal)
        self._time = _TimeAllowance(settings, len(corpus.validation))
        self._poll: Poll = lambda: None

    def write(self, run: RunDirectory, validation_seconds: float, poll: Poll) -> None:
        """Write the answers of the current step. Only a stop or a broken device makes this raise."""
        state = self._journal.state
        with suppress(OSError):
            remove_answers_from(run, state.step)
        if self._samples and any(kill.piece and not kill.piece.learning for kill in state.memory_kills):
            self._give_up("the kernel has killed a worker for its memory in an evaluation")
        if not self._samples:
            return
        if not self._time.begin(state, validation_seconds):
            self._journal.inform_once(_TOO_SLOW)
            return
        self._poll = poll
        try:
            write_answers(run, AnswersAtAStep(state.step, self._answers(state.step)))
        except (DoesNotFit, OomWithoutHealing):
            self._misfits += 1
            self._memory.flush()
            self._journal.warn(f"The answers at step {state.step} do not fit in memory, and are left out")
            if self._misfits == _MOST_MISFITS:
                self._give_up("their memory keeps running out")
        except OSError as error:
            self._journal.warn_once(f"The answers to held-out prompts cannot be written: {error.strerror}")
        except Exception as error:  # a model's own code for generating may raise anything
            if isinstance(error, Halt | StopRequested | Leaving) or classify(error) in OF_A_BROKEN_DEVICE:
                raise
            self._give_up(f"generating fails: {first_line(error)}")
        finally:
            self._time.end()

    def _give_up(self, reason: str) -> None:
        self._samples = []
        self._journal.warn(f"No more held-out prompts are answered, since {reason}")

    def _answers(self, step: int) -> list[Answer]:
        answers, text = [], self._generator.text
        outputs = self._inference.run(step, self._samples, self._poll)
        for prompt, completion in sorted(outputs, key=lambda pair: pair[0].index):
            origin, reference = self._store.origin(prompt.index), self._generator.up_to_the_stop(prompt.reference)
            answers.append(
                Answer(
                    file=origin.file,
                    line=origin.line,
                    row=origin.row,
                    prompt=text(prompt.ids),
                    reference=text(reference.ids).strip(),
                    answer=text(completion.ids).strip(),
                    stopped=completion.has_stopped,
                )
            )
        return answers

    def _should_continue(self, written: Tensor) -> bool:
        self._poll()
        return self._time.allows_more_than(written.shape[1])


class _TimeAllowance:
    """Gives each validation its part of the time for answers. What one leaves or overdraws goes to the next."""

    def __init__(self, settings: Settings, held_out_rows: int) -> None:
        self._training, self._held_out_rows = settings.training, held_out_rows
        self._is_limited = settings.evaluation.max_new_tokens == DEFAULT_NEW_TOKENS
        self._left = self._began = self._shortest_seconds = 0.0

    def begin(self, state: RunState, validation_seconds: float) -> bool:
        """Start the clock, or return False if even the shortest answers would take too long this time."""
        training, total = self._training, state.total_steps
        step_seconds = _PASSES_IN_A_STEP * validation_seconds * training.effective_batch / self._held_out_rows
        if recent := state.curve.seconds[-_RECENT_STEPS:]:
            step_seconds = fmean(recent)
        before_the_last = math.ceil(total / training.validation_interval(total, self._held_out_rows))
        part = _PART_OF_THE_LAST if state.step == total else (1 - _PART_OF_THE_LAST) / before_the_last
        self._left += part * _SHARE_OF_THE_TIME * step_seconds * total
        self._began = time.monotonic()
        if state.step in (0, total):  # these answers matter most
            self._left += _SECONDS_TO_SPARE
            return True
        return not self._is_limited or self._left + _SECONDS_TO_SPARE >= self._shortest_seconds

    def allows_more_than(self, tokens: int) -> bool:
        seconds = time.monotonic() - self._began
        if tokens <= _FEWEST_TOKENS:
            self._shortest_seconds = seconds
        return not self._is_limited or tokens < _FEWEST_TOKENS or seconds < self._left

    def end(self) -> None:
        self._left -= time.monotonic() - self._began


def _a_few_short_ones(corpus: Corpus, count: int, longest: int | None) -> list[int]:
    """Choose held-out samples with different prompts, from the shorter half, which costs less."""
    usable = [
        each for each in corpus.validation.tolist() if 0 < corpus.store.prompt_length(each) < (longest or math.inf)
    ]
    candidates = _evenly(usable, max(_CANDIDATES, 2 * count))
    by_prompt = {tuple(corpus.store.prompt(sample).ids): sample for sample in candidates} if count else {}
    by_length = sorted(by_prompt.values(), key=corpus.store.prompt_length)
    return _evenly(by_length[: max(count, len(by_length) // 2)], count)


def _evenly(samples: list[int], count: int) -> list[int]:
    """Return up to `count` of the samples, at equal distances."""
    count = min(count, len(samples))
    return [samples[place * len(samples) // count] for place in range(count)]
