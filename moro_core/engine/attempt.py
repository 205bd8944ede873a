"""One attempt at a step: each micro-batch of a plan goes through the model, until all have or memory runs out."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, cast

import torch
from torch import Tensor

from moro_core.device.memory import Memory
from moro_core.engine.audit import Auditor, Mismatch
from moro_core.engine.collective import Totals
from moro_core.engine.drills import Drills
from moro_core.engine.state import TrainState
from moro_core.engine.task import ActivationCheckpointing, ComputedPrefix, Evaluating, Losses, R, SharingPrefixes, Task
from moro_core.healing.ladder import MicroBatch, Plan
from moro_core.healing.prefixes import Prefix
from moro_core.run import events
from moro_core.run.faults import GradientAbandoned, Halt, OutOfMemory
from moro_core.run.heartbeat import Heartbeat
from moro_core.run.rungs import recompute_of, rung_of
from moro_core.text import first_line

Poll = Callable[[], None]
"""Gives a sign of life, and raises if the work has to stop."""


@dataclass
class Attempt(Generic[R]):
    """One pass over a plan's micro-batches. With a `state` it accumulates their gradient, and else it evaluates."""

    step: int
    task: Evaluating[R]  # with a state, a whole `Task`
    checkpointing: ActivationCheckpointing
    memory: Memory
    heartbeat: Heartbeat
    poll: Poll
    worker: int = 0
    state: TrainState | None = None
    auditor: Auditor | None = None
    drills: Drills | None = None
    _phase: events.Phase = field(default="forward", init=False)
    _running: tuple[int, list[R]] | None = field(default=None, init=False)  # a position in the plan, and its rows
    _prefixes: dict[Prefix, ComputedPrefix[R]] = field(default_factory=dict, init=False)  # the shortest first

    def run(self, rows: Sequence[R], plan: Plan) -> Totals | OutOfMemory | Mismatch | None:
        """Return the rows' totals, or what has failed. None means that another worker has, and that all start again."""
        groups = [[rows[row] for row in micro_batch.rows] for micro_batch in plan.micro_batches]
        tokens, target_tokens = sum(map(len, rows)), sum(row.target_tokens for row in rows)
        if groups and self.drills and self.drills.fire("oom", self.step):
            widest = max(enumerate(groups), key=lambda pair: len(pair[1]))
            return replace(self._fault("fire drill", *widest), injected=True)
        self._running = (0, groups[0]) if groups else None
        try:
            losses = self._accumulate(plan.micro_batches, groups if target_tokens else [], target_tokens)
            if isinstance(losses, Mismatch):
                return losses
            by_row = _by_row(groups, losses)
            summed = [float(each.summed) for each in losses] if self.state else [loss for _, loss, _ in by_row]
            if self.state:
                self.state.end_gradient()
            return Totals(
                sum(summed), tokens, target_tokens, by_row, [each for part in losses for each in part.rewards]
            )
        except GradientAbandoned:
            return None
        except Exception as error:
            if isinstance(error, Halt) or not self._running or not self.memory.ran_out(error):
                raise
            return self._fault(first_line(error), *self._running)  # leaving this block frees the failed pass
        finally:
            self._prefixes.clear()
            self.heartbeat.running(None)

    def _accumulate(
        self, plan: Sequence[MicroBatch], groups: list[list[R]], target_tokens: int
    ) -> list[Losses] | Mismatch:
        def run(position: int, rows: list[R]) -> Losses:
            self._running = position, rows
            return self._run_micro_batch(plan, position, rows, target_tokens)

        def alone(position: int, rows: list[R]) -> float:
            self._start_afresh(target_tokens)
            return float(run(position, rows).summed)

        if groups:  # before the peak is reset, since a mode may send weights away
            self.checkpointing.switch(plan[0].checkpointing, plan[0].layers)
        if groups and self.auditor and not self.auditor.is_calibrated:
            with_the_shortest = min(range(len(groups)), key=lambda position: len(groups[position][-1]))
            self.auditor.calibrate(partial(alone, with_the_shortest, groups[with_the_shortest][-1:]))
        self._start_afresh(target_tokens)
        losses, began = [], time.monotonic()
        for position, rows in enumerate(groups):
            losses.append(run(position, rows))
            if self.auditor and position == 0:  # only now is the gradient that of a single micro-batch
                seconds = time.monotonic() - began
                if mismatch := self.auditor.spot_check(self.step, losses[0].summed, seconds, partial(alone, 0, rows)):
                    return mismatch
            self._finish_prefixes(but=plan[position + 1].prefixes if position + 1 < len(plan) else ())
        return losses

    def _start_afresh(self, target_tokens: int) -> None:
        if self.state:
            self.state.begin_gradient(target_tokens)
        self._prefixes.clear()
        self.task.begin_attempt(self.step, self.worker)
        self.memory.reset_peak()

    def _run_micro_batch(self, plan: Sequence[MicroBatch], position: int, rows: list[R], target_tokens: int) -> Losses:
        """Return the micro-batch's loss, without waiting for a GPU."""
        micro_batch = plan[position]
        self._phase = "forward" if self.state else "evaluation"
        self.poll()
        mode = micro_batch.checkpointing if micro_batch.layers == self.checkpointing.layers else "off"
        training, size = self.state is not None, (len(rows), len(rows[0]))
        shape = events.MicroBatchShape(*size, recompute_of(mode), training, micro_batch.tokens, rung_of(mode))
        self.heartbeat.running(shape)
        with torch.set_grad_enabled(training):
            for prefix in micro_batch.prefixes:
                if prefix not in self._prefixes:
                    self._compute_prefix(prefix, rows[0], plan)
                rows = [self._prefixes[prefix].followed_by(row) for row in rows]
            self.checkpointing.switch(micro_batch.checkpointing, micro_batch.layers)
            if self.state:
                backward = partial(self._backward, self.state)
                losses = cast("Task[R]", self.task).forward_backward(rows, target_tokens, backward)
            else:
                losses = self.task.evaluate(rows)
        self.memory.check()
        return losses._replace(summed=losses.summed.detach())

    def _compute_prefix(self, prefix: Prefix, row: R, plan: Sequence[MicroBatch]) -> None:
        """Run a prefix, checkpointed as the largest of its micro-batches is, since its activations stay meanwhile."""
        assert isinstance(self.task, SharingPrefixes)
        largest = max((each for each in plan if prefix in each.prefixes), key=lambda each: each.tokens)
        self.checkpointing.switch(largest.checkpointing, largest.layers)
        self._prefixes[prefix] = self.task.compute_prefix(row, prefix.length, training=self.state is not None)

    def _finish_prefixes(self, but: Sequence[Prefix]) -> None:
        for prefix in reversed([each for each in self._prefixes if each not in but]):
            self._prefixes.pop(prefix).backward()
            self.memory.check()

    def _backward(self, state: TrainState, loss: Tensor) -> None:
        self._phase = "backward"
        state.backward(loss)

    def _fault(self, message: str, position: int, rows: list[R]) -> OutOfMemory:
        longest = rows[0]
        alone, origin = longest.index if len(rows) == 1 else None, self.task.describe(longest.index).origin
        return OutOfMemory(self._phase, message, len(rows), len(longest), alone, origin=origin, position=position)


def _by_row(groups: Sequence[Sequence[R]], losses: Sequence[Losses]) -> list[tuple[int, float, int]]:
    """Return each row's sample, summed loss and target tokens, or nothing if the task cannot tell rows apart."""
    if not (known := [each.by_row for each in losses if each.by_row is not None]):
        return []
    in_order = zip((row for group in groups for row in group), torch.cat(known).tolist(), strict=True)
    return [(row.index, loss, row.target_tokens) for row, loss in in_order]
