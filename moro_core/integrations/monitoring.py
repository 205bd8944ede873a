"""Monitoring without healing, for a set-up in which one process cannot repeat a step by itself."""

import math
import statistics
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from moro_core.checkpoints.identity import Identity
from moro_core.checkpoints.tensors import are_finite
from moro_core.device.memory import Memory
from moro_core.healing.damage import NOT_FINITE_WEIGHTS
from moro_core.healing.spikes import LossHistory
from moro_core.integrations.batches import ScriptBatch, TextBatch
from moro_core.integrations.model import local_part
from moro_core.integrations.opening import opened
from moro_core.integrations.options import Options
from moro_core.integrations.script import Script
from moro_core.run import events
from moro_core.run.commands import Inbox
from moro_core.run.faults import Diverged
from moro_core.run.journal import Journal

_WINDOW = 15  # steps


@contextmanager
def monitored(script: Script, options: Options, obstacle: str) -> Iterator["Monitor"]:
    """Open a run that is only recorded, in one of its processes."""
    with opened(script, Identity({}, [], script.model_name), options, resumes=False) as (session, _, device):
        journal, memory = session.journal, device.guard.memory
        journal.warn(f"moro cannot heal {obstacle}. It only monitors this run, which takes no commands")
        journal.emit(
            events.Ready(
                step=script.first_step,
                total_steps=script.total_steps,
                steps_per_epoch=script.steps_per_epoch,
                samples=script.samples,
                validation_samples=0,
                clamp_length=0,
                trainable_parameters=sum(each.numel() for each in script.model.parameters() if each.requires_grad),
                precision=script.precision,
                resting_mb=round(memory.used_mb(), 1),
                lr_scale=1.0,
                certified=[],
                fingerprints={},
            )
        )
        with journal.heartbeat.opaque():
            monitor = Monitor(script, memory, journal, session.inbox, obstacle)
            try:
                yield monitor
            except GeneratorExit:  # the script has left its loop
                monitor.note_any_damage()
                raise
            monitor.note_any_damage()


@dataclass
class StepTotals:
    """The loss and the token counts of a step that is only monitored."""

    loss: float = 0.0
    tokens: int = 0
    target_tokens: int = 0

    def count(self, batch: Any, *, is_text: bool) -> None:
        """Add the tokens of a batch, counted as in a healed run."""
        samples = (TextBatch(batch) if is_text and TextBatch.can_read(batch) else ScriptBatch(batch)).samples
        self.tokens += sum(sample.end for sample in samples)
        self.target_tokens += sum(sample.target_tokens for sample in samples)

    def of_all_ranks(self, device: torch.device, ranks_per_batch: int = 1) -> "StepTotals":
        """Return the mean loss and the summed counts of all ranks, each of which has to call this."""
        if not (dist.is_available() and dist.is_initialized()):
            return self
        loss = torch.tensor(self.loss, device=device)
        counts = torch.tensor([self.tokens, self.target_tokens], device=device)
        dist.all_reduce(loss)
        dist.all_reduce(counts)
        return StepTotals(float(loss) / dist.get_world_size(), *(counts // ranks_per_batch).tolist())


class Monitor:
    """Records the steps that a script takes by itself."""

    def __init__(self, script: Script, memory: Memory, journal: Journal, inbox: Inbox, obstacle: str) -> None:
        self.journal, self._memory, self._inbox, self._obstacle = journal, memory, inbox, obstacle
        self._batch_size, self._history, self._began = script.batch_size, LossHistory(), time.monotonic()
        self._checkpoints_activations = bool(script.settings.get("training.gradient_checkpointing"))
        self._model, self._losses = script.model, array("d")

    def note_any_damage(self) -> None:
        """Judge the weights at the end. No row can be measured twice here, so only gross damage shows."""
        # Of a sharded weight, only this process's part can be read without a collective.
        parts = (local_part(each) for each in self._model.parameters() if each.requires_grad)
        if fault := damage_in(self._losses) if are_finite(parts) else NOT_FINITE_WEIGHTS:
            self.journal.emit(fault.at(self.journal.state.step))

    def begin_step(self) -> None:
        self._began = time.monotonic()
        self._memory.reset_peak()

    def report(self, step: int, totals: StepTotals, lr: float, grad_norm: float | None, world_size: int) -> None:
        """Record a step. `grad_norm` is None where the script has not measured it."""
        loss, no_grad_norm = totals.loss, None
        if grad_norm is None or not math.isfinite(grad_norm):
            grad_norm, no_grad_norm = 0.0, "unknown" if grad_norm is None else "not finite"
        self._losses.append(loss if math.isfinite(loss) else math.inf)
        if math.isfinite(loss):
            self._history = self._history.after(loss)
        else:
            self.journal.warn_once("The loss is not finite, and nothing is rolled back")
        self.journal.emit(
            events.Step(
                step=step,
                loss=loss if math.isfinite(loss) else None,
                lr=lr,
                grad_norm=grad_norm,
                no_grad_norm=no_grad_norm,
                tokens=totals.tokens,
                target_tokens=totals.target_tokens,
                seconds=round(time.monotonic() - self._began, 6),
                memory_mb=round(self._memory.peak_mb(), 1),
                world_size=world_size,
                ema=self._history.ema,
                micro_batch=self._batch_size,
                recompute="on" if self._checkpoints_activations else "off",
            )
        )
        self.journal.pulse()
        self._inbox.refuse_all(f"moro only monitors {self._obstacle}")


def damage_in(losses: Sequence[float]) -> Diverged | None:
    """Return the damage that a run's training losses show by themselves. Medians pass over a few hard steps."""
    if not losses:
        return None
    last_few = min(losses[-3:])
    if last_few == math.inf:
        return Diverged("nan", "the loss of the last steps is not finite", applied=True)
    medians = [statistics.median(losses[at : at + _WINDOW]) for at in range(0, max(1, len(losses) - _WINDOW), _WINDOW)]
    start, best, end = medians[0], min(medians), statistics.median(losses[-_WINDOW:])
    rises = (
        (best, end, max(start, best + max(abs(best), 1) / 2)),  # all that it had learned is lost
        (losses[0], end, losses[0] + max(2 * abs(losses[0]), 3)),  # it was ruined at once
        (end, last_few, end + max(2 * abs(end), 3)),  # or only just now
    )
    for before, after, limit in rises:
        if after > limit:
            loss = after if math.isfinite(after) else None
            return Diverged("spike", f"the loss rose from {before:.3g} to {after:.3g}", loss=loss, applied=True)
    return None
