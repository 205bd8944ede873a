"""A Trainer that moro cannot heal safely, and so only monitors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from moro_core.integrations.batches import ScriptBatch
from moro_core.integrations.options import Options
from moro_core.integrations.patching import replaced
from moro_core.integrations.trainer_script import Progress, script_of, validation_of
from moro_core.integrations.watch import Watch, watched


def obstacle_in(trainer: Any, trial: Any) -> str:
    args, optimizer = trainer.args, str(getattr(trainer.args.optim, "value", trainer.args.optim))
    obstacles = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "FSDP": trainer.is_fsdp_enabled,
        "a Trainer in several processes (DDP)": args.world_size > 1,
        "DataParallel (set CUDA_VISIBLE_DEVICES to one GPU)": args.n_gpu > 1,
        f"a Trainer on {args.device.type}": args.device.type not in {"cpu", "cuda", "mps"},
        f"{optimizer}, which updates in the backward pass": "lomo" in optimizer or "layerwise" in optimizer,
        "a search for hyperparameters": trial is not None,
        "a Trainer that generates its own inputs": hasattr(trainer, "_generate_and_score_completions"),
    }
    return next((name for name, applies in obstacles.items() if applies), "")


@contextmanager
def watching(trainer: Any, options: Options, obstacle: str) -> Iterator[None]:
    with ExitStack() as held:
        if trainer.args.process_index == 0:
            watcher = _Watcher(trainer, options, obstacle, held)
            held.enter_context(replaced(trainer, training_step=watcher.training_step))
            hooks = {name: getattr(watcher, name) for name in ("on_train_begin", "on_step_end", "on_evaluate")}
            held.enter_context(replaced(trainer.callback_handler, **hooks))
        yield


class _Watcher:
    def __init__(self, trainer: Any, options: Options, obstacle: str, held: ExitStack) -> None:
        self._trainer, self._options, self._obstacle, self._held = trainer, options, obstacle, held
        handler = trainer.callback_handler
        self._plain_step, self._plain_evaluate = trainer.training_step, handler.on_evaluate
        self._plain_begin, self._plain_end = handler.on_train_begin, handler.on_step_end
        self._watch: Watch | None = None
        self._losses: list[Tensor] = []
        self._tokens, self._rate = 0, 0.0

    def on_train_begin(self, *arguments: Any) -> Any:
        if not self._watch:
            script = script_of(self._trainer, Progress(self._trainer))
            self._watch = self._held.enter_context(watched(script, self._options, self._obstacle))
        return self._plain_begin(*arguments)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Tensor:
        if self._watch and not self._losses:
            self._watch.begin_step()
            self._rate = float(self._trainer.optimizer.param_groups[0].get("lr") or 0)
        self._tokens += sum(sample.end for sample in ScriptBatch(inputs).samples)
        self._losses.append(self._plain_step(model, inputs, *arguments, **keywords))
        return self._losses[-1]

    def on_step_end(self, args: Any, state: Any, control: Any) -> Any:
        """The gradient's norm is the last that the Trainer has logged."""
        if self._watch:
            norm = next((each["grad_norm"] for each in reversed(state.log_history) if "grad_norm" in each), 0.0)
            loss = float(sum(self._losses))
            self._watch.report(state.global_step, loss, self._rate, float(norm), self._tokens, args.world_size)
        self._losses, self._tokens = [], 0
        return self._plain_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **more: Any) -> Any:
        if self._watch and (validation := validation_of(self._trainer, state.global_step, metrics)):
            self._watch.journal.emit(validation)
        return self._plain_evaluate(args, state, control, metrics, **more)
