"""Recording the run of a Trainer that moro cannot heal safely."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from moro_core.integrations.model import is_a_language_model
from moro_core.integrations.monitoring import Monitor, StepTotals, monitored
from moro_core.integrations.options import Options
from moro_core.integrations.trainer_script import TrainerProgress, script_of, validation_of
from moro_core.model.layers import replaced


class MonitoredTraining:
    """One call of a Trainer's `train`, watched through public methods. Each rank counts, and rank 0 writes the run."""

    def __init__(self, trainer: Any, options: Options, obstacle: str) -> None:
        self._trainer, self._options, self._obstacle, self._held = trainer, options, obstacle, ExitStack()
        handler = trainer.callback_handler
        self._plain_step, self._plain_evaluate = trainer.training_step, handler.on_evaluate
        self._plain_begin, self._plain_end = handler.on_train_begin, handler.on_step_end
        self._plain_clip = trainer.accelerator.clip_grad_norm_
        self._is_text = is_a_language_model(trainer.model)
        self._monitor: Monitor | None = None
        self._losses: list[Tensor] = []
        self._totals, self._learning_rate = StepTotals(), 0.0
        self._norm: Any = None  # of this step's gradient

    @contextmanager
    def in_place(self) -> Iterator[None]:
        trainer = self._trainer
        hooks = {name: getattr(self, name) for name in ("on_train_begin", "on_step_end", "on_evaluate")}
        with (
            replaced(trainer, training_step=self.training_step),
            replaced(trainer.callback_handler, **hooks),
            replaced(trainer.accelerator, clip_grad_norm_=self.clip_grad_norm_),
            self._held,
        ):
            yield

    def on_train_begin(self, *arguments: Any) -> Any:
        if not self._monitor and self._trainer.args.process_index == 0:
            script = script_of(self._trainer, TrainerProgress(self._trainer))
            self._monitor = self._held.enter_context(monitored(script, self._options, self._obstacle))
        return self._plain_begin(*arguments)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Tensor:
        if self._monitor and not self._losses:
            self._monitor.begin_step()
            self._learning_rate = float(self._trainer.optimizer.param_groups[0].get("lr") or 0)
        self._totals.count(inputs, is_text=self._is_text)
        self._losses.append(self._plain_step(model, inputs, *arguments, **keywords))
        return self._losses[-1]

    def clip_grad_norm_(self, *arguments: Any, **keywords: Any) -> Any:
        """Keep the norm, which the Trainer asks for in each step, whether or not it clips or logs it."""
        norm = self._plain_clip(*arguments, **keywords)
        self._norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # of a sharded gradient
        return norm

    def on_step_end(self, args: Any, state: Any, control: Any) -> Any:
        self._totals.loss = float(sum(self._losses))
        totals = self._totals.of_all_ranks(args.device, self._ranks_per_batch())
        if self._monitor:
            norm = None if self._norm is None else float(self._norm)
            self._monitor.report(state.global_step, totals, self._learning_rate, norm, args.world_size)
        self._losses, self._totals, self._norm = [], StepTotals(), None
        return self._plain_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **more: Any) -> Any:
        if self._monitor and (validation := validation_of(self._trainer, state.global_step, metrics)):
            self._monitor.journal.emit(validation)
        return self._plain_evaluate(args, state, control, metrics, **more)

    def _ranks_per_batch(self) -> int:
        """Return how many ranks are given the same batch, as under tensor or context parallelism."""
        tensor, context = (getattr(self._trainer, name, lambda: 1)() for name in ("get_tp_size", "get_cp_size"))
        return int(tensor * context)
