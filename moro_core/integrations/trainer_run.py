"""Healing a Trainer's run from within its own loop, so that its callbacks, logs and saves stay as they are.

The Trainer fetches a step's micro-batches together, and moro runs them all when the last one is due. The Trainer makes
the update. For a rollback its loop is left, and entered again as if it resumed.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from moro_core.integrations.loss import Backward, Loss
from moro_core.integrations.options import Options
from moro_core.integrations.patching import replaced
from moro_core.integrations.run import ScriptRun, script_run
from moro_core.integrations.trainer_checkpoints import TrainersSaves, where_to_start
from moro_core.integrations.trainer_script import Progress, remember_metrics, script_of, validation_of
from moro_core.training.step import Proposal
from moro_core.training.surroundings import Surroundings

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


class _GoBack(BaseException):
    """No `except Exception` in a subclass may catch it."""


class TrainerRun:
    def __init__(self, trainer: Any, options: Options, resume_from_checkpoint: Any) -> None:
        self._trainer, self._options, self._progress = trainer, options, Progress(trainer)
        self._resumes, self.trainers_checkpoint = where_to_start(Path(trainer.args.output_dir), resume_from_checkpoint)
        self._plain: dict[str, Any] = {}
        self._held, self._on_the_way_back = ExitStack(), ExitStack()
        self._run: ScriptRun
        self.surroundings: Surroundings | None = None
        self._has_begun = self._is_finished = self._epoch_goes_on = False
        self._batches: list[Any] = []
        self._saves = TrainersSaves(Path(trainer.args.output_dir))
        self._calls_left, self._items, self._rate = 0, None, 0.0
        self._proposal: Proposal | None = None

    @contextmanager
    def in_place(self) -> Iterator[None]:
        with ExitStack() as patches:
            for owner, names in ((self._trainer, _OF_THE_TRAINER), (self._trainer.callback_handler, _OF_ITS_CALLBACKS)):
                self._plain |= {name: getattr(owner, name) for name in names}
                patches.enter_context(replaced(owner, **{name: getattr(self, name) for name in names}))
            yield

    def _inner_training_loop(self, batch_size: int | None = None, **keywords: Any) -> Any:
        with self._held, self._on_the_way_back:
            while True:
                try:
                    output = self._plain["_inner_training_loop"](batch_size, **keywords)
                    if self._is_finished or self._run.finish():
                        self._saves.forget()
                        return output
                    shortage = None
                except _GoBack:
                    shortage = None
                except Exception as error:
                    if not self._proposal:
                        raise
                    shortage = self._run.as_shortage(error)
                if shortage:
                    self._run.after_failed_update(shortage)
                keywords["resume_from_checkpoint"] = self._prepare_the_way_back()

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """The epoch, and its batches to skip. The Trainer's own guess is wrong for a stream that has started again."""
        progress, place = self._progress, self._plain["_init_training_state"](*arguments, **keywords)
        if not self.surroundings:
            progress.epoch, progress.batches_taken = place
        with suppress(TypeError):  # a stream
            if self.surroundings and progress.batches_taken >= len(self._trainer.callback_handler.train_dataloader):
                progress.epoch, progress.batches_taken = progress.epoch + 1, 0
        self._epoch_goes_on = True
        return progress.epoch, progress.batches_taken

    def on_epoch_begin(self, *arguments: Any) -> Any:
        if not self._epoch_goes_on:
            self._progress.epoch, self._progress.batches_taken = self._progress.epoch + 1, 0
        self._epoch_goes_on = False
        return self._plain["on_epoch_begin"](*arguments)

    def on_train_begin(self, args: Any, state: Any, control: Any) -> Any:
        """The callbacks hear it once, with the state that the run goes on from."""
        if not self.surroundings:
            script = script_of(self._trainer, self._progress)
            self._run = self._held.enter_context(script_run(script, self._options, self._resumes))
            self.surroundings = self._run.surroundings
            self._go_back_if_due()
            self._saves.forget()  # those of an earlier run are not this one's to remove
        has_begun, self._has_begun, self._progress.restored = self._has_begun, True, None
        return control if has_begun else self._plain["on_train_begin"](args, state, control)

    def get_batch_samples(self, iterator: Any, count: int, device: torch.device) -> tuple[list[Any], Any]:
        run, fetch = self._run, partial(self._fetch, iterator, count, device)
        run.between_steps()
        self._go_back_if_due()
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
            self._proposal = self._run.propose(self._batches, self._loss_of_this_step(model))
            self._go_back_if_due()
            loss, self._rate = self._proposal and self._proposal.fitted.totals.loss, self._run.learner.rate
            for weight in self._run.learner.weights.values() if loss is None else ():  # the Trainer updates anyway
                weight.grad = torch.zeros_like(weight)
        return torch.tensor(loss or 0.0, device=self._trainer.args.device)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any) -> Any:
        control = self._plain["on_pre_optimizer_step"](args, state, control)
        self._run.reject_a_spoilt_gradient()
        self._go_back_if_due()
        return control

    def on_step_end(self, args: Any, state: Any, control: Any) -> Any:
        if proposal := self._proposal:
            self._proposal = None
            self._progress.batches_taken += len(self._batches)
            self._run.commit(proposal, self._rate)
        control = self._plain["on_step_end"](args, state, control)
        if control.should_training_stop and not self._run.last_update_holds():
            raise _GoBack
        return control

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: dict[str, float], **more: Any) -> Any:
        if self.surroundings and (validation := validation_of(self._trainer, self._run.step, metrics)):
            self.surroundings.journal.emit(validation)
        return self._plain["on_evaluate"](args, state, control, metrics, **more)

    def _save_checkpoint(self, *arguments: Any, **keywords: Any) -> None:
        if not self._run.weights_are_finite():
            raise _GoBack
        last_certified = max(self._run.surroundings.journal.state.certified, default=0)
        self._saves.note_a_save(self._run.step, self._trainer.state.best_model_checkpoint, last_certified)
        self._plain["_save_checkpoint"](*arguments, **keywords)

    def _load_best_model(self) -> None:
        if not self._run.finish():
            raise _GoBack
        self._is_finished = self._run.learner.torn = True  # the weights are no longer the last step's
        self._plain["_load_best_model"]()

    def _get_learning_rate(self) -> Any:
        rate = self._plain["_get_learning_rate"]()
        return rate * self._run.learner.rate_scale if self.surroundings and rate else rate

    def _fetch(self, iterator: Any, count: int, device: torch.device) -> tuple[list[Any], Any]:
        batches: list[Any] = []
        try:
            batches, items = self._plain["get_batch_samples"](iterator, count, device)
        finally:  # accelerate raises an error of its own for an empty stream
            if not batches and self._run.stream:
                self._run.stream.refuse_if_used_up()
        return batches, items

    def _loss_of_this_step(self, model: Any) -> Loss:
        """It keeps the step's counts, since level 5 runs earlier steps again."""
        trainer, items, accumulation = self._trainer, self._items, len(self._batches)

        def run(count: Any, batch: Any, backward: Backward) -> Tensor:
            with (
                replaced(trainer.accelerator, backward=lambda loss, **_: backward(loss)),
                replaced(trainer, current_gradient_accumulation_steps=accumulation),
                # A `compute_loss` that logs would have the callbacks hear of a check of the weights.
                replaced(trainer, log=trainer.log if torch.is_grad_enabled() else lambda *_, **__: None),
            ):
                loss: Tensor = self._plain["training_step"](model, batch, count)
            return loss

        decode = getattr(trainer.processing_class, "decode", None)
        doubled = None if items is None else partial(run, items * 2)
        return Loss(partial(run, items), partial(remember_metrics, trainer), decode, doubled)

    def _go_back_if_due(self) -> None:
        if self._run.has_gone_back():
            raise _GoBack

    def _prepare_the_way_back(self) -> str:
        """Returns a checkpoint that holds the Trainer's state alone."""
        trainer, patches = self._trainer, self._on_the_way_back
        self._run.has_gone_back()
        self._proposal, trainer.control, trainer.current_flos = None, type(trainer.control)(), 0
        self._saves.go_back_to(self._run.step, self._progress.restored or {})
        patches.close()
        folder = patches.enter_context(TemporaryDirectory(prefix="moro-"))
        Path(folder, "trainer_state.json").write_text(json.dumps(self._progress.restored))
        patches.enter_context(replaced(trainer, _created_lr_scheduler=False, **dict.fromkeys(_LOADERS, lambda _: None)))
        evaluates_first = trainer.args.eval_on_start and not self._has_begun
        patches.enter_context(replaced(trainer.args, ignore_data_skip=False, eval_on_start=evaluates_first))
        return folder
