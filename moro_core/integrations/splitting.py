"""Whether a script's batches can be split without changing the gradient, and how the parts then add up.

A script does not say how its loss is reduced, so moro tries it out on a few samples. Losses alone would not tell: an
untrained model has nearly the same for every sample. Their gradients differ. A loss that does not add up is
left whole, and only its model is split (`gradient_caching.py`).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from moro_core.device.memory import Memory
from moro_core.engine.task import Backward
from moro_core.gradients import distance, sketch
from moro_core.healing.climb import half_of
from moro_core.integrations.batches import ScriptBatch, Span
from moro_core.integrations.gradient_caching import GradientCaching
from moro_core.integrations.model import (
    balancing_loss_times,
    is_a_shard,
    is_sharded,
    local_part,
    normalises_by_batch,
    not_training,
)
from moro_core.integrations.script import Loss, RunLoss, Undo
from moro_core.model.layers import dropout_rates, replaced
from moro_core.run.faults import Halt, StopRequested
from moro_core.run.journal import Journal
from moro_core.text import first_line

_IN_FP32, _ON_A_GPU, _IN_16_BITS = 5e-4, 5e-3, 5e-2  # a GPU's convolutions keep 10 bits
_DOES_NOT_ADD_UP = "the loss does not add up over a batch's samples"
_COMPILED = f"{_DOES_NOT_ADD_UP}, and a compiled model cannot run in parts"
_SHARDED = f"{_DOES_NOT_ADD_UP}, and a sharded model cannot run in parts"
_ONLY_PARTS_OF_THE_MODEL = f"{_DOES_NOT_ADD_UP}, and it never calls the model itself, only its layers"
_BALANCED_APART = (
    "In a split batch, the loss that balances the experts is taken for each micro-batch, "
    "as with gradient accumulation. The rest of the loss stays exact"
)


class Reduction(Enum):
    """How a script's loss adds up over a batch."""

    TOKENS = auto()  # a mean over target tokens
    SAMPLES = auto()  # a mean over samples
    SUM = auto()
    COUPLED = auto()  # it does not: the samples depend on each other

    def share(self, part: Sequence[Span], whole: Sequence[Span]) -> float:
        if self in (Reduction.TOKENS, Reduction.COUPLED):
            return sum(span.target_tokens for span in part) / max(1, sum(span.target_tokens for span in whole))
        return len(part) / len(whole) if self is Reduction.SAMPLES else 1.0


_ADDING_UP = (Reduction.TOKENS, Reduction.SAMPLES, Reduction.SUM)
_TAKEN_FOR_GRANTED = {
    Reduction.SUM: "The loss is taken to be a sum",
    Reduction.COUPLED: "The model is taken to compute each sample on its own",
}


class _Trial(NamedTuple):
    """What the script's loss gave for a few samples."""

    loss: Tensor
    gradient: Tensor  # its sketch
    tolerance: float

    @property
    def is_finite(self) -> bool:
        return bool(self.loss.isfinite() and self.gradient.isfinite().all())


class _Finding(NamedTuple):
    reduction: Reduction
    is_checked: bool = True


