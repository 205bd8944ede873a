"""Healing a Trainer's run from within its own loop, so that its callbacks, logs and saves stay as they are.

This is the only module that uses private names of transformers' Trainer.

The Trainer fetches a step's micro-batches together, and moro runs them all when the last one is due. The Trainer makes
the update. For a rollback its loop is left, and entered again as if it resumed.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from moro_core.engine.step import Proposal
from moro_core.engine.task import Backward
from moro_core.integrations import trl_internals
from moro_core.integrations.generation import prompt_loss
from moro_core.integrations.options import Options
from moro_core.integrations.ranks.ddp import without_communication
from moro_core.integrations.ranks.startup import rank_run
from moro_core.integrations.run import ScriptRun
from moro_core.integrations.script import Loss
from moro_core.integrations.startup import script_run
from moro_core.integrations.trainer_checkpoints import TrainersSaves, where_to_start
from moro_core.integrations.trainer_script import TrainerProgress, script_of, validation_of
from moro_core.model.layers import replaced

_OF_THE_TRAINER = (
    "_inner_training_loop",
    "_init_training_state",
    "_load_best_model",
    "get_batch_samples",
    "training_step",
    "_save_checkpoint",
    "_get_learning_rate",
)
_OF_ITS_CALLBACKS = ("on_train_begin", "on_epoch_begin", "on_pre_optimizer_step", "on_step_end", "on_evaluate")
_LOADERS = ("_load_optimizer_and_scheduler", "_load_scaler", "_load_rng_state")  # moro has loaded all that itself
_ATTRIBUTES = ("_created_lr_scheduler",)


class _RollBack(BaseException):
    """Leaves the Trainer's loop for a rollback. No `except Exception` in a subclass may catch it."""


def private_obstacle_in(trainer: Any) -> str:
    """Return what in a Trainer's private parts rules out healing, or nothing."""
    under_fsdp = ("_prepare_for_training",) if trainer.is_fsdp_enabled else ()
    if missing := [
        name for name in (*_OF_THE_TRAINER, *_LOADERS, *_ATTRIBUTES, *under_fsdp) if not hasattr(trainer, name)
    ]:
        return f"the Trainer of transformers {transformers.__version__}, which lacks {missing[0]} (upgrade moro)"
    return trl_internals.obstacle_in_its_generation(trainer)


