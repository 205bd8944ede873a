"""Whether a script's batches can be split without changing the gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from moro_core.gradients import sketch
from moro_core.integrations.batches import ScriptBatch, Span
from moro_core.integrations.loss import Loss, Run
from moro_core.integrations.patching import replaced
from moro_core.integrations.weighing import Trial, Verdict, Weighing, find_weighing
from moro_core.run.faults import Halt, StopRequested
from moro_core.text import first_line
from moro_core.training.surroundings import Surroundings

_IN_FP32, _ON_A_GPU, _IN_16_BITS = 5e-4, 5e-3, 5e-2  # a GPU's convolutions keep 10 bits


class _Unweighable(Exception):
    pass


class Splitting:
    """Finds that out when a split is first needed, so that a healthy run calls the script's loss only to train."""

    def __init__(self, model: nn.Module, surroundings: Surroundings, *, learning: bool) -> None:
        self._model, self._around, self._learning = model, surroundings, learning
        self.takes_parts = True  # whether the loss runs on them at all
        self._obstacle, self._has_run_out = "", False
        self._last: Verdict | None = None
        self._weighings = WeakKeyDictionary[ScriptBatch, Weighing]()

    def weighing_of(self, batch: ScriptBatch) -> Weighing:
        return self._weighings.get(batch) or (self._last and self._last.weighing) or Weighing.TOKENS

    def is_exact(self, batch: ScriptBatch, loss: Loss) -> bool:
        """Text is checked once. Any other batch is checked by itself, since a loss may depend on what it holds."""
        if len(batch.samples) == 1 and not batch.is_text:
            return True
        is_known = self._last and (batch.is_text or not self._learning or not self._last.is_checked)
        if not self._obstacle and not is_known and batch not in self._weighings:
            self._examine(batch, loss)
        if self._obstacle:
            where = "" if self._learning else " in evaluation"
            self._around.journal.warn_once(f"Level 2 (split) is skipped{where}: {self._obstacle}")
        return not self._obstacle and self._last is not None

    def _examine(self, batch: ScriptBatch, loss: Loss) -> None:
        def guess(span: Span, trial: Trial) -> Weighing:
            halved = loss.run_with_twice_the_count and self._try(batch, loss.run_with_twice_the_count, [span])
            return Weighing.SUM if halved and halved.loss.abs() < 0.75 * trial.loss.abs() else Weighing.TOKENS

        if any(map(normalises_by_batch, self._model.modules())):
            self._obstacle = "batch normalisation makes each sample's loss depend on the others"
            return
        try:
            with self._without_dropout():
                verdict = find_weighing(batch.probes(), partial(self._try, batch, loss.run), guess)
        except _Unweighable as why:
            self._obstacle, self.takes_parts = str(why), False
            return
        if not verdict:
            if not self._last:
                self._around.journal.warn_once(
                    "Level 2 (split) has to wait: not even one sample can be run to check it"
                )
        elif not verdict.weighing:
            self._obstacle = "a batch's pieces do not add up to it, as when a loss compares, weighs or masks samples"
        else:
            self._last, self._weighings[batch] = verdict, verdict.weighing
            if not verdict.is_checked:
                self._around.journal.warn_once(
                    "Two samples do not fit together, so it cannot be checked that a split is exact. "
                    f"The loss is taken to be {'a sum' if verdict.weighing is Weighing.SUM else 'a mean'}"
                )

    def _try(self, batch: ScriptBatch, run: Run, spans: list[Span]) -> Trial | None:
        memory, weights = self._around.budget.memory, [each for each in self._model.parameters() if each.requires_grad]
        handed_over, is_coarse = [], [any(each.dtype.itemsize < 4 for each in self._model.parameters())]

        def note_the_precision(*_: object) -> None:
            is_coarse.append(torch.is_autocast_enabled(memory.device.type))

        def backward(loss: Tensor) -> None:
            handed_over.append(True)
            if self._learning:
                loss.backward()

        if self._has_run_out:
            memory.flush()
        self._has_run_out = False
        memory.reset_peak()
        try:
            with (
                torch.set_grad_enabled(self._learning),
                nn.modules.module.register_module_forward_hook(note_the_precision),
            ):
                loss = run(batch.cut(spans), backward).detach().double().cpu()
            gradient = sketch(weights)
        except (Halt, StopRequested):
            raise
        except Exception as error:
            if memory.ran_out(error):
                self._has_run_out = True
                return None
            raise _Unweighable(f"the loss fails on a part of a batch ({first_line(error)})") from None
        finally:
            self._model.zero_grad()
        if not handed_over:
            raise _Unweighable("training_step does not call accelerator.backward")
        tolerance = _IN_16_BITS if any(is_coarse) else _IN_FP32 if memory.label == "RAM" else _ON_A_GPU
        return Trial(loss, gradient, tolerance)

    @contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """A layer is checkpointed only while it trains, and cuDNN's recurrent ones have a backward pass only then."""
        training = [each for each in self._model.modules() if each.training]
        go_on = [
            each for each in training if isinstance(each, nn.RNNBase) or getattr(each, "gradient_checkpointing", False)
        ]
        with ExitStack() as held:
            held.enter_context(not_training(list(set(training) - set(go_on))))
            held.enter_context(replaced(self._model, train=lambda *_: self._model))
            for layer in go_on:
                rates = (name for name, value in vars(layer).items() if "drop" in name and isinstance(value, float))
                held.enter_context(replaced(layer, **dict.fromkeys(rates, 0.0)))
            yield


def normalises_by_batch(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and (module.training or module.running_mean is None)


@contextmanager
def not_training(modules: list[nn.Module]) -> Iterator[None]:
    for module in modules:
        module.training = False
    try:
        yield
    finally:
        for module in modules:
            module.training = True
