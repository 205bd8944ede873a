"""`with_healing`, for transformers' Trainer and its subclasses: healed training, healed evaluation, or monitoring."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial, reduce
from typing import Any, ClassVar, TypeVar, Unpack, cast

import torch
import transformers
from torch import Tensor
from transformers.trainer_pt_utils import nested_concat

from moro_core.config.settings import Settings
from moro_core.device.choice import open_memory
from moro_core.engine.collective import StepResult, Work
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.oom import RetryOnOom
from moro_core.engine.task import Backward
from moro_core.integrations import trl_internals
from moro_core.integrations.generation import HealedGeneration
from moro_core.integrations.model import is_compiled
from moro_core.integrations.monitored_trainer import MonitoredTraining
from moro_core.integrations.opening import show
from moro_core.integrations.options import HealingOptions, Options, settings_of
from moro_core.integrations.ranks.obstacles import obstacle_in_a_trainer
from moro_core.integrations.ranks.task import RankTask
from moro_core.integrations.script import Loss, Undo
from moro_core.integrations.task import ScriptTask
from moro_core.integrations.trainer_internals import (
    TrainerRun,
    counting_once,
    private_obstacle_in,
)
from moro_core.launch.startup import ADVICE_FOR_SCRIPTS
from moro_core.model.layers import replaced
from moro_core.run.faults import GaveUp, Halt
from moro_core.run.journal import Journal

T = TypeVar("T", bound=type)
Prediction = tuple[Any, Any, Any]  # the loss, the logits and the labels


def with_healing(trainer_class: T, /, **options: Unpack[HealingOptions]) -> T:
    """Return a subclass of `trainer_class` that heals its run, and records it in `args.output_dir` for the monitor."""
    if not isinstance(trainer_class, type) or not issubclass(trainer_class, transformers.Trainer):
        raise TypeError("with_healing() takes transformers' Trainer or a subclass: with_healing(Trainer)(model=...).")
    bases = (trainer_class,) if issubclass(trainer_class, _Healing) else (_Healing, trainer_class)
    namespace = {"_moro_options": Options(options, "with_healing"), "__doc__": trainer_class.__doc__}
    return cast(T, type(trainer_class.__name__, bases, namespace))


class _Healing:
    _moro_options: ClassVar[Options]
    _moro_training: TrainerRun | None = None

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        train = super().train  # type: ignore[misc]
        if obstacle := obstacle_in(self, trial=keywords.get("trial", next(iter(arguments), None))):
            with MonitoredTraining(self, self._moro_options, obstacle).in_place():
                return train(resume_from_checkpoint, *arguments, **keywords)
        training = TrainerRun(self, self._moro_options, resume_from_checkpoint)
        with replaced(self, _moro_training=training), training.in_place():
            return train(training.trainers_checkpoint, *arguments, **keywords)

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        evaluate = super().evaluation_loop  # type: ignore[misc]
        if obstacle_in(self, trial=None) or self.is_fsdp_enabled:  # type: ignore[attr-defined]
            return evaluate(*arguments, **keywords)
        with ExitStack() as held:
            if run := self._moro_training and self._moro_training.run:
                evaluation = _HealedEvaluation(self, run.guard, run.settings, run.journal, is_within_a_run=True)
            else:
                evaluation = held.enter_context(_evaluation_without_a_run(self, self._moro_options))
            return evaluation.run(lambda: evaluate(*arguments, **keywords))


def obstacle_in(trainer: Any, trial: Any) -> str:
    """Return why a Trainer can only be monitored, or nothing if it can be healed."""
    args, optimizer = trainer.args, str(getattr(trainer.args.optim, "value", trainer.args.optim))
    obstacles = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "DataParallel (set CUDA_VISIBLE_DEVICES to one GPU)": args.n_gpu > 1,
        f"a Trainer on {args.device.type}": args.device.type not in {"cpu", "cuda", "mps"},
        f"{optimizer}, which updates in the backward pass": "lomo" in optimizer or "layerwise" in optimizer,
        "a search for hyperparameters": trial is not None,
    }
    obstacle = next((name for name, applies in obstacles.items() if applies), "")
    return obstacle or obstacle_in_a_trainer(trainer) or private_obstacle_in(trainer)


class _HealedEvaluation:
    """A Trainer's evaluation or prediction, in which each batch is retried until it fits in memory."""

    def __init__(
        self, trainer: Any, guard: MemoryGuard, settings: Settings, journal: Journal, *, is_within_a_run: bool
    ) -> None:
        self._trainer = trainer
        self._is_within_a_run = is_within_a_run
        self._has_other_ranks = trainer.args.world_size > 1
        self._memory = guard.memory
        self._journal = journal
        self._plain = trainer.prediction_step
        self._loss = Loss(
            self._predict_a_micro_batch,
            self._remember,
            getattr(trainer.processing_class, "decode", None),
            couples_samples=trl_internals.couples_samples(trainer),
            other_models=trl_internals.reference_models(trainer),
        )
        compiled = trainer.args.torch_compile or is_compiled(trainer.model)
        precision = "bf16" if trainer.args.bf16 else "fp16" if trainer.args.fp16 else "fp32"
        self._task = task = (RankTask if self._has_other_ranks else ScriptTask)(
            trainer.model, guard, settings, journal, precision=precision, is_compiled=compiled, training=False
        )
        self._retry = RetryOnOom(
            task=task,
            checkpointing=task.checkpointing,
            guard=guard,
            settings=settings,
            journal=journal,
            memory_kills=journal.state.memory_kills,
            waits_for_neighbours=False,
        )
        self._generation = HealedGeneration(task, guard, settings, journal)
        self._predict: Callable[[Any], Prediction]
        self._predictions: list[Prediction] = []  # of the current batch's micro-batches
        self._batches = 0

    def run(self, evaluate: Callable[[], Any]) -> Any:
        """Evaluate, and once more if the predictions that the Trainer gathers on the device do not fit there."""
        args = self._trainer.args
        if trl_internals.generates(self._trainer):
            with trl_internals.generating_with(self._generation, self._trainer, self._trainer.state.global_step):
                return evaluate()
        with replaced(self._trainer, prediction_step=self._prediction_step):
            try:
                return evaluate()
            except Exception as error:
                may_start_again = args.eval_accumulation_steps != 1 and not self._has_other_ranks  # they would not
                if isinstance(error, Halt) or not self._memory.ran_out(error) or not may_start_again:
                    raise
            self._journal.warn("The predictions do not fit on the device, so they are gathered in RAM from now on")
            self._memory.flush()
            args.eval_accumulation_steps, self._batches = 1, 0
            return evaluate()

    def _prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *more: Any, **keywords: Any
    ) -> Prediction:
        self._predict = lambda batch: self._plain(model, batch, prediction_loss_only, *more, **keywords)
        self._predictions, self._batches = [], self._batches + 1
        with counting_once(self._trainer, inputs) as twice, trl_internals.metrics_of_all_ranks(self._trainer):
            loss = replace(self._loss, run_with_twice_the_count=twice and partial(self._predict_with, twice))
            with self._task.given(self._batches, [inputs], loss, keeps_shapes=not prediction_loss_only):
                result = self._attempts()
            if result and not self._predictions and not result.touched:  # with no target, nothing has run
                self._predict_a_micro_batch(inputs, lambda _: None)
        if self._is_left_out_anywhere(result is None) or not result:
            return None, None, None
        for entry in result.touched:
            self._journal.warn_once(
                f"Row {entry.line} of {entry.file} is evaluated {entry.clamp_length} tokens at a time"
            )
        predictions, self._predictions = self._predictions, []
        if len(predictions) == 1 and not result.touched:
            return predictions[0]
        losses, *others = zip(*predictions, strict=True)
        logits, labels = (None if each[0] is None else reduce(nested_concat, each) for each in others)
        return None if losses[0] is None else torch.full_like(losses[0], result.totals.loss or 0.0), logits, labels

    def _attempts(self) -> StepResult | None:
        """Run the current batch until it fits. None means that it never does, and is to be left out."""
        work = Work(self._trainer.state.global_step, self._task.samples_at(self._batches), training=False)
        try:
            # This poll ignores a stop, or the evaluation and the save after it would be lost.
            return self._retry.run(work, poll=self._journal.pulse)
        except GaveUp:
            if not self._is_within_a_run or (isinstance(self._task, RankTask) and self._task.communicates):
                raise
        self._journal.warn(f"Evaluation batch {self._batches} does not fit in memory, and is left out of the metrics")
        return None

    def _is_left_out_anywhere(self, is_left_out: bool) -> bool:
        """Return whether any rank leaves the batch out. Then all have to, since the Trainer gathers the results."""
        if not self._has_other_ranks:
            return is_left_out
        own = torch.tensor([int(is_left_out)], device=self._trainer.args.device)
        return bool(self._trainer.accelerator.gather(own).any())

    def _predict_a_micro_batch(self, batch: Any, backward: Backward) -> Tensor:
        with trl_internals.with_this_ranks_metrics(self._trainer):
            self._predictions.append(prediction := self._predict(batch))
        backward(loss := torch.zeros(()) if prediction[0] is None else prediction[0])
        return loss

    def _predict_with(
        self, context: Callable[[], AbstractContextManager[None]], batch: Any, backward: Backward
    ) -> Tensor:
        with context():
            return self._predict_a_micro_batch(batch, backward)

    def _remember(self) -> Undo:
        undo_metrics = trl_internals.remember_metrics(self._trainer)

        def undo() -> None:
            undo_metrics()
            self._predictions.clear()

        return undo


@contextmanager
def _evaluation_without_a_run(trainer: Any, options: Options) -> Iterator[_HealedEvaluation]:
    """Set up an evaluation outside `train`. Its events are only shown."""
    journal = Journal(settings := settings_of(*options.given))
    journal.subscribe(show)
    with closing(open_memory(next(trainer.model.parameters()).device, settings.memory)) as memory:
        guard = MemoryGuard(memory, settings, journal, ADVICE_FOR_SCRIPTS, finish_saves=lambda: None)
        guard.refresh()
        memory.lift()
        yield _HealedEvaluation(trainer, guard, settings, journal, is_within_a_run=False)
