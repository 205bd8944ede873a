"""A Trainer that is about to take its first step, as a `Script`."""

import dataclasses
import math
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from moro_core.integrations.loss import Undo
from moro_core.integrations.recompute import is_compiled
from moro_core.integrations.script import Script
from moro_core.run import events

_MOST_STEPS_BETWEEN_SAVES = 100


class Progress:
    """The state of the Trainer and its callbacks, its place in the data, and TRL's count of tokens."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.restored: dict[str, Any] | None = None  # the Trainer's state after a rollback, until it has taken it up
        self.epoch = self.batches_taken = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.restored or dataclasses.asdict(self._trainer.state),
            "place": [self.epoch, self.batches_taken],
            "tokens": getattr(self._trainer, "_total_train_tokens", None),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.restored, (self.epoch, self.batches_taken) = saved["state"], saved["place"]
        if saved["tokens"] is not None:
            self._trainer._total_train_tokens = saved["tokens"]
        for name, callback in self._callbacks().items():
            vars(callback).update(saved["callbacks"].get(name, {}))
        for metrics in _metrics_of(self._trainer):
            metrics.clear()

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}


def script_of(trainer: Any, progress: Progress) -> Script:
    args, state, loader = trainer.args, trainer.state, trainer.callback_handler.train_dataloader
    optimizer, samples, steps_per_epoch = trainer.optimizer, 0, 0
    while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
        optimizer = optimizer.optimizer
    with suppress(TypeError):  # a stream
        steps_per_epoch, samples = -(-len(loader) // args.gradient_accumulation_steps), len(loader.dataset)
    saves_often = args.save_strategy == "steps" and 0 < state.save_steps < _MOST_STEPS_BETWEEN_SAVES
    recomputes = any(getattr(each, "gradient_checkpointing", False) for each in trainer.model.modules())
    return Script(
        Path(args.output_dir),
        trainer.model,
        optimizer,
        state.max_steps,
        steps_per_epoch,
        samples,
        args.per_device_train_batch_size,
        args.gradient_accumulation_steps,
        first_step=state.global_step,
        dataset=trainer.train_dataset,
        loss_function=trainer.compute_loss,
        scaler=trainer.accelerator.scaler,
        autocast="bf16" if args.bf16 else "fp16" if args.fp16 else "",
        is_compiled=is_compiled(trainer.model_wrapped),
        parts={"scheduler": trainer.lr_scheduler, "trainer": progress},
        settings={
            "training.save_steps": state.save_steps if saves_often else None,
            "training.gradient_checkpointing": recomputes,
        },
        mathematics={
            "the trainer": type(trainer).__name__,
            **{
                name: getattr(args, name)
                for name in ("seed", "data_seed", "weight_decay", "max_grad_norm", "warmup_steps")
            },
            "lr_scheduler_type": str(getattr(args.lr_scheduler_type, "value", args.lr_scheduler_type)),
        },
    )


def validation_of(trainer: Any, step: int, metrics: dict[str, float]) -> events.Validation | None:
    """Return the event for an evaluation that the Trainer has made, if that has a loss."""
    if (loss := metrics.get("eval_loss")) is None:
        return None
    rows = len(trainer.eval_dataset) if isinstance(trainer.eval_dataset, Sized) else 0
    return events.Validation(step=step, loss=loss if math.isfinite(loss) else None, rows=rows)


def remember_metrics(trainer: Any) -> Undo:
    """TRL counts in `compute_loss`, which a replay would inflate."""
    tokens = getattr(trainer, "_total_train_tokens", None)
    before = [(metrics, {name: list(values) for name, values in metrics.items()}) for metrics in _metrics_of(trainer)]

    def undo() -> None:
        if tokens is not None:
            trainer._total_train_tokens = tokens
        for metrics, kept in before:
            metrics.clear()
            metrics.update({name: list(values) for name, values in kept.items()})

    return undo


def _metrics_of(trainer: Any) -> list[dict[str, list[Any]]]:
    by_mode = getattr(trainer, "_metrics", None)
    return list(by_mode.values()) if isinstance(by_mode, dict) and set(by_mode) == {"train", "eval"} else []
