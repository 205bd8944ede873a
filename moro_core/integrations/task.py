"""A script's model, loss and batches as a `Task`."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.config.settings import Settings
from moro_core.data.samples import tokens_outside
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.task import Backward, Batch, Losses, SampleInfo
from moro_core.healing.ladder import Limits
from moro_core.healing.micro_batches import BatchSplitter
from moro_core.integrations.batches import CoupledBatch, ScriptBatch, Span, TextBatch
from moro_core.integrations.model import (
    changing_buffers,
    checkpointing_for,
    is_a_language_model,
    layers_to_watch,
    normalises_by_batch,
    not_training,
)
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.script import Loss, Undo
from moro_core.integrations.splitting import Reduction, Splitting
from moro_core.model.layers import check_in_after, replaced
from moro_core.run.events import SampleTouched
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.journal import Journal
from moro_core.run.ledger import Origin

SAMPLES_OF_A_STEP = 2**24  # a sample's number is its step's times this, plus its position in the step
_STEPS_KEPT, _LENGTHS_KEPT, _TOKENS_QUOTED = 4, 4096, 16


@dataclass(frozen=True)
class Row:
    """A sample of one of the script's batches, or a window of that sample."""

    index: int
    loss: Loss
    source: ScriptBatch
    span: Span

    @property
    def target_tokens(self) -> int:
        return self.span.target_tokens

    def __len__(self) -> int:
        return self.span.end - self.span.start


