"""Climbing levels 1 to 4 of the ladder until a batch fits in memory."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic

from moro_core.healing.climb import Clamp, Climb, Remedy, Split, SwitchCheckpointing, TryAgain
from moro_core.healing.ladder import Ladder, Limits, Plan, lethal_shapes
from moro_core.run import events
from moro_core.run.faults import DoesNotFit, Halt, NeedsRestart, OutOfMemory
from moro_core.text import duration
from moro_core.training.attempt import Attempts
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import Batch, R, Totals

_WORTH_A_RETRY_MB = 64


@dataclass(frozen=True)
class Fitted:
    totals: Totals
    plan: Plan
    touched: list[events.SampleTouched]
    began: float  # the attempt that fitted, on the monotonic clock
    others: tuple[int, ...] = ()  # a checksum of each other worker's plan


class Fitter(Generic[R]):
    def __init__(self, attempts: Attempts[R], surroundings: Surroundings) -> None:
        self._attempts, self._workload, self._learner = attempts, attempts.workload, attempts.learner
        self._around, self._memory, self._journal = surroundings, surroundings.budget.memory, surroundings.journal
        kills, learning = self._journal.state.memory_kills, self._learner is not None
        modes = [mode for mode in self._workload.checkpointing_modes if mode != "offload" or not kills]  # it takes RAM
        workload = self._workload
        modes = modes if learning else modes[:1]
        lethal = lethal_shapes([kill.piece for kill in kills if kill.piece], learning, modes[0])
        self._ladder = Ladder(modes, workload.layers, lethal)
        self.capacity, self._rows_of_a_step = self._ladder.capacity, 0
        self._loaded_mb = self._memory.used_mb() - (self._learner.lazy_state_mb if self._learner else 0)

    @property
    def _resting_mb(self) -> float:
        return self._loaded_mb + (self._learner.gradients_mb + self._learner.lazy_state_mb if self._learner else 0)

    def fit(self, step: int, samples: Sequence[int]) -> Fitted:
        self._note_budget()
        batch = self._batch(step, samples, {})
        lengths = {row.index: len(row) for row in batch.rows}
        if clamps := self._ladder.lethal_clamps(lengths, self._limits):
            batch = self._batch(step, samples, clamps)
        for sample, length in clamps.items():
            self._record(step, 4, self._clamped(sample, lengths[sample], length))
        climb = Climb(self._ladder, [len(row) for row in batch.rows], self._limits, clamps)
        self._report_foresight(step, climb.plan)
        while True:
            began, room_mb = time.monotonic(), self._memory.room_mb()
            outcome = self._attempts.run(step, batch.rows, climb.plan)
            if isinstance(outcome, Totals):
                climb.note_success(self._memory.peak_mb() - self._memory.cache_mb() - self._resting_mb)
                return Fitted(outcome, climb.plan, batch.touched, began)
            if isinstance(self._heal(step, outcome, climb, room_mb), Clamp):
                batch = self._batch(step, samples, climb.plan.clamps)
                climb.start_from_the_bottom([len(row) for row in batch.rows], self._limits)

    def _batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[R]:
        batch, training = self._workload.batch(step, samples, clamps), self._around.settings.training
        self._rows_of_a_step = max(training.effective_batch, len(samples))  # a script's rows may hold several samples
        size = max([training.batch_size, *batch.planner.sizes]) if batch.planner else training.batch_size
        planner = batch.planner or self._workload.planner
        self._limits = Limits(size, planner, self._workload.clamp_length, self._workload.can_apply)
        return batch

    def _report_foresight(self, step: int, plan: Plan) -> None:
        def record(level: int, how: str, **details: Any) -> None:
            self._record(step, level, f"Step {step} is long, and starts with {how}", foreseen=True, **details)

        if not self._learner or not plan.micro_batches:
            return
        ladder, largest = self._ladder, plan.largest
        if plan.micro_batch_size < self._limits.batch_size:
            record(
                2, f"micro-batch {plan.micro_batch_size}", micro_batch=(self._limits.batch_size, plan.micro_batch_size)
            )
        if largest.checkpointing != ladder.modes[0]:
            how = "offloading" if largest.checkpointing == "offload" else "checkpointing"
            record(3, f"activation {how} in {largest.layers} of {ladder.layers} layers", layers=largest.layers)

    def _heal(self, step: int, fault: OutOfMemory, climb: Climb, room_before_mb: float) -> Remedy:
        peak_mb = self._memory.peak_mb()
        if self._learner:
            self._learner.discard_gradients()  # half accumulated: the whole step starts again
        flush_or_halt(step, fault, self._around)
        self._note_budget()
        remedy = climb.remedy(fault, flush_could_help=self._memory.room_mb() - room_before_mb >= _WORTH_A_RETRY_MB)
        if remedy is None:
            even = f", even {fault.length} tokens at a time" * (fault.rows == 1 and fault.length > 1)
            raise DoesNotFit(
                f"Step {step} does not fit in {self._memory.budget.explain()}{even}. "
                f"Free some memory, {self._around.memory_advice}, or train a smaller model.",
                weights_intact=True,
            )
        self._carry_out(step, remedy, fault, peak_mb)
        self._journal.emit(events.Retry(step=step))
        return remedy

    def _carry_out(self, step: int, remedy: Remedy, fault: OutOfMemory, peak_mb: float) -> None:
        record = partial(self._record, step, injected=fault.injected)
        match remedy:
            case Split(old, new):
                before, after = (math.ceil(self._rows_of_a_step / n) for n in (old, new))
                record(2, f"Micro-batch {old} -> {new}, Accum {before} -> {after}", micro_batch=(old, new))
            case SwitchCheckpointing(mode):
                what = "Activation checkpointing on" if mode == "on" else "Checkpointed activations offloaded to RAM"
                record(3, f"{what} (Peak was {peak_mb:,.0f}MB)", peak_mb=round(peak_mb, 1))
            case Clamp(sample, length):
                record(4, self._clamped(sample, fault.length, length))
            case TryAgain(seconds) if seconds:
                next_move = "clamping" if self._workload.clamp_length else "trying again"
                self._journal.inform(f"Waiting {duration(seconds)} before {next_move}, in case the shortage passes")
                self._wait(seconds)

    def _record(self, step: int, level: int, message: str, **details: Any) -> None:
        message += "" if self._learner else " (evaluation only)"
        self._journal.emit(events.Heal(step=step, level=level, message=message, **details))

    def _clamped(self, sample: int, old: int, new: int) -> str:
        where, mode = self._workload.origin(sample).brief, self._around.settings.healing.clamp
        return f"Clamped {where}: {old:,} -> {new:,} tokens ({mode})"

    def _wait(self, seconds: float) -> None:
        """Ends early when memory comes free."""
        deadline, enough_mb = time.monotonic() + seconds, self._memory.budget.usable_mb * 1.05 + _WORTH_A_RETRY_MB
        while time.monotonic() < deadline and self._memory.budget.usable_mb < enough_mb:
            time.sleep(0.1)
            self._around.pulse()
            self._note_budget()

    def _note_budget(self) -> None:
        self._around.budget.refresh()
        budget, heals = self._memory.budget, self._around.settings.healing.enabled
        room_mb = budget.usable_mb - self._resting_mb if heals else math.inf
        self._ladder.note_budget(budget.usable_mb, budget.allowed_mb, room_mb)


def flush_or_halt(step: int, fault: OutOfMemory, around: Surroundings) -> None:
    """Level 1, which follows every failure."""
    memory, journal, injected = around.budget.memory, around.journal, fault.injected
    file, line, row = fault.origin or (None, None, None)
    journal.emit(
        events.Oom(
            step=step,
            phase=fault.phase,
            rows=fault.rows,
            length=fault.length,
            file=file,
            line=line,
            row=row,
            message=fault.message,
            injected=injected,
        )
    )
    if not around.settings.healing.enabled and memory.answers():
        raise Halt(
            f"Step {step} ran out of memory, and healing is off. Pass --auto-heal, or lower training.batch_size.",
            weights_intact=True,
        )
    if memory.label == "RAM":
        around.finish_saves()
    try:
        freed_mb = memory.flush()
    except RuntimeError as error:  # emptying the cache can fail too
        if not memory.ran_out(error):
            raise
        freed_mb = 0.0
    if not memory.answers():
        raise NeedsRestart(f"{memory.name} no longer answers after: {fault.message.rstrip('.')}.")
    pool = {"cuda": "CUDA memory pool", "mps": "MPS memory pool"}.get(memory.device.type, "the heap")
    message = f"Flushed {pool} (Freed {freed_mb:,.0f}MB)"
    journal.emit(events.Heal(step=step, level=1, message=message, freed_mb=round(freed_mb, 1), injected=injected))