def _find_reduction(
    spans: list[Span], run: Callable[[list[Span]], _Trial | None], guess: Callable[[Span, _Trial], Reduction]
) -> _Finding | None:
    """Compare some samples alone with the same together. None means that too little fitted in memory to tell."""
    alone = {span: trial for span in spans if (trial := run([span]))}
    finite = [span for span in alone if alone[span].is_finite]
    group = list(alone)
    while len(group) > 1:
        if not (together := run(group)):
            group = group[: len(group) // 2] if len(group) != 3 else group[:2]
        elif together.is_finite:  # then one that is not finite alone has no label
            errors = {each: _error(each, {span: alone[span] for span in group}, together) for each in _ADDING_UP}
            best = min(errors, key=errors.__getitem__)
            return _Finding(best if errors[best] <= together.tolerance else Reduction.COUPLED)
        elif set(group) <= set(finite):
            return None
        else:
            group = finite
    if len(finite) < 2:
        return None
    compares_samples = all(float(alone[span].loss) == 0 for span in finite)  # as a contrastive loss is for one alone
    if compares_samples:
        return _Finding(Reduction.COUPLED)
    return _Finding(guess(finite[0], alone[finite[0]]), is_checked=False)


def _error(reduction: Reduction, alone: dict[Span, _Trial], together: _Trial) -> float:
    counted = {span: share for span in alone if (share := reduction.share([span], list(alone)))}
    shares, trials = counted.values(), [alone[span] for span in counted]
    if not all(trial.is_finite for trial in trials):
        return math.inf

    def apart(whole: Tensor, parts: list[Tensor]) -> float:
        weighted = [part * share for part, share in zip(parts, shares, strict=True)]
        largest = max([1e-30, *(float(part.norm()) for part in weighted)])
        return distance(whole, sum(weighted, torch.zeros_like(whole)), largest)

    return max(
        apart(together.loss, [trial.loss for trial in trials]),
        apart(together.gradient, [trial.gradient for trial in trials]),
    )


def _with_its_local_gradient(weight: Tensor) -> Tensor:
    """Return what this process holds of a weight and of its gradient. That is enough to tell gradients apart."""
    if not is_a_shard(weight):
        return weight
    shard = local_part(weight)
    shard.grad = None if weight.grad is None else local_part(weight.grad)
    return shard


class _FailsOnAPart(Exception):
    """The loss cannot be tried out on a part of a batch."""


class Splitting:
    """Tries out splits when one is first needed, so that a healthy run calls the script's loss only to train."""

    def __init__(
        self, model: nn.Module, memory: Memory, journal: Journal, *, training: bool, is_compiled: bool
    ) -> None:
        self._why_not_in_parts = _COMPILED if is_compiled else _SHARDED if is_sharded(model) else ""
        self._model, self._memory, self._journal, self._training = model, memory, journal, training
        self.takes_parts = True  # whether the loss runs on them at all
        self._obstacle, self._has_run_out, self._balances_experts = "", False, False
        self._last: _Finding | None = None
        self._reductions = WeakKeyDictionary[ScriptBatch, Reduction]()

    def reduction_of(self, batch: ScriptBatch) -> Reduction:
        return self._reductions.get(batch) or (self._last.reduction if self._last else Reduction.TOKENS)

    def run_coupled(self, loss: Loss, batch: Callable[[], Any], rows: int, backward: Backward, undo: Undo) -> Tensor:
        """Run a loss on a batch, and its models on `rows` rows at a time. If they cannot, `undo` and run them whole."""
        has_a_gradient = False

        def noted_backward(value: Tensor) -> None:
            nonlocal has_a_gradient
            has_a_gradient = True
            backward(value)

        if not self._obstacle:
            caching = GradientCaching(rows)
            try:
                with caching.on([self._model, *loss.other_models]):
                    value = loss.run(batch(), noted_backward)
            except Exception as error:
                if has_a_gradient or isinstance(error, Halt | StopRequested) or self._memory.ran_out(error):
                    raise
                self._obstacle = f"{_DOES_NOT_ADD_UP}, and fails if the model runs in parts ({first_line(error)})"
                self._tell_of_the_obstacle()
                undo()
            else:
                if not caching.was_used:
                    self._obstacle = _ONLY_PARTS_OF_THE_MODEL
                if caching.has_met_a_balancing_loss:
                    self._journal.warn_once(_BALANCED_APART)
                return value
        return loss.run(batch(), backward)

    def balancing_loss_of(self, spans: list[Span], batch: ScriptBatch) -> AbstractContextManager[object]:
        """Keep the weight of a mixture's balancing loss. Parts that are summed would each add all of it."""
        if not self._balances_experts or self.reduction_of(batch) is not Reduction.SUM:
            return nullcontext()
        return balancing_loss_times(Reduction.TOKENS.share(spans, batch.samples), self._model)

    def is_exact(self, batch: ScriptBatch, loss: Loss) -> bool:
        """Return whether a batch may be split. Text is tried once. Any other is tried by itself, while it adds up."""
        if len(batch.samples) == 1 and not batch.is_text:
            return True
        last = self._last
        is_known = last and (
            batch.is_text or not self._training or not last.is_checked or last.reduction is Reduction.COUPLED
        )
        if not self._obstacle and not is_known and batch not in self._reductions:
            self._examine(batch, loss)
        if self._obstacle:
            self._tell_of_the_obstacle()
        return not self._obstacle and self._last is not None

    def _tell_of_the_obstacle(self) -> None:
        where = "" if self._training else " in evaluation"
        self._journal.warn_once(f"Level 2 (split) is skipped{where}: {self._obstacle}")

    def _examine(self, batch: ScriptBatch, loss: Loss) -> None:
        if loss.couples_samples:
            self.takes_parts = False
        if any(map(normalises_by_batch, self._model.modules())):
            self._obstacle = "batch normalisation makes each sample's loss depend on the others"
        elif loss.couples_samples:  # a trial may miss that, as it does KTO's KL term while that is clamped to 0
            self._obstacle = self._why_not_in_parts
            self._accept(_Finding(Reduction.COUPLED), batch)
        else:
            try:
                with self._without_dropout(), balancing_loss_times(0.0, self._model) as balancing_losses:
                    finding = self._try_out(batch, loss)
            except _FailsOnAPart as why:
                self._obstacle, self.takes_parts = str(why), False
                return
            self._balances_experts |= bool(balancing_losses)
            if finding:
                self._accept(finding, batch)
            elif not self._last:
                self._journal.warn_once("Level 2 (split) has to wait: not even one sample can be run to check it")

    def _accept(self, finding: _Finding, batch: ScriptBatch) -> None:
        if self._obstacle:
            return
        self._last, self._reductions[batch] = finding, finding.reduction
        if self._balances_experts:
            self._journal.warn_once(_BALANCED_APART)
        if not finding.is_checked:
            self._journal.warn_once(
                "Two samples do not fit together, so it cannot be checked that a split is exact. "
                + _TAKEN_FOR_GRANTED.get(finding.reduction, "The loss is taken to be a mean")
            )

    def _try_out(self, batch: ScriptBatch, loss: Loss) -> _Finding | None:
        def guess(span: Span, trial: _Trial) -> Reduction:
            halved = loss.run_with_twice_the_count and self._try(batch, loss.run_with_twice_the_count, [span])
            return Reduction.SUM if halved and halved.loss.abs() < 0.75 * trial.loss.abs() else Reduction.TOKENS

        finding = _find_reduction(batch.probes(), partial(self._try, batch, loss.run), guess)
        is_coupled = finding is not None and finding.reduction is Reduction.COUPLED
        is_a_guess = finding is not None and not finding.is_checked and not batch.is_text
        if not (is_coupled or is_a_guess):
            return finding
        objection, samples = self._objection_to_caching(batch, loss)
        if not objection:  # which is then better than a guess, since it is exact for any loss
            return _Finding(Reduction.COUPLED, is_checked=samples > 1)
        self._obstacle = objection if is_coupled else ""
        return finding

    def _objection_to_caching(self, batch: ScriptBatch, loss: Loss) -> tuple[str, int]:
        """Return why running only the model in parts would change the loss, if it would, and on how many samples."""
        caching, spans = GradientCaching(rows=1), batch.probes()

        def in_parts(content: Any, backward: Backward) -> Tensor:
            with caching.on([self._model, *loss.other_models]):
                return loss.run(content, backward)

        if self._why_not_in_parts:
            return self._why_not_in_parts, 0
        while not (whole := self._try(batch, loss.run, spans)) and len(spans) > 1:
            spans = spans[: half_of(len(spans))]
        try:
            parts = self._try(batch, in_parts, spans)
        except _FailsOnAPart:
            return f"{_DOES_NOT_ADD_UP}, and fails if the model runs in parts", 0
        if not caching.was_used:
            return _ONLY_PARTS_OF_THE_MODEL, 0
        if whole and parts and _error(Reduction.SUM, {spans[0]: parts}, whole) > whole.tolerance:
            return f"{_DOES_NOT_ADD_UP}, and the model mixes them too, or gives the loss more than it returns", 0
        return "", len(spans) if whole and parts else 0

    def _try(self, batch: ScriptBatch, run: RunLoss, spans: list[Span]) -> _Trial | None:
        memory, weights = self._memory, [each for each in self._model.parameters() if each.requires_grad]
        handed_over, is_coarse = [], [any(each.dtype.itemsize < 4 for each in self._model.parameters())]

        def note_the_precision(module: nn.Module, *_: object) -> None:
            is_coarse.append(torch.is_autocast_enabled(memory.device.type))
            is_coarse.extend(each.dtype.itemsize < 4 for each in module.parameters(recurse=False))  # FSDP casts them

        def backward(loss: Tensor) -> None:
            handed_over.append(True)
            if self._training:
                loss.backward()

        if self._has_run_out:
            memory.flush()
        self._has_run_out = False
        memory.reset_peak()
        try:
            with (
                torch.set_grad_enabled(self._training),
                nn.modules.module.register_module_forward_hook(note_the_precision),
            ):
                loss = run(batch.cut(spans), backward).detach().double().cpu()
            gradient = sketch(map(_with_its_local_gradient, weights) if self._training else [])
        except (Halt, StopRequested):
            raise
        except Exception as error:
            if memory.ran_out(error):
                self._has_run_out = True
                return None
            raise _FailsOnAPart(f"the loss fails on a part of a batch ({first_line(error)})") from None
        finally:
            self._model.zero_grad()
        if not handed_over:
            raise _FailsOnAPart("training_step does not call accelerator.backward")
        if any(is_coarse):
            return _Trial(loss, gradient, _IN_16_BITS)
        return _Trial(loss, gradient, _IN_FP32 if memory.device.type == "cpu" else _ON_A_GPU)

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """Switch dropout off. Checkpointed layers and cuDNN's recurrent ones have to stay in training mode for that."""
        in_training = [each for each in self._model.modules() if each.training]
        go_on = [
            each
            for each in in_training
            if isinstance(each, nn.RNNBase) or getattr(each, "gradient_checkpointing", False)
        ]
        with ExitStack() as held:
            held.enter_context(not_training(list(set(in_training) - set(go_on))))
            held.enter_context(replaced(self._model, train=lambda *_: self._model))
            for layer in go_on:
                held.enter_context(replaced(layer, **dict.fromkeys(dropout_rates(layer), 0.0)))
            yield