class ScriptTask:
    """The `Task` of a script, which hands over its batches step by step.

    It knows only the samples of the last few steps, and of steps that are pinned, under their number with a minus sign.
    """

    def __init__(
        self,
        model: nn.Module,
        guard: MemoryGuard,
        settings: Settings,
        journal: Journal,
        *,
        precision: str,
        is_compiled: bool,
        training: bool,
    ) -> None:
        # A compiled model gets no hooks and no patches, which would have it compiled anew.
        self._model = model
        self._guard = guard
        self._settings = settings
        self._journal = journal
        self._training = training
        self._splitting = Splitting(model, guard.memory, journal, training=training, is_compiled=is_compiled)
        self.checkpointing = checkpointing_for(nn.Module() if is_compiled else model, precision, guard, journal)
        self._buffers, self._randomness = changing_buffers(model) if training else {}, Randomness(guard.memory.device)
        self._watched = [] if is_compiled else layers_to_watch(model)
        self.is_a_language_model = is_a_language_model(model)
        self._steps: dict[int, list[Row]] = {}
        self._current: list[Row] = []
        self._lengths: deque[int] = deque(maxlen=_LENGTHS_KEPT)
        self._undo: Undo = lambda: None
        # A loss that couples its samples runs once in an attempt, on all of a batch's spans that were asked for.
        self._spans_asked_for: dict[ScriptBatch, list[Span]] = {}
        self._already_run: set[ScriptBatch] = set()
        self._has_run = self._is_in_a_step = False
        self._works_in_eval_mode: bool | None = None

    @contextmanager
    def given(self, step: int, batches: Sequence[Any], loss: Loss, *, keeps_shapes: bool = False) -> Iterator[None]:
        """Take a step's batches, and watch the model while they run."""
        is_text = self.is_a_language_model and not keeps_shapes
        kind: type[CoupledBatch | TextBatch] | None = (
            CoupledBatch if loss.couples_samples else TextBatch if is_text else None
        )
        sources = [kind(each) if kind and kind.can_read(each) else ScriptBatch(each) for each in batches]
        spans = ((source, span) for source in sources for span in source.samples)
        self._current = [Row(step * SAMPLES_OF_A_STEP + position, loss, *each) for position, each in enumerate(spans)]
        oldest = step - _STEPS_KEPT if self._training else step
        self._steps = {kept: rows for kept, rows in self._steps.items() if oldest <= kept < step or kept < 0}
        self._steps[step] = self._current
        self._lengths.extend(len(row) for row in self._current if row.source.is_text)
        self._undo, self._has_run = self._remember(loss), False
        with self.watching():
            yield

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Hold the model to the budget. Only in here does it carry anything of moro's."""
        with ExitStack() as afterwards:
            afterwards.enter_context(replaced(self, _is_in_a_step=True))
            for hook in check_in_after(self._watched, self._guard.between_layers):
                afterwards.enter_context(hook)
            afterwards.callback(self._hand_back)
            yield

    @property
    def has_batches(self) -> bool:
        return bool(self._current)

    # The Task

    def samples_at(self, step: int) -> list[int]:
        return [row.index for row in self._steps.get(step, ())]

    def describe(self, sample: int) -> SampleInfo:
        step, position = divmod(sample, SAMPLES_OF_A_STEP)
        file = f"step {abs(step)}" if self._training else f"evaluation batch {step}"
        return SampleInfo(Origin(file, position + 1, position + 1), len(self._row(sample)))

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Row]:
        touched, by_source = [], dict[ScriptBatch, list[Row]]()
        for row in map(self._row, samples):
            spans = [row.span]
            if (length := clamps.get(row.index, len(row))) < len(row):
                spans = row.source.windows(row.span, length, self._settings.healing.clamp)
                touched.append(self._ledger_entry(step, row, spans, length))
            by_source.setdefault(row.source, []).extend(replace(row, span=span) for span in spans)
        in_part = [source for source, rows in by_source.items() if len(rows) < len(source.samples) and not clamps]
        if in_part and not self._takes_parts():  # then it is blamed as a whole
            for source in in_part:
                by_source[source] = [row for row in self._whole_step_of(by_source[source][0]) if row.source is source]
        self._spans_asked_for = {source: [row.span for row in rows] for source, rows in by_source.items()}
        sizes = [len(rows) for rows in by_source.values()]
        planner = BatchSplitter(float("inf") if any(source.is_packed for source in by_source) else 0, sizes=sizes)
        limits = Limits(
            max([self._settings.training.counted_batch_size, *sizes]), planner, self.clamp_length(), self._can_apply
        )
        return Batch([row for rows in by_source.values() for row in rows], limits, touched)

    def begin_attempt(self, step: int, worker: int = 0) -> None:
        if self._has_run:
            self._undo()
        self._has_run = False
        self._already_run.clear()

    def forward_backward(self, rows: Sequence[Row], step_target_tokens: int, backward: Backward) -> Losses:
        """Run the script's loss on some rows. That loss is already its whole batch's share of the step's."""
        source, spans, self._has_run = rows[0].source, sorted(row.span for row in rows), True
        asked_for = self._spans_asked_for[source]
        if in_parts := len(spans) < len(asked_for) and self._splitting.reduction_of(source) is Reduction.COUPLED:
            if source in self._already_run:  # with its first micro-batch, which is the largest
                return Losses(torch.zeros((), device=self._guard.memory.device))
            self._already_run.add(source)
            spans = sorted(asked_for)
        is_whole = spans == source.samples
        share = 1.0 if is_whole else self._splitting.reduction_of(source).share(spans, source.samples)
        if not share and self._training:  # a mean over no label is not finite
            return Losses(torch.zeros(()))

        def weighted_backward(loss: Tensor) -> None:
            runs_layers_again = in_parts or self.checkpointing.mode != self.checkpointing.modes[0]
            keep_the_buffers = self._remember_buffers() if runs_layers_again else lambda: None
            backward(loss if is_whole else loss * share)
            keep_the_buffers()  # or running statistics would count the batch twice

        norms = []
        if len(spans) == 1 and not is_whole:  # one sample has no statistics
            norms = [each for each in self._model.modules() if each.training and normalises_by_batch(each)]
        with not_training(norms), self._splitting.balancing_loss_of(spans, source):
            own, batch = rows[0].loss, partial(source.micro_batch, spans)
            if in_parts:
                loss = self._splitting.run_coupled(own, batch, len(rows), weighted_backward, self._remember(own))
            else:
                loss = own.run(batch(), weighted_backward)
        loss = loss.detach().float()
        if not share:
            return Losses(loss.new_zeros(()))
        return Losses(loss * (share * sum(row.target_tokens for row in self._whole_step_of(rows[0]))))

    def evaluate(self, rows: Sequence[Row]) -> Losses:
        """Return each row's share, by its target tokens, of the one number that is the script's loss."""
        if measure := rows[0].loss.measure_instead:
            self._has_run = True
            with not_training([each for each in self._model.modules() if each.training]):
                by_row = torch.stack([measure(row.source.content, row.span.place) for row in rows])
            return Losses(by_row.sum(), by_row)
        loss = self._training_loss_without_dropout(rows) if self._training else self._forward(rows)
        targets = loss.new_tensor([row.target_tokens for row in rows])
        return Losses(loss, loss.sum() * targets / targets.sum().clamp(min=1))

    def clamp_length(self) -> int:
        """Return the percentile of the lengths so far, or 0 if the samples are not text."""
        return int(np.percentile(self._lengths, self._settings.healing.clamp_percentile)) if self._lengths else 0

    def with_quote(self, reason: str, sample: int) -> str:
        row = self._row(sample)
        if isinstance(row.source, TextBatch) and row.loss.decode:
            return f"{reason}. It begins {row.loss.decode(row.source.ids_of(row.span)[:_TOKENS_QUOTED])!r}"
        return reason

    # For the reference rows

    def pin(self, step: int) -> list[Row]:
        """Keep the current step's rows for good, and return them. A step that is pinned already gives none."""
        if -step in self._steps:
            return []
        self._steps[-step] = [replace(row, index=row.index - 2 * step * SAMPLES_OF_A_STEP) for row in self._current]
        return self._steps[-step]

    def unpin_all(self) -> None:
        self._steps = {step: rows for step, rows in self._steps.items() if step >= 0}

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Have passes start from one fixed random state, and undo all that they change."""
        loss = self._current[0].loss
        with ExitStack() as afterwards:
            afterwards.callback(self._remember(loss))
            if not self._is_in_a_step:
                afterwards.callback(self._hand_back)
            self._randomness.seed()
            with replaced(self, _undo=self._remember(loss), _has_run=False):
                yield

    def _hand_back(self) -> None:
        """Lift the budget and switch level 3 off. Layers that have no room to come back stay streamed for now."""
        self._guard.memory.lift()
        try:
            self.checkpointing.switch("off", 0)
        except RuntimeError as error:
            if not self._guard.memory.ran_out(error):
                raise

    def _forward(self, rows: Sequence[Row]) -> Tensor:
        return self.forward_backward(rows, 0, lambda _: None).summed

    def _training_loss_without_dropout(self, rows: Sequence[Row]) -> Tensor:
        """Run the training loss in eval mode, or as in training if it needs that, as a gradient penalty does."""
        if self._works_in_eval_mode is not False:
            # Running statistics lag behind the weights, and would make sound ones look damaged.
            modules = [each for each in self._model.modules() if each.training and not normalises_by_batch(each)]
            try:
                with not_training(modules), replaced(self._model, train=lambda *_: self._model):
                    loss = self._forward(rows)
            except Exception as error:
                is_a_fault = isinstance(error, Halt | StopRequested) or self._guard.memory.ran_out(error)
                if self._works_in_eval_mode or is_a_fault:
                    raise
                self._works_in_eval_mode = False
            else:
                self._works_in_eval_mode = True
                return loss
        with torch.enable_grad():
            return self._forward(rows)

    def _row(self, sample: int) -> Row:
        step, position = divmod(sample, SAMPLES_OF_A_STEP)
        return self._steps[step][position]

    def _whole_step_of(self, row: Row) -> list[Row]:
        return self._steps[row.index // SAMPLES_OF_A_STEP]

    def _can_apply(self, level: int) -> bool:
        """Return whether a level from 2 to 4 is exact for this step, and say so once if it is not."""
        say, sources = self._journal.warn_once, {row.source for row in self._current}
        if not all(source.is_divisible for source in sources):
            say("Level 2 (split) is skipped: the tensors of a batch do not all have one row for each sample")
        if level == 2:
            return self._can_split()
        if level == 3:
            if self.checkpointing.modes == ["off"] and self._training:
                say("Level 3 (activation checkpointing) is skipped: the model is compiled, or has no layers for it")
            return True
        can_clamp = all(source.is_text for source in sources) and self._can_split()
        if not can_clamp or {Reduction.SAMPLES, Reduction.COUPLED} & set(map(self._splitting.reduction_of, sources)):
            say("Level 4 (clamp) is skipped: it needs a causal language model, and a loss that adds up over its tokens")
            return False
        return True

    def _takes_parts(self) -> bool:
        """Return whether the loss runs on some of a batch's samples. Trying to split it shows that."""
        self._can_split()
        return self._splitting.takes_parts

    def _can_split(self) -> bool:
        self._has_run, sources = True, dict.fromkeys(row.source for row in self._current if row.target_tokens)
        return all(self._splitting.is_exact(each, self._current[0].loss) for each in sources)

    def _ledger_entry(self, step: int, row: Row, windows: list[Span], length: int) -> SampleTouched:
        reason, mode = self.with_quote("it does not fit in memory", row.index), self._settings.healing.clamp
        dropped = tokens_outside(len(row), [(span.start, span.end) for span in windows])
        return self.describe(row.index).origin.touched(
            step, mode, reason, len(row), dropped=dropped, clamp_length=length
        )

    def _remember(self, loss: Loss) -> Undo:
        """Return a function that undoes all that a pass changes beside the gradient."""
        chance, undo_buffers, undo_the_rest = self._randomness.now(), self._remember_buffers(), loss.remember()

        def undo() -> None:
            self._randomness.return_to(chance)
            undo_buffers()
            undo_the_rest()

        return undo

    def _remember_buffers(self) -> Undo:
        values = [(home, getattr(*home).clone()) for home in self._buffers.values()]

        @torch.no_grad()
        def undo() -> None:
            for home, value in values:
                getattr(*home).copy_(value)

        return undo
