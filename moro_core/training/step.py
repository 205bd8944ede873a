"""The one healed step. It is a transaction: applied once and whole, or not at all."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

from moro_core.healing.detector import Detector
from moro_core.run import events
from moro_core.run.faults import Diverged, GaveUp, Halt, OutOfMemory
from moro_core.text import first_line
from moro_core.training.attempt import Attempts
from moro_core.training.audit import Auditor, Mismatch
from moro_core.training.fitting import Fitted, Fitter
from moro_core.training.learner import Learner
from moro_core.training.peers import Alone, Peers, Task
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import R, Workload


@dataclass(frozen=True)
class Proposal:
    """A step whose loss and gradient are finite. Its gradient lies on the weights."""

    step: int
    fitted: Fitted
    grad_norm: float
    peak_mb: float
    spike: Diverged | None = None  # if its loss calls for a check of the weights

    def later_by(self, seconds: float) -> "Proposal":
        """Return the same step, with `seconds` taken off the time that it will report."""
        return replace(self, fitted=replace(self.fitted, began=self.fitted.began + seconds))


class Evaluation:
    """The losses of some samples."""

    def __init__(self, parts: Sequence[Fitted]) -> None:
        self.touched = [entry for part in parts for entry in part.touched]
        self._losses, self._targets = defaultdict[int, float](float), Counter[int]()
        for sample, loss, target_tokens in (row for part in parts for row in part.totals.by_row):
            self._losses[sample] += loss
            self._targets[sample] += target_tokens
        self.target_tokens, self.loss = self._targets.total(), self.loss_of(list(self._losses))

    def loss_of(self, samples: Sequence[int]) -> float | None:
        """Return the mean over the target tokens of `samples`, or None if they have none."""
        target_tokens = sum(self._targets[sample] for sample in samples)
        return sum(self._losses[sample] for sample in samples) / target_tokens if target_tokens else None


class HealedStep(Generic[R]):
    def __init__(self, workload: Workload[R], learner: Learner, detector: Detector, surroundings: Surroundings) -> None:
        self._workload, self._learner, self._detector, self._around = workload, learner, detector, surroundings
        self.peers: Peers = Alone()
        self._memory = surroundings.budget.memory
        self._auditor, self._mismatches = Auditor(learner, surroundings), 0
        self._training = Fitter(Attempts(workload, learner, self._auditor, surroundings), surroundings)
        self._evaluating = Fitter(Attempts(workload, None, None, surroundings), surroundings)

    def measured_capacity(self) -> dict[str, tuple[float, float]]:
        return {self._conditions: self._training.capacity.measured}

    def recall_capacity(self, saved: Mapping[str, tuple[float, float]]) -> None:
        self._training.capacity.restore(saved.get(self._conditions, (0.0, 0.0)))

    @property
    def _conditions(self) -> str:
        """What the memory of a token depends on, and a resumed run may change."""
        training = self._around.settings.training
        return f"{self._memory.name}; fast paths {training.fast_paths}; recompute {training.gradient_checkpointing}"

    def propose(self, step: int, samples: Sequence[int]) -> Proposal | Diverged | OutOfMemory:
        """No weight is changed. `OutOfMemory` is a failure after the backward pass."""
        self._around.drills.strike_the_process(step)
        outcome: Proposal | Diverged | OutOfMemory | None = None
        try:
            fitted, grad_norm = self._measure_and_confirm(step, samples)
            loss = fitted.totals.loss
            fault = None if loss is None else self._judge(step, loss, grad_norm)
            if fault and (fault.kind == "nan" or fault.injected):
                outcome = fault
            else:
                outcome = Proposal(step, fitted, grad_norm, self._memory.peak_mb(), spike=fault)
        except Exception as error:
            outcome = self.as_shortage(error)
        finally:
            if not isinstance(outcome, Proposal):
                self._learner.discard_gradients()
        return outcome

    def update(self, proposal: Proposal, rate: float) -> OutOfMemory | None:
        """The learner knows whether a failure has torn the weights."""
        try:
            if proposal.fitted.totals.loss is not None:
                self._learner.update(rate, proposal.grad_norm)
        except Exception as error:
            return self.as_shortage(error)
        finally:
            self._learner.discard_gradients()
        return None

    def accept(self, proposal: Proposal, rate: float) -> events.Step:
        """Once it has been applied."""
        if (loss := proposal.fitted.totals.loss) is not None:
            self._detector.accept(loss, proposal.grad_norm)
        report = self._report(proposal, rate)
        self._auditor.earn(report.seconds)
        return report

    def as_shortage(self, error: Exception) -> OutOfMemory:
        """Raises `error` if it is anything else."""
        if isinstance(error, Halt) or not self._memory.ran_out(error):
            raise error
        return OutOfMemory("optimizer", first_line(error))

    def follow(self, report: events.Step) -> None:
        """Apply the combined gradient, as the worker that leads has."""
        if report.loss is not None:
            self._learner.gradient_norm()
            self._learner.update(report.lr, report.grad_norm)
            self._detector.accept(report.loss, report.grad_norm)
        self._learner.discard_gradients()
        self._auditor.earn(report.seconds)

    def _measure_and_confirm(self, step: int, samples: Sequence[int]) -> tuple[Fitted, float]:
        """A suspect step is computed again, so that failing hardware is not blamed on the rate or the data."""
        scaler_before = self._learner.scaler_state

        def again() -> float:
            self._learner.scaler_state = scaler_before
            measured.append(self.measure(step, samples))
            return measured[-1][0].totals.summed_loss

        while True:
            measured = [self.measure(step, samples)]
            fitted, grad_norm = measured[0]
            is_suspect = fitted.totals.loss is not None and self._detector.judge(fitted.totals.loss, grad_norm)
            try:
                if is_suspect and self._around.settings.health.audit_share and not fitted.plan.clamps:
                    self._auditor.confirm(fitted.totals.summed_loss, again)
            except Mismatch as mismatch:
                plans = [(each.plan, each.others) for each, _ in measured]
                if plans.count(plans[0]) == len(plans):  # another split draws other dropout
                    self._learner.scaler_state = scaler_before
                    self._discard(step, mismatch, is_ours=not fitted.others)
                    continue
            return measured[-1]

    def _discard(self, step: int, mismatch: Mismatch, *, is_ours: bool = True) -> None:
        self._around.journal.emit(events.Corruption(step=step, message=str(mismatch), injected=mismatch.injected))
        self._mismatches += not mismatch.injected
        if self._mismatches > 1 and not is_ours:
            raise GaveUp("The workers have computed a wrong result twice. Run `moro doctor` on each machine.")
        if self._mismatches > 1:
            raise self._around.health.condemn(f"{self._memory.name} has computed a wrong result twice.")
        self._around.journal.emit(events.Retry(step=step))

    def measure(self, step: int, samples: Sequence[int]) -> tuple[Fitted, float]:
        """The loss and the norm of its gradient, with no weight changed."""
        scaler_before = self._learner.scaler_state
        while True:
            fitted = self.peers.fit(Task(step, samples, learning=True), self.fit_here)
            grad_norm = self._learner.gradient_norm()
            if math.isfinite(grad_norm):
                return fitted, grad_norm
            # An overflow in fp16 is no fault: the scaler has halved its scale, and the same step runs again.
            if not (math.isfinite(fitted.totals.summed_loss) and self._learner.can_scale_down):
                self._learner.scaler_state = scaler_before
                return fitted, grad_norm

    def fit_here(self, task: Task) -> Fitted:
        """Levels 1 to 4, which each worker climbs alone."""
        while True:
            try:
                return (self._training if task.learning else self._evaluating).fit(task.step, task.samples)
            except Mismatch as mismatch:
                self._discard(task.step, mismatch)

    def evaluate(self, step: int, samples: Sequence[int]) -> Evaluation:
        """A failure repeats one batch, not all of them."""
        size = self._around.settings.training.effective_batch
        tasks = (Task(step, samples[at : at + size], learning=False) for at in range(0, len(samples), size))
        return Evaluation([self.peers.fit(task, self.fit_here) for task in tasks])

    def measure_aside(self, step: int, samples: Sequence[int]) -> Evaluation:
        """Evaluate a few samples at any point of a step, and leave its gradient and its random state as they are."""
        task = Task(step, samples, learning=False)
        # The other workers lack weights that are being tried out, and one that joined now would lack the gradient.
        is_alone = self._learner.torn or bool(self._learner.gradients())
        with self._learner.gradients_set_aside(), self._workload.leaving_no_trace():
            return Evaluation([self.fit_here(task) if is_alone else self.peers.fit(task, self.fit_here)])

    def _judge(self, step: int, loss: float, grad_norm: float) -> Diverged | None:
        fault = self._drill(step) or self._detector.judge(loss, grad_norm)
        if fault and fault.kind == "spike" and not self._around.settings.healing.enabled:
            drill = " (injected)" * fault.injected
            self._around.journal.warn(f"Step {step}: {fault.message}. Healing is off, so it is trained{drill}")
            return None
        return fault

    def _drill(self, step: int) -> Diverged | None:
        """A drill shows the real detector a false loss."""
        for kind, false_loss in (("nan", math.nan), ("spike", 2 * self._detector.threshold + 1)):
            if self._around.drills.fire(kind, step) and (fault := self._detector.judge(false_loss, 0.0)):
                return replace(fault, injected=True)
        return None

    def _report(self, proposal: Proposal, rate: float) -> events.Step:
        fitted = proposal.fitted
        return events.Step(
            step=proposal.step,
            loss=fitted.totals.loss,
            lr=rate,
            grad_norm=proposal.grad_norm,
            tokens=fitted.totals.tokens,
            target_tokens=fitted.totals.target_tokens,
            seconds=round(time.monotonic() - fitted.began, 6),
            memory_mb=round(max(proposal.peak_mb, self._memory.peak_mb()), 1),
            cache_mb=round(self._memory.cache_mb(), 1),
            world_size=self.peers.world_size,
            ema=self._detector.history.ema,
            micro_batch=fitted.plan.micro_batch_size,
            recompute=fitted.plan.checkpointing,
        )
