"""Healing a Trainer's evaluation and prediction, a batch at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.trainer_pt_utils import nested_concat

from moro_core.integrations.console import show
from moro_core.integrations.loss import Backward, Loss, Undo
from moro_core.integrations.opening import surroundings
from moro_core.integrations.options import Options
from moro_core.integrations.patching import replaced
from moro_core.integrations.recompute import is_compiled
from moro_core.integrations.script_job import settings_of
from moro_core.integrations.trainer_script import remember_metrics
from moro_core.integrations.workload import ScriptWorkload
from moro_core.run.faults import GaveUp, Halt
from moro_core.run.journal import Journal
from moro_core.training.attempt import Attempts
from moro_core.training.fitting import Fitter
from moro_core.training.surroundings import Surroundings

Prediction = tuple[Any, Any, Any]  # the loss, the logits and the labels


@contextmanager
def healing_evaluation(trainer: Any, options: Options, around: Surroundings | None) -> Iterator["HealedEvaluation"]:
    """Outside `train` there is no run, so its events are only shown."""
    with ExitStack() as held:
        if not around:
            journal = Journal(settings := settings_of(*options.given))
            journal.listeners.append(show)
            device = next(trainer.model.parameters()).device
            around = held.enter_context(surroundings(device, settings, journal, [], ""))
        # A stop has to wait, or the evaluation and the save after it would be lost.
        held.enter_context(replaced(around, check_in=around.journal.pulse))
        evaluation = HealedEvaluation(trainer, around)
        held.enter_context(replaced(trainer, prediction_step=evaluation.prediction_step))
        yield evaluation


class HealedEvaluation:
    def __init__(self, trainer: Any, around: Surroundings) -> None:
        self._trainer, self._around, self._plain = trainer, around, trainer.prediction_step
        self._loss = Loss(self._run_a_piece, self._remember, getattr(trainer.processing_class, "decode", None))
        compiled = trainer.args.torch_compile or is_compiled(trainer.model)
        self._workload = ScriptWorkload(trainer.model, around, is_compiled=compiled, learning=False)
        self._fitter = Fitter(Attempts(self._workload, None, None, around), around)
        self._reads_text = self._workload.reads_text
        self._predict: Callable[[Any], Prediction]
        self._pieces: list[Prediction] = []
        self._batches = 0

    def run(self, evaluate: Callable[[], Any]) -> Any:
        """The Trainer gathers every prediction on the device, unless it is told otherwise."""
        memory, args = self._around.budget.memory, self._trainer.args
        try:
            return evaluate()
        except Exception as error:
            if isinstance(error, Halt) or not memory.ran_out(error) or args.eval_accumulation_steps == 1:
                raise
        self._around.journal.warn("The predictions do not fit on the device, so they are gathered in RAM from now on")
        memory.flush()
        args.eval_accumulation_steps, self._batches = 1, 0
        return evaluate()

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *more: Any, **keywords: Any
    ) -> Prediction:
        self._predict = lambda batch: self._plain(model, batch, prediction_loss_only, *more, **keywords)
        self._workload.reads_text = self._reads_text and prediction_loss_only  # logits have to keep their places
        self._pieces, self._batches, journal = [], self._batches + 1, self._around.journal
        with self._workload.offered(self._batches, [inputs], self._loss) as samples:
            try:
                fitted = self._fitter.fit(self._trainer.state.global_step, samples)
            except GaveUp:
                if not journal.is_writing:
                    raise
                journal.warn(f"Evaluation batch {self._batches} does not fit in memory, and is left out of the metrics")
                return None, None, None
        for entry in fitted.touched:
            journal.warn_once(f"Row {entry.line} of {entry.file} is evaluated {entry.clamp_length} tokens at a time")
        pieces, self._pieces = self._pieces, []
        if len(pieces) < 2 and not fitted.touched:
            return pieces[0] if pieces else self._predict(inputs)  # with no target, nothing has run
        loss = None if pieces[0][0] is None else torch.full_like(pieces[0][0], fitted.totals.loss or 0.0)
        logits, labels = (
            None if each[0] is None else reduce(nested_concat, each) for each in list(zip(*pieces, strict=True))[1:]
        )
        return loss, logits, labels

    def _run_a_piece(self, batch: Any, backward: Backward) -> Tensor:
        self._pieces.append(prediction := self._predict(batch))
        backward(loss := torch.zeros(()) if prediction[0] is None else prediction[0])
        return loss

    def _remember(self) -> Undo:
        undo_metrics = remember_metrics(self._trainer)

        def undo() -> None:
            undo_metrics()
            self._pieces.clear()

        return undo