class TrainerRun:
    """One call of a Trainer's `train`. Each method with the name of one of the Trainer's stands in for that."""

    def __init__(self, trainer: Any, options: Options, resume_from_checkpoint: Any) -> None:
        self._trainer, self._options, self._progress = trainer, options, TrainerProgress(trainer)
        self._resumes, self.trainers_checkpoint = _where_all_ranks_start(trainer.args, resume_from_checkpoint)
        self._plain: dict[str, Any] = {}
        self._held, self._for_resuming = ExitStack(), ExitStack()
        self.run: ScriptRun | None = None  # from the Trainer's `on_train_begin` on
        self._has_begun = self._is_finished = self._epoch_goes_on = False
        self._batches: list[Any] = []
        self._saves = TrainersSaves(Path(trainer.args.output_dir), writes=trainer.args.should_save)
        self._calls_left, self._items, self._learning_rate = 0, None, 0.0
        self._proposal: Proposal | None = None
        self._ddp: DistributedDataParallel | None = None

    @property
    def _run(self) -> ScriptRun:
        assert self.run, "the Trainer has not called on_train_begin"
        return self.run

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Stand in for the Trainer's methods, and for those of its callback handler."""
        with ExitStack() as patches:
            for owner, names in ((self._trainer, _OF_THE_TRAINER), (self._trainer.callback_handler, _OF_ITS_CALLBACKS)):
                self._plain |= {name: getattr(owner, name) for name in names}
                patches.enter_context(replaced(owner, **{name: getattr(self, name) for name in names}))
            yield

    def _inner_training_loop(self, batch_size: int | None = None, **keywords: Any) -> Any:
        with self._held, self._for_resuming:
            while True:
                try:
                    output = self._plain["_inner_training_loop"](batch_size, **keywords)
                    if self._is_finished or self._run.finish():
                        self._saves.forget()
                        return output
                    oom = None
                except _RollBack:
                    oom = None
                except Exception as error:
                    if not self._proposal:
                        raise
                    oom = self._run.as_oom(error)
                if oom:
                    self._run.roll_back_from(oom)
                keywords["resume_from_checkpoint"] = self._prepare_to_resume()

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """Return the epoch and its batches to skip. The Trainer's guess is wrong for a stream that has restarted."""
        progress, place = self._progress, self._plain["_init_training_state"](*arguments, **keywords)
        if not self.run:
            progress.epoch, progress.batches_taken = place
        with suppress(TypeError):  # a stream
            if self.run and progress.batches_taken >= len(self._trainer.callback_handler.train_dataloader):
                progress.epoch, progress.batches_taken = progress.epoch + 1, 0
        self._epoch_goes_on = True
        return progress.epoch, progress.batches_taken

    def on_epoch_begin(self, *arguments: Any) -> Any:
        if not self._epoch_goes_on:
            self._progress.epoch, self._progress.batches_taken = self._progress.epoch + 1, 0
        self._epoch_goes_on = False
        return self._plain["on_epoch_begin"](*arguments)

    def on_train_begin(self, args: Any, state: Any, control: Any) -> Any:
        """Open the run. The callbacks hear of the beginning once, with the state that the run goes on from."""
        if not self.run:
            script = script_of(self._trainer, self._progress)
            self._ddp, open_a_run = script.ddp, rank_run if script.is_distributed else script_run
            self.run = self._held.enter_context(open_a_run(script, self._options, self._resumes))
            self._roll_back_if_due()
            self._saves.forget()  # those of an earlier run are not this one's to remove
        has_begun, self._has_begun, self._progress.restored = self._has_begun, True, None
        return control if has_begun else self._plain["on_train_begin"](args, state, control)

    def get_batch_samples(self, iterator: Any, count: int, device: torch.device) -> tuple[list[Any], Any]:
        run, fetch = self._run, partial(self._fetch, iterator, count, device)
        run.between_steps()
        self._roll_back_if_due()
        if run.is_at_its_end:  # it was resumed from its last step
            self._trainer.control.should_training_stop = True
            return [], None
        opens_an_epoch = not self._progress.batches_taken
        if run.randomness.is_behind and not opens_an_epoch:
            with run.randomness.replaying_the_epoch():
                self._batches, self._items = fetch()
        else:
            run.randomness.begin_step(opens_an_epoch=opens_an_epoch)
            self._batches, self._items = fetch()
        self._calls_left = len(self._batches)
        return self._batches, self._items

    def training_step(self, model: Any, inputs: Any, *_: Any, **__: Any) -> Tensor:
        self._calls_left, loss = self._calls_left - 1, None
        if not self._calls_left:
            generate = None
            if trl_internals.generates(self._trainer):
                generate = partial(trl_internals.next_generated_batch, self._trainer, self._run.generation)
            with trl_internals.metrics_of_all_ranks(self._trainer):
                self._proposal = self._run.propose(self._batches, self._loss_of_this_step(model), generate)
                self._roll_back_if_due()
            loss = self._proposal and self._proposal.result.totals.loss
            self._learning_rate = self._run.state.learning_rate
            if loss is None:  # the Trainer updates all the same
                for weight in self._run.state.weights.values():
                    weight.grad = torch.zeros_like(weight)
        return torch.tensor(loss or 0.0, device=self._trainer.args.device)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any) -> Any:
        control = self._plain["on_pre_optimizer_step"](args, state, control)
        self._run.reject_a_spoilt_gradient()
        self._roll_back_if_due()
        return control

    def on_step_end(self, args: Any, state: Any, control: Any) -> Any:
        if proposal := self._proposal:
            self._proposal = None
            self._progress.batches_taken += len(self._batches)
            self._run.commit(proposal, self._learning_rate)
            self._roll_back_if_due()
        control = self._plain["on_step_end"](args, state, control)
        if control.should_training_stop and not self._run.last_update_holds():
            raise _RollBack
        return control

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **more: Any) -> Any:
        if self.run and (validation := validation_of(self._trainer, self._run.step, metrics)):
            self._run.journal.emit(validation)
        return self._plain["on_evaluate"](args, state, control, metrics, **more)

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        if not self._run.weights_are_finite():
            raise _RollBack
        last_certified = max(self._run.journal.state.certified, default=0)
        self._saves.note_a_save(self._run.step, self._trainer.state.best_model_checkpoint, last_certified)
        self._plain["_save_checkpoint"](*arguments, **keywords)

    def _load_best_model(self) -> None:
        if not self._run.finish():
            raise _RollBack
        self._is_finished = True
        self._run.state.mark_dirty()  # the weights are no longer the last step's
        self._plain["_load_best_model"]()

    def _get_learning_rate(self) -> Any:
        scheduled = self._plain["_get_learning_rate"]()
        return scheduled * self.run.state.lr_scale if self.run and scheduled else scheduled

    def _fetch(self, iterator: Any, count: int, device: torch.device) -> tuple[list[Any], Any]:
        batches: list[Any] = []
        try:
            batches, items = self._plain["get_batch_samples"](iterator, count, device)
        finally:  # accelerate raises an error of its own for an empty stream
            if not batches and self._run.stream:
                self._run.stream.refuse_if_used_up()
        return batches, items

    def _loss_of_this_step(self, model: Any) -> Loss:
        """Return the Trainer's loss with this step's counts, which it keeps, since a check runs earlier steps again."""
        trainer, items, accumulation = self._trainer, self._items, len(self._batches)

        def run(count: Any, batch: Any, backward: Backward) -> Tensor:
            with (
                replaced(trainer.accelerator, backward=lambda loss, **_: backward(loss)),
                replaced(trainer, current_gradient_accumulation_steps=accumulation),
                trl_internals.on_generated_batches(trainer),
                without_communication(self._ddp),
                trl_internals.with_this_ranks_metrics(trainer),
                # A `compute_loss` that logs would have the callbacks hear of a check of the weights.
                replaced(trainer, log=trainer.log if torch.is_grad_enabled() else lambda *_, **__: None),
            ):
                loss: Tensor = self._plain["training_step"](model, batch, count)
            return loss

        return Loss(
            run=partial(run, items),
            remember=partial(trl_internals.remember_metrics, trainer),
            decode=getattr(trainer.processing_class, "decode", None),
            run_with_twice_the_count=None if items is None else partial(run, items * 2),
            couples_samples=trl_internals.couples_samples(trainer),
            other_models=trl_internals.reference_models(trainer),
            measure_instead=partial(prompt_loss, trainer.model if self._ddp else model)
            if trl_internals.generates(trainer)
            else None,
        )

    def _roll_back_if_due(self) -> None:
        if self._run.state.take_was_restored():
            raise _RollBack

    def _prepare_to_resume(self) -> str:
        """Set the Trainer up to resume after a rollback, and return a checkpoint that holds only its own state."""
        trainer, patches = self._trainer, self._for_resuming
        self._run.state.take_was_restored()
        self._proposal, trainer.control, trainer.current_flos = None, type(trainer.control)(), 0
        self._saves.go_back_to(self._run.step, self._progress.restored or {})
        trainer.accelerator.wait_for_everyone()  # each rank is about to look for the best checkpoint
        patches.close()
        folder = patches.enter_context(TemporaryDirectory(prefix="moro-"))
        Path(folder, "trainer_state.json").write_text(json.dumps(self._progress.restored))
        patches.enter_context(replaced(trainer, _created_lr_scheduler=False, **dict.fromkeys(_LOADERS, lambda _: None)))
        if trainer.is_fsdp_enabled:  # preparing it again would shard the model again, and load a checkpoint
            patches.enter_context(replaced(trainer, _prepare_for_training=self._as_it_is_prepared))
            patches.enter_context(replaced(trainer.accelerator, free_memory=lambda: None))
        evaluates_first = trainer.args.eval_on_start and not self._has_begun
        patches.enter_context(replaced(trainer.args, ignore_data_skip=False, eval_on_start=evaluates_first))
        return folder

    def _as_it_is_prepared(self, _max_steps: int, loader: Any, _checkpoint: Any) -> tuple[Any, Any]:
        self._trainer.callback_handler.train_dataloader = loader
        return self._trainer.model_wrapped, loader


def _where_all_ranks_start(args: Any, resume_from_checkpoint: Any) -> tuple[bool | None, str | None]:
    """Return where rank 0 finds that the run starts. The others may be on machines without the run directory."""
    start = [where_to_start(Path(args.output_dir), resume_from_checkpoint) if not args.process_index else (None, None)]
    if args.world_size > 1:
        torch.distributed.broadcast_object_list(start, src=0)
    return start[0]


@contextmanager
def counting_once(trainer: Any, batch: Any) -> Iterator[Callable[[], AbstractContextManager[None]] | None]:
    """Count an evaluation batch's tokens on all ranks now. `prediction_step` would do so in each of its attempts.

    Yield a context in which that count is doubled, or None if there is no count.
    """
    if trainer.args.world_size == 1 or not hasattr(trainer, "_get_num_items_in_batch"):
        yield None
        return
    count = trainer._get_num_items_in_batch([batch], trainer.args.device)
    with replaced(trainer, _get_num_items_in_batch=lambda *_: count):
        yield None if count is None else partial(replaced, trainer, _get_num_items_in_batch=lambda *_: 2 * count)
