"""`healed_steps`, for a plain PyTorch loop."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar, Unpack

import torch
from torch import Tensor, nn

from moro_core.engine.task import Backward
from moro_core.errors import BadInput
from moro_core.integrations.model import is_a_language_model, is_compiled, is_sharded
from moro_core.integrations.monitoring import StepTotals, monitored
from moro_core.integrations.options import HealingOptions, Options
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.ranks.ddp import without_communication, world_size, wrapper_in
from moro_core.integrations.ranks.fsdp_internals import reshard
from moro_core.integrations.ranks.obstacles import obstacle_in_a_loop
from moro_core.integrations.ranks.startup import rank_run
from moro_core.integrations.run import READ_ONCE
from moro_core.integrations.script import Loss, Script, Stateful
from moro_core.integrations.startup import script_run
from moro_core.integrations.state import ScriptState

B = TypeVar("B")
_NONE_LEFT = object()


@dataclass(frozen=True)
class TrainedStep:
    """A step that has been applied. After a rollback, the same numbers come again."""

    step: int  # from 1
    epoch: int  # from 0
    loss: float | None  # None if it had nothing to train on
    ends_epoch: bool  # never, for a loader without a length


def healed_steps(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loader: Iterable[B],
    loss_of: Callable[[B], Tensor],
    *,
    run_dir: str | os.PathLike[str],
    epochs: int = 1,
    max_steps: int | None = None,
    max_grad_norm: float = 0.0,
    scaler: torch.amp.GradScaler | None = None,
    also: Sequence[Stateful] = (),
    resume: bool | None = None,
    **options: Unpack[HealingOptions],
) -> Iterator[TrainedStep]:
    """Train on each batch of `loader`, with healing, and yield after each update.

    This clears the gradients, calls `loss_of`, runs the backward pass and steps the optimizer. Whatever the body of
    the loop changes, such as a scheduler, belongs in `also`, so that it is saved and rolled back too. `max_steps`
    overrides `epochs`. By default, an unfinished run of the same model is resumed.
    """
    checked, feed = Options(options, "healed_steps"), _Feed(loader)
    if (total_steps := max_steps or epochs * feed.length) < 1:
        raise ValueError("healed_steps() has no step to take. A loader without a length needs max_steps.")
    if odd := [each for each in also if not hasattr(each, "load_state_dict")]:
        raise TypeError(f"healed_steps(): {type(odd[0]).__name__} in `also` has no state_dict and load_state_dict.")

    if type(optimizer).__name__ == "AcceleratedOptimizer":  # moro steps the optimizer and the scaler itself
        vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that the wrapper has never stepped
        optimizer, scaler = vars(optimizer)["optimizer"], scaler or vars(optimizer)["scaler"]
    reshard(model)
    obstacle = obstacle_in_a_loop(model, optimizer, total_steps) if world_size() > 1 or is_sharded(model) else ""
    ddp = None if obstacle else wrapper_in(model)

    def run(batch: B, backward: Backward) -> Tensor:
        with without_communication(ddp):
            backward(loss := loss_of(batch))
        return loss

    makes_batches = getattr(loader, "batch_sampler", None) is not None
    generators = [getattr(each, "generator", None) for each in (loader, getattr(loader, "sampler", None))]
    generators.append(getattr(loader, "synchronized_generator", None))  # accelerate's
    script = Script(
        Path(run_dir),
        ddp.module if ddp and model is ddp and world_size() > 1 else model,
        optimizer,
        total_steps,
        feed.length,
        samples=_length_of(getattr(loader, "dataset", None)) if makes_batches else 0,
        batch_size=getattr(loader, "batch_size", None) or 1,
        dataset=getattr(loader, "dataset", loader),
        loss_function=loss_of,
        also=also,
        scaler=scaler,
        max_grad_norm=max_grad_norm,
        autocast="fp16" if scaler and scaler.is_enabled() else "",
        mathematics={"the batches of an epoch": feed.length},
        is_compiled=is_compiled(model),
        ddp=ddp,
        ranks=world_size(),
        other_models=[each for each in also if isinstance(each, nn.Module)],
        parts={"data": feed, **{f"{type(each).__name__} {place}": each for place, each in enumerate(also)}},
        generators=list(filter(None, generators)),
    )
    if obstacle:
        return _monitored(script, checked, feed, Loss(run), obstacle)
    return _healed(script, checked, feed, Loss(run), resume)


def _healed(script: Script, options: Options, feed: "_Feed", loss: Loss, resume: bool | None) -> Iterator[TrainedStep]:
    with (rank_run if script.is_distributed else script_run)(script, options, resume) as run:
        while True:
            run.between_steps()
            run.state.take_was_restored()  # the feed has gone back with it
            if not run.is_at_its_end:
                if (proposal := run.propose([feed.next(run.randomness)], loss)) and (report := run.apply(proposal)):
                    feed.note_applied()
                    yield TrainedStep(report.step, feed.epoch, report.loss, feed.ends_epoch)
            elif run.finish():
                return


def _monitored(script: Script, options: Options, feed: "_Feed", loss_of: Loss, obstacle: str) -> Iterator[TrainedStep]:
    with ExitStack() as held:
        is_first, randomness = torch.distributed.get_rank() == 0, Randomness(script.device)
        monitor = held.enter_context(monitored(script, options, obstacle)) if is_first else None
        state, is_text = ScriptState(script, {}, held), is_a_language_model(script.model)
        steps_of_all = torch.tensor(script.total_steps, device=script.device)  # a rank's loader may end early
        torch.distributed.all_reduce(steps_of_all, torch.distributed.ReduceOp.MIN)
        for step in range(1, script.total_steps + 1):
            batch, totals = feed.next(randomness), StepTotals()
            if monitor:
                monitor.begin_step()
            totals.count(batch, is_text=is_text)
            state.discard_gradients()
            totals.loss = loss = float(loss_of.run(batch, state.backward).detach())
            state.update(state.learning_rate, norm := state.unscaled_norm())
            if step <= steps_of_all:
                totals = totals.of_all_ranks(script.device)
            if monitor:
                monitor.report(step, totals, state.learning_rate, norm, world_size())
            yield TrainedStep(step, feed.epoch, loss, feed.ends_epoch)


class _Feed:
    """The loader's batches, epoch after epoch. It goes back by going through an epoch again."""

    def __init__(self, loader: Iterable[Any]) -> None:
        if isinstance(loader, Iterator):
            raise TypeError(
                "healed_steps() needs a loader that can start again, such as a DataLoader: not an iterator."
            )
        self._loader, self.length = loader, _length_of(loader)
        self._batches: Iterator[Any] | None = None
        self.epoch = self._taken = 0
        self._applied = (0, 0)

    @property
    def ends_epoch(self) -> bool:
        return self._taken == self.length

    def next(self, randomness: Randomness) -> Any:
        if self._batches is None and self._taken and not self.ends_epoch:
            with randomness.replaying_the_epoch():
                self._batches = self._open()
                for _ in islice(self._batches, self._taken):
                    pass
        batch = _NONE_LEFT if self._batches is None or self.ends_epoch else next(self._batches, _NONE_LEFT)
        if batch is _NONE_LEFT:
            self.epoch, self._taken = self.epoch + bool(self._taken), 0
            randomness.begin_step(opens_an_epoch=True)
            self._batches = self._open()
            if (batch := next(self._batches, _NONE_LEFT)) is _NONE_LEFT:
                raise BadInput(f"The loader gives no batch. {READ_ONCE}")
        self._taken += 1
        return batch

    def note_applied(self) -> None:
        self._applied = (self.epoch, self._taken)

    def state_dict(self) -> tuple[int, int]:
        return self._applied

    def load_state_dict(self, state: tuple[int, int]) -> None:
        self.epoch, self._taken = self._applied = state
        self._batches = None

    def _open(self) -> Iterator[Any]:
        is_prepared = hasattr(self._loader, "gradient_state")  # by accelerate, whose loader counts the epochs itself
        owner = self._loader if is_prepared else getattr(self._loader, "sampler", None)
        if set_epoch := getattr(owner, "set_epoch", None):
            set_epoch(self.epoch)
        return iter(self._loader)


def _length_of(collection: object) -> int:
    with suppress(TypeError):  # a DataLoader on a stream
        return len(collection) if isinstance(collection, Sized) else 0
    return 0
