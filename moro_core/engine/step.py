"""One step as a transaction: it is applied once and whole, or not at all.

`propose` computes the gradient and changes no weight. Only `update` does, once the step has been judged.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from heapq import nlargest
from typing import Any, Protocol, runtime_checkable

from moro_core.config.settings import Settings
from moro_core.device.memory import Memory
from moro_core.engine.attempt import Poll
from moro_core.engine.audit import Auditor
from moro_core.engine.collective import Collective, Compute, StepResult, Work
from moro_core.engine.drills import Drills
from moro_core.engine.oom import RetryOnOom
from moro_core.engine.state import TrainState
from moro_core.engine.task import Evaluating, NeedingAStepMean
from moro_core.run import events
from moro_core.run.faults import Diverged, Halt, OutOfMemory
from moro_core.run.journal import Journal
from moro_core.run.rewards import figures_of, target_tokens_of
from moro_core.run.rungs import recompute_of, rung_of
from moro_core.text import first_line

_SAMPLES_OF_A_FAULT = 16


@runtime_checkable
class RunningAside(Protocol):
    """A `Collective` whose leader cannot run every sample alone, as when each worker has a loader of its own."""

    @property
    def runs_single_samples(self) -> bool:
        """Whether a sample can be run without the rest of its batch."""

    def run_aside(self, work: Work, compute: Compute) -> StepResult:
        """Evaluate some samples at any point of a step, with the weights that the leader is trying out."""


@dataclass(frozen=True)
class Proposal:
    """A step that is computed but not yet applied. Its loss is finite, and its gradient lies on the weights."""

    step: int
    result: StepResult
    grad_norm: float
    peak_mb: float
    spike: Diverged | None = None  # set if its loss calls for a check of the weights

    def later_by(self, seconds: float) -> "Proposal":
        """Return the same step, with `seconds` taken off the time that it will report."""
        return replace(self, result=replace(self.result, began=self.result.began + seconds))


class Evaluation:
    """The losses of some samples."""

    def __init__(self, results: Sequence[StepResult]) -> None:
        self.touched = [entry for result in results for entry in result.touched]
        self.rewards = [sample for result in results for sample in result.totals.rewards]
        self._losses, self._targets = defaultdict[int, float](float), Counter[int]()
        for sample, loss, target_tokens in (row for result in results for row in result.totals.by_row):
            self._losses[sample] += loss
            self._targets[sample] += target_tokens
        self.target_tokens, self.loss = self._targets.total(), self.loss_of(list(self._losses))

    def loss_of(self, samples: Sequence[int]) -> float | None:
        """Return the mean over the target tokens of `samples`, or None if they have none."""
        target_tokens = sum(self._targets[sample] for sample in samples)
        return sum(self._losses[sample] for sample in samples) / target_tokens if target_tokens else None

    def by_sample(self, task: Evaluating[Any]) -> list[events.SampleLoss]:
        """Return the loss and the place of each sample that has a target token."""
        losses = []
        for sample, target_tokens in (+self._targets).items():
            (origin, _, own_count), loss = task.describe(sample), self._losses[sample] / target_tokens
            losses.append(
                events.SampleLoss(
                    file=origin.file,
                    line=origin.line,
                    row=origin.row,
                    loss=loss if math.isfinite(loss) else None,
                    target_tokens=own_count or target_tokens,
                    sample=sample,
                )
            )
        return losses


@dataclass(kw_only=True)
class HealedStep:
    """Computes, judges and applies steps, with the work shared among the workers of a `Collective`."""

    state: TrainState
    collective: Collective
    retry: RetryOnOom[Any]
    auditor: Auditor
    drills: Drills
    memory: Memory
    poll: Poll
    settings: Settings
    journal: Journal

    @property
    def runs_single_samples(self) -> bool:
        """Whether a sample can be run without the rest of its batch, and so be blamed."""
        return not isinstance(self.collective, RunningAside) or self.collective.runs_single_samples

    def propose(self, step: int, samples: Sequence[int]) -> Proposal | Diverged | OutOfMemory | None:
        """Compute a step and judge it, without changing a weight. Only a `Proposal` leaves a gradient behind.

        `OutOfMemory` is a failure after the backward pass. None is a corrupted result, and the step has to run again.
        """
        self.drills.strike_the_process(step)
        outcome: Proposal | Diverged | OutOfMemory | None = None
        try:
            if computed := self._confirmed_gradient(step, samples):
                outcome = self._judge(step, *computed)
        except Exception as error:
            outcome = as_oom(error, self.memory)
        finally:
            if not isinstance(outcome, Proposal):
                self.state.discard_gradients()
        return outcome

    def update(self, proposal: Proposal, learning_rate: float) -> OutOfMemory | None:
        """Apply a proposal to the weights. After an OOM, the state is dirty if the update was half done."""
        return update(self.state, proposal, learning_rate, self.memory)

    def accept(self, proposal: Proposal, learning_rate: float) -> events.Step:
        """Add a step that has been applied to the history of the loss, and return the event that reports it."""
        result, totals = proposal.result, proposal.result.totals
        if totals.loss is not None:
            self.state.note_loss(totals.loss, proposal.grad_norm)
        return events.Step(
            step=proposal.step,
            loss=totals.loss,
            lr=learning_rate,
            grad_norm=proposal.grad_norm,
            tokens=totals.tokens,
            target_tokens=target_tokens_of(totals.rewards) or totals.target_tokens,
            seconds=round(time.monotonic() - result.began, 6),
            memory_mb=round(max(proposal.peak_mb, self.memory.peak_mb()), 1),
            cache_mb=round(self.memory.cache_mb(), 1),
            world_size=self.collective.world_size,
            ema=self.state.history.ema,
            micro_batch=result.plan.micro_batch_size,
            recompute=recompute_of(result.plan.checkpointing),
            rung=rung_of(result.plan.checkpointing),
            **figures_of(totals.rewards),
        )

    def gradient(self, step: int, samples: Sequence[int]) -> tuple[StepResult, float]:
        """Compute the gradient of some samples, and return the result and the gradient's norm."""
        scaler_before = self.state.scaler_state()
        while True:
            result = self._run(Work(step, samples, training=True), self._on_all_workers)
            grad_norm = self.state.gradient_norm()
            if math.isfinite(grad_norm):
                return result, grad_norm
            # An overflow in fp16 is no fault: the scaler has halved its scale, and the same step runs again.
            if not (math.isfinite(result.totals.summed_loss) and self.state.can_scale_down):
                self.state.load_scaler_state(scaler_before)
                return result, grad_norm

    def evaluate(self, step: int, samples: Sequence[int]) -> Evaluation:
        """Return the losses of many samples. They go a batch at a time, so that an OOM repeats only one batch."""
        size = self.settings.training.effective_batch
        batches = (Work(step, samples[at : at + size], training=False) for at in range(0, len(samples), size))
        return Evaluation([self._run(batch, self._on_all_workers) for batch in batches])

    def evaluate_aside(self, step: int, samples: Sequence[int]) -> Evaluation:
        """Return the losses of a few samples at any point of a step, and leave its gradient as it is."""
        work = Work(step, samples, training=False)
        # The other workers lack weights that are being tried out, and one that joined now would lack the gradient.
        is_alone = self.state.is_dirty or bool(self.state.gradients())
        alone = partial(self.retry.run, poll=self.poll)
        compute: Compute = alone if is_alone else self._on_all_workers
        if isinstance(self.collective, RunningAside):
            compute = partial(self.collective.run_aside, compute=alone)
        with self.state.gradients_set_aside():
            return Evaluation([self._run(work, compute)])

    def _run(self, work: Work, compute: Compute) -> StepResult:
        """Do some work, after measuring its step mean if the task has one."""
        task = self.retry.task
        if not isinstance(task, NeedingAStepMean) or not (samples := task.samples_for_the_step_mean(work.samples)):
            return compute(work)
        first = compute(Work(work.step, samples, training=False))
        seconds = time.monotonic() - first.began
        result = compute(replace(work, step_mean=first.totals.loss or 0.0))
        return replace(result, began=result.began - seconds, touched=[*first.touched, *result.touched])

    def _on_all_workers(self, work: Work) -> StepResult:
        def poll() -> None:
            self.poll()
            self.collective.poll()

        return self.collective.run(work, partial(self.retry.run, poll=poll))

    def _confirmed_gradient(self, step: int, samples: Sequence[int]) -> tuple[StepResult, float] | None:
        """Compute a suspect step again, so that failing hardware is not blamed on the learning rate or the data."""
        scaler_before = self.state.scaler_state()
        computed = [self.gradient(step, samples)]

        def again() -> float:
            self.state.load_scaler_state(scaler_before)
            computed.append(self.gradient(step, samples))
            return computed[-1][0].totals.summed_loss

        result, grad_norm = computed[0]
        loss = result.totals.loss
        is_suspect = loss is not None and self.state.history.judge(loss, grad_norm, self.settings.healing)
        if is_suspect and self.settings.health.audit_share and not result.plan.clamps:
            mismatch = self.auditor.confirm(result.totals.summed_loss, again)
            plans = [(each.plan, each.other_plans) for each, _ in computed]
            if mismatch and plans.count(plans[0]) == len(plans):  # another split would draw other dropout
                self.state.load_scaler_state(scaler_before)
                self.auditor.discard_attempt(step, mismatch, is_ours=not result.other_plans)
                return None
        return computed[-1]

    def _judge(self, step: int, result: StepResult, grad_norm: float) -> Proposal | Diverged:
        fault, healing = None, self.settings.healing
        if result.totals.loss is not None:
            fault = self._drill(step) or self.state.history.judge(result.totals.loss, grad_norm, healing)
        if fault and fault.kind == "spike" and not healing.enabled:
            drill = " (injected)" if fault.injected else ""
            self.journal.warn(f"Step {step}: {fault.message}. Healing is off, so it is trained{drill}")
            fault = None
        if fault:
            fault = replace(fault, samples=self._hardest_of(result))
        if fault and (fault.kind == "nan" or fault.injected):
            return fault
        return Proposal(step, result, grad_norm, self.memory.peak_mb(), spike=fault)

    def _hardest_of(self, result: StepResult) -> list[events.SampleLoss]:
        losses = Evaluation([result]).by_sample(self.retry.task)
        return nlargest(_SAMPLES_OF_A_FAULT, losses, key=lambda each: math.inf if each.loss is None else each.loss)

    def _drill(self, step: int) -> Diverged | None:
        """Have a false loss judged, if a drill is due."""
        history, healing = self.state.history, self.settings.healing
        for kind, false_loss in (("nan", math.nan), ("spike", 2 * history.spike_limit(healing) + 1)):
            if self.drills.fire(kind, step) and (fault := history.judge(false_loss, 0.0, healing)):
                return replace(fault, injected=True)
        return None


def update(state: TrainState, proposal: Proposal, learning_rate: float, memory: Memory) -> OutOfMemory | None:
    """Apply a proposal to one worker's weights, and return the fault if that runs out of memory."""
    try:
        if proposal.result.totals.loss is not None:
            state.update(learning_rate, proposal.grad_norm)
    except Exception as error:
        return as_oom(error, memory)
    finally:
        state.discard_gradients()
    return None


def as_oom(error: Exception, memory: Memory) -> OutOfMemory:
    """Return the fault for an OOM after the backward pass, and raise any other error again."""
    if isinstance(error, Halt) or not memory.ran_out(error):
        raise error
    return OutOfMemory("optimizer", first_line(error))


def replay_update(report: events.Step, state: TrainState) -> None:
    """Apply the gradient on the weights as the worker that wrote `report` has applied the same one."""
    if report.loss is not None:
        state.gradient_norm()
        state.update(report.lr, report.grad_norm)
        state.note_loss(report.loss, report.grad_norm)
    state.discard_gradients()
