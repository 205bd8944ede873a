"""A Trainer as moro sees any script: what it trains, how far it has got, and what its evaluations found."""

import dataclasses
import math
from collections.abc import Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.trainer_callback import ExportableState

from moro_core.integrations import trl_internals
from moro_core.integrations.model import is_compiled
from moro_core.integrations.ranks.ddp import wrapper_in
from moro_core.integrations.script import Script
from moro_core.run import events

_MOST_STEPS_BETWEEN_SAVES = 100
_NO_SPIKES = 100.0  # a loss on rewards swings around zero, however sound the weights are


class TrainerProgress:
    """The state of the Trainer and its callbacks, its place in the data, and TRL's count of tokens."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.restored: dict[str, Any] | None = None  # the Trainer's state after a rollback, until it has taken it up
        self.epoch = self.batches_taken = 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "state": self.restored or dataclasses.asdict(self._trainer.state),
            "place": [self.epoch, self.batches_taken],
            "tokens": trl_internals.counted_tokens(self._trainer),
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.restored, (self.epoch, self.batches_taken) = saved["state"], saved["place"]
        trl_internals.go_back(self._trainer, saved["state"]["global_step"], saved["tokens"])
        for name, callback in self._callbacks().items():
            vars(callback).update(saved["callbacks"].get(name, {}))

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if isinstance(each, ExportableState)}


def script_of(trainer: Any, progress: TrainerProgress) -> Script:
    """Return a Trainer that is about to take its first step as a `Script`."""
    args, state, loader = trainer.args, trainer.state, trainer.callback_handler.train_dataloader
    optimizer, samples, steps_per_epoch = trainer.optimizer, 0, 0
    while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
        optimizer = optimizer.optimizer
    with suppress(TypeError):  # a stream
        steps_per_epoch, samples = -(-len(loader) // args.gradient_accumulation_steps), len(loader.dataset)
    saves_often = args.save_strategy == "steps" and 0 < state.save_steps < _MOST_STEPS_BETWEEN_SAVES
    checkpoints_activations = any(getattr(each, "gradient_checkpointing", False) for each in trainer.model.modules())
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
        ddp=wrapper_in(trainer.model_wrapped),
        ranks=args.world_size,
        other_models=trl_internals.reference_models(trainer),
        trains_on_rewards=trl_internals.generates(trainer),
        parts={"scheduler": trainer.lr_scheduler, "trainer": progress},
        settings={
            "training.save_steps": state.save_steps if saves_often else None,
            "training.gradient_checkpointing": checkpoints_activations,
            "healing.spike_floor": _NO_SPIKES if trl_internals.generates(trainer) else None,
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
    """Return the event for an evaluation that the Trainer has made, if that has a loss which says anything."""
    if (loss := metrics.get("eval_loss")) is None or trl_internals.generates(trainer):
        return None
    rows = len(trainer.eval_dataset) if isinstance(trainer.eval_dataset, Sized) else 0
    return events.Validation(step=step, loss=loss if math.isfinite(loss) else None, rows=rows)
