"""A script's model, loss and batches, as the healed step needs them."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.data.rows import Origin
from moro_core.data.samples import tokens_outside
from moro_core.healing.damage import REFERENCE_ROWS
from moro_core.healing.micro_batches import BatchSplitter, MicroBatchPlanner
from moro_core.integrations.batches import ScriptBatch, Span
from moro_core.integrations.loss import Backward, Loss, Undo
from moro_core.integrations.patching import replaced
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.recompute import from_transformers, recomputing_for
from moro_core.integrations.script import changing_buffers
from moro_core.integrations.splitting import Splitting, normalises_by_batch, not_training
from moro_core.integrations.text_batches import TextBatch
from moro_core.integrations.weighing import Weighing
from moro_core.model.layers import check_in_after, layers_of
from moro_core.run.events import Action, CheckpointingMode, SampleTouched
from moro_core.run.faults import Halt, StopRequested
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import Batch

_SAMPLES_OF_A_STEP = 2**24  # a sample's number is its step's times this, plus its position in the step
_STEPS_KEPT, _LENGTHS_KEPT, _TOKENS_QUOTED = 4, 4096, 16
_TRIES_FOR_REFERENCE_ROWS = 5


@dataclass(frozen=True)
class Row:
    index: int
    loss: Loss
    source: ScriptBatch
    span: Span

    @property
    def target_tokens(self) -> int:
        return self.span.target_tokens

    def __len__(self) -> int:
        return self.span.end - self.span.start


class ScriptWorkload:
    """Also the order of its samples. It knows them only by their place in the last few steps.

    Its first batches are kept as the reference rows, under their step's number with a minus sign.
    """

    planner = MicroBatchPlanner()

    def __init__(
        self,
        model: nn.Module,
        around: Surroundings,
        *,
        is_compiled: bool,
        steps_per_epoch: int = 0,
        learning: bool = True,
        around_a_check: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """A hook or a patch would have a compiled model compiled anew."""
        self._model, self._around, self.steps_per_epoch = model, around, steps_per_epoch
        self._memory, self._learning = around.budget.memory, learning
        self._around_a_check = around_a_check
        self._splitting = Splitting(model, around, learning=learning)
        self._recomputing = recomputing_for(nn.Module() if is_compiled else model, self._memory.device.type)
        self.checkpointing_modes, self.layers = self._recomputing.modes, self._recomputing.layers
        self._buffers, self._randomness = changing_buffers(model) if learning else {}, Randomness(self._memory.device)
        self._watched = [] if is_compiled else _layers_to_watch(model)
        self.reads_text = type(from_transformers(model)).__name__.endswith(("ForCausalLM", "LMHeadModel"))
        self._steps: dict[int, list[Row]] = {}
        self._current: list[Row] = []
        self._lengths: deque[int] = deque(maxlen=_LENGTHS_KEPT)
        self._undo: Undo = lambda: None
        self._has_run = self._recomputes = self._is_offered = False
        self._reference: list[list[int]] = []
        self._tries_left = _TRIES_FOR_REFERENCE_ROWS if learning else 0
        self._works_in_eval_mode: bool | None = None

    @contextmanager
    def offered(self, step: int, batches: Sequence[Any], loss: Loss) -> Iterator[list[int]]:
        """Only in here is the budget enforced, and only in here does the model carry anything of moro's."""
        sources = [
            (TextBatch if self.reads_text and TextBatch.can_read(each) else ScriptBatch)(each) for each in batches
        ]
        spans = ((source, span) for source in sources for span in source.samples)
        self._current = [Row(step * _SAMPLES_OF_A_STEP + position, loss, *each) for position, each in enumerate(spans)]
        oldest = step - _STEPS_KEPT * self._learning
        self._steps = {kept: rows for kept, rows in self._steps.items() if oldest <= kept < step or kept < 0}
        self._steps[step] = self._current
        self._lengths.extend(len(row) for row in self._current if row.source.is_text)
        self._undo, self._has_run = self._remember(loss), False
        self._collect_reference_rows(step)
        with ExitStack() as hooks:
            hooks.enter_context(replaced(self, _is_offered=True))
            for hook in check_in_after(self._watched, self._check_in):
                hooks.enter_context(hook)
            hooks.callback(self._memory.lift)
            hooks.callback(self.set_recompute, "off", 0)
            yield self.at(step)

    def at(self, step: int) -> list[int]:
        return [row.index for row in self._steps.get(step, ())]

    @property
    def clamp_length(self) -> int:
        """Of the samples so far. 0 if they are not text."""
        return int(np.percentile(self._lengths, self._around.settings.healing.clamp_percentile)) if self._lengths else 0

    def length(self, sample: int) -> int:
        return len(self._row(sample))

    def look_ahead(self, samples: Sequence[int]) -> None:
        """The script's own loader does."""

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[Row]:
        mode, touched, by_source = self._around.settings.healing.clamp, [], dict[ScriptBatch, list[Row]]()
        for row in map(self._row, samples):
            spans = [row.span]
            if (length := clamps.get(row.index, len(row))) < len(row):
                spans = row.source.windows(row.span, length, mode)
                touched.append(self._entry(step, row, mode, "it does not fit in memory", length))
            by_source.setdefault(row.source, []).extend(replace(row, span=span) for span in spans)
        partial = [source for source, rows in by_source.items() if len(rows) < len(source.samples) and not clamps]
        if partial and not self._can_split() and not self._splitting.takes_parts:  # then it is blamed as a whole
            by_source |= {
                source: [row for row in self._whole_step_of(by_source[source][0]) if row.source is source]
                for source in partial
            }
        packs_up_to = float("inf") if any(source.is_packed for source in by_source) else 0
        planner = BatchSplitter(packs_up_to, sizes=[len(rows) for rows in by_source.values()])
        return Batch([row for rows in by_source.values() for row in rows], touched, planner)

    def begin(self, step: int) -> None:
        if self._has_run:
            self._undo()
        self._has_run = False

    def reference_batches(self) -> list[list[int]]:
        """Return the reference batches. Until they are enough, only the first, so that the set changes only once."""
        return list(self._reference) if self._has_enough_reference_rows else self._reference[:1]

    def choose_other_reference_rows(self) -> None:
        self._reference, self._tries_left = [], self._tries_left - 1
        self._steps = {step: rows for step, rows in self._steps.items() if step >= 0}

    @contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        loss = self._current[0].loss
        with self._around_a_check(), ExitStack() as afterwards:
            afterwards.callback(self._remember(loss))
            if not self._is_offered:
                afterwards.callback(self._memory.lift)
            self._randomness.seed()
            with replaced(self, _undo=self._remember(loss), _has_run=False):
                yield

    def row_losses(self, rows: Sequence[Row]) -> Tensor:
        """Return each row's share, by its target tokens, of the one number that is the script's loss."""
        loss = self._evaluate(rows) if self._learning else self.learn(rows, 0, lambda _: None)
        targets = loss.new_tensor([row.target_tokens for row in rows])
        return loss.sum() * targets / targets.sum().clamp(min=1)

    def learn(self, rows: Sequence[Row], step_target_tokens: int, backward: Backward) -> Tensor:
        """The script's loss is already its batch's part of the step's."""
        source, spans, self._has_run = rows[0].source, sorted(row.span for row in rows), True
        is_whole = spans == source.samples
        share = 1.0 if is_whole else self._splitting.weighing_of(source).share(spans, source.samples)
        if not share and self._learning:  # a mean over no label is not finite
            return torch.zeros(())

        def weighted_backward(loss: Tensor) -> None:
            keep_the_buffers = self._remember_buffers() if self._recomputes else lambda: None
            backward(loss if is_whole else loss * share)
            keep_the_buffers()  # a recomputation would count the batch twice

        is_alone = len(spans) == 1 and not is_whole  # one sample has no statistics
        norms = (
            [each for each in self._model.modules() if each.training and normalises_by_batch(each)] if is_alone else []
        )
        with not_training(norms):
            loss = rows[0].loss.run(source.piece(spans), weighted_backward).detach().float()
        return (
            loss * (share * sum(row.target_tokens for row in self._whole_step_of(rows[0])))
            if share
            else loss.new_zeros(())
        )

    def can_apply(self, level: int) -> bool:
        say, sources = self._around.journal.warn_once, {row.source for row in self._current}
        if not all(source.is_divisible for source in sources):
            say("Level 2 (split) is skipped: the tensors of a batch do not all have one row for each sample")
        if level == 2:
            return self._can_split()
        if level == 3:
            if self.checkpointing_modes == ["off"] and self._learning:
                say("Level 3 (recompute) is skipped: the model is compiled, or has no layers that can be recomputed")
            return True
        can_clamp = all(source.is_text for source in sources) and self._can_split()
        if not can_clamp or Weighing.SAMPLES in map(self._splitting.weighing_of, sources):
            say("Level 4 (clamp) is skipped: it needs a causal language model, and a loss that adds up over its tokens")
            return False
        return True

    def set_recompute(self, mode: CheckpointingMode, layers: int) -> None:
        self._recomputes = mode != "off" and len(self.checkpointing_modes) > 1
        self._recomputing.switch(mode, layers)

    def origin(self, sample: int) -> Origin:
        step, position = divmod(sample, _SAMPLES_OF_A_STEP)
        return Origin(f"step {abs(step)}" if self._learning else f"evaluation batch {step}", position + 1, position + 1)

    def skipped(self, step: int, sample: int, reason: str) -> SampleTouched:
        return self._entry(step, self._row(sample), "skip", reason, None)

    @property
    def _has_enough_reference_rows(self) -> bool:
        return sum(map(len, self._reference)) >= REFERENCE_ROWS

    def _collect_reference_rows(self, step: int) -> None:
        if not self._tries_left or self._has_enough_reference_rows or -step in self._steps:
            return
        rows = [replace(row, index=row.index - 2 * step * _SAMPLES_OF_A_STEP) for row in self._current]
        self._steps[-step] = rows
        for source in dict.fromkeys(row.source for row in rows if row.target_tokens):
            if not self._has_enough_reference_rows:
                self._reference.append([row.index for row in rows if row.source is source])

    def _evaluate(self, rows: Sequence[Row]) -> Tensor:
        """Run the training loss in eval mode, or as in training if it needs that, as a gradient penalty does."""
        if self._works_in_eval_mode is not False:
            # Running statistics lag behind the weights, and would make sound ones look damaged.
            modules = [each for each in self._model.modules() if each.training and not normalises_by_batch(each)]
            try:
                with not_training(modules), replaced(self._model, train=lambda *_: self._model):
                    loss = self.learn(rows, 0, lambda _: None)
            except Exception as error:
                if self._works_in_eval_mode or isinstance(error, Halt | StopRequested) or self._memory.ran_out(error):
                    raise
                self._works_in_eval_mode = False
            else:
                self._works_in_eval_mode = True
                return loss
        with torch.enable_grad():
            return self.learn(rows, 0, lambda _: None)

    def _row(self, sample: int) -> Row:
        step, position = divmod(sample, _SAMPLES_OF_A_STEP)
        return self._steps[step][position]

    def _whole_step_of(self, row: Row) -> list[Row]:
        return self._steps[row.index // _SAMPLES_OF_A_STEP]

    def _can_split(self) -> bool:
        self._has_run, sources = True, dict.fromkeys(row.source for row in self._current if row.target_tokens)
        return all(self._splitting.is_exact(each, self._current[0].loss) for each in sources)

    def _entry(self, step: int, row: Row, action: Action, reason: str, length: int | None) -> SampleTouched:
        if isinstance(row.source, TextBatch) and row.loss.decode:
            reason += f". It begins {row.loss.decode(row.source.ids_of(row.span)[:_TOKENS_QUOTED])!r}"
        seen = row.source.windows(row.span, length, action) if length and action != "skip" else []
        dropped = tokens_outside(len(row), [(span.start, span.end) for span in seen])
        return self.origin(row.index).touched(step, action, reason, len(row), dropped=dropped, clamp_length=length)

    def _remember(self, loss: Loss) -> Undo:
        """All that a pass changes beside the gradient."""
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

    def _check_in(self) -> None:
        self._around.journal.heartbeat.beat()
        self._memory.check()


def _layers_to_watch(model: nn.Module) -> list[nn.Module]:
    if from_transformers(model) and (layers := list(layers_of(model))):
        return layers
    with_weights = (each for each in model.modules() if next(each.parameters(recurse=False), None) is not None)
    return [each for each in with_weights if not isinstance(each, torch.jit.ScriptModule)]
