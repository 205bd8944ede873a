"""Levels 1 to 4: retrying a step's micro-batches until they fit in memory.

`attempt.py` runs them once, and `healing/climb.py` chooses the remedy for each OOM. This module carries it out.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic

from moro_core.config.settings import AUTOMATIC_BATCH_SIZE, Settings
from moro_core.engine.attempt import Attempt, Poll
from moro_core.engine.audit import Auditor, Mismatch
from moro_core.engine.collective import StepResult, Totals, Work
from moro_core.engine.drills import Drills
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.state import TrainState
from moro_core.engine.task import ActivationCheckpointing, Batch, CheckingRungs, Evaluating, NeedingAStepMean, R
from moro_core.healing.climb import (
    Clamp,
    Climb,
    Remedy,
    Split,
    StopSharing,
    SwitchCheckpointing,
    TryAgain,
    WaitOutANeighbour,
)
from moro_core.healing.ladder import Ladder, Plan, lethal_shapes
from moro_core.run import events
from moro_core.run.faults import DoesNotFit, GaveUp, Halt, OutOfMemory
from moro_core.run.journal import Journal
from moro_core.run.rungs import EXACT_RUNGS, IN_WORDS, Mode, rung_of
from moro_core.text import duration

_WORTH_A_RETRY_MB = 64


@dataclass(kw_only=True)
class RetryOnOom(Generic[R]):
    """Does one worker's share of a step or of an evaluation, with as many remedies as it takes to fit.

    What the device holds when this is made counts as its memory at rest. Without a `state`, it can only evaluate.
    """

    task: Evaluating[R]  # with a state, a whole `Task`
    checkpointing: ActivationCheckpointing
    guard: MemoryGuard
    settings: Settings
    journal: Journal
    state: TrainState | None = None
    auditor: Auditor | None = None
    drills: Drills | None = None
    memory_kills: Sequence[events.Restart | events.WorkerLost] = ()  # of earlier processes, by the kernel
    waits_for_neighbours: bool = True  # for hours, which suits only work that the run cannot do without

    def __post_init__(self) -> None:
        self._memory, killed = self.guard.memory, [kill.piece for kill in self.memory_kills if kill.piece]
        modes, layers = self.checkpointing.modes, self.checkpointing.layers
        self.training_ladder = Ladder(modes, layers, lethal_shapes(killed, True, modes[0]), self._may_use)
        without_a_backward_pass = [modes[0], *(mode for mode in modes[1:] if mode not in ("on", "offload"))]
        lethal = lethal_shapes(killed, False, modes[0])
        self._evaluation_ladder = Ladder(without_a_backward_pass, layers, lethal, self._may_use)
        self._loaded_mb = self._memory.used_mb()
        self._optimizer_at_first_mb = self.state.lazy_optimizer_mb if self.state else 0.0

    def run(self, work: Work, poll: Poll) -> StepResult:
        """Attempt the work until one attempt succeeds. Raise `DoesNotFit` if no remedy is left."""
        if isinstance(self.task, NeedingAStepMean):
            self.task.use_step_mean(work.step_mean)
        batch, climb = self._first_plan(work)
        while True:
            began, room_mb = time.monotonic(), self._memory.room_mb()
            match outcome := self._attempt(work, poll).run(batch.rows, climb.plan):
                case Totals():
                    climb.note_success(self._memory.peak_mb() - self._memory.cache_mb() - self._resting_mb(work))
                    if work.training and self.auditor:
                        self.auditor.earn(time.monotonic() - began)
                    return StepResult(outcome, climb.plan, batch.touched, began)
                case OutOfMemory():
                    if isinstance(self._heal(work, outcome, climb, room_mb, poll), Clamp | WaitOutANeighbour):
                        batch = self.task.batch(work.step, work.samples, climb.plan.clamps)
                        climb.start_from_the_bottom([len(row) for row in batch.rows], batch.limits)
                case Mismatch() if self.auditor:
                    self.auditor.discard_attempt(work.step, outcome)

    def _attempt(self, work: Work, poll: Poll) -> Attempt[R]:
        heartbeat = self.journal.heartbeat
        attempt = Attempt(work.step, self.task, self.checkpointing, self._memory, heartbeat, poll, work.worker)
        if work.training:
            return replace(attempt, state=self.state, auditor=self.auditor, drills=self.drills)
        return attempt

    def _first_plan(self, work: Work) -> tuple[Batch[R], Climb]:
        """Read the batch, and plan it with the remedies that earlier steps have shown it to need."""
        self._note_budget(work)
        ladder, batch = self._ladder(work), self.task.batch(work.step, work.samples, {})
        lengths = {row.index: len(row) for row in sorted(batch.rows, key=len)}  # of its longest row
        if clamps := ladder.lethal_clamps(lengths, batch.limits):
            batch = self.task.batch(work.step, work.samples, clamps)
        for sample, length in clamps.items():
            self._record(work, 4, self._clamp_message(sample, lengths[sample], length))
        rows = [len(row) for row in batch.rows]
        climb = Climb(ladder, rows, batch.limits, clamps, waits_for_neighbours=self.waits_for_neighbours)
        if work.training and climb.plan.micro_batches:
            self._record_foreseen(work, climb.plan, batch.limits.batch_size)
        return batch, climb

    def _heal(self, work: Work, fault: OutOfMemory, climb: Climb, room_before_mb: float, poll: Poll) -> Remedy:
        peak_mb = self._memory.peak_mb()
        if work.training and self.state:
            self.state.discard_gradients()  # they are half accumulated, so the whole step starts again
        self.guard.flush_after(work.step, fault)
        self._note_budget(work)
        remedy = climb.remedy(fault, flush_could_help=self._memory.room_mb() - room_before_mb >= _WORTH_A_RETRY_MB)
        record = partial(self._record, work, injected=fault.injected)
        match remedy:
            case None:
                raise self._does_not_fit(work, fault)
            case Split(old, new):
                rows = max(self.settings.training.effective_batch, climb.rows)  # a sample may make several
                accumulation = f"Accum {math.ceil(rows / old)} -> {math.ceil(rows / new)}"
                record(2, f"Micro-batch {old} -> {new}, {accumulation}", micro_batch=(old, new))
            case SwitchCheckpointing(mode):
                what = "Activation checkpointing on" if mode == "on" else IN_WORDS[mode].capitalize()
                record(3, f"{what} (Peak was {peak_mb:,.0f}MB)", peak_mb=round(peak_mb, 1), rung=rung_of(mode))
            case StopSharing():
                self.journal.inform(f"Rows of {fault.length:,} tokens or more now run whole, without a shared prefix")
            case WaitOutANeighbour():
                self._wait_out_a_neighbour(work, fault.length, remedy, poll)
            case Clamp(sample, length):
                record(4, self._clamp_message(sample, fault.length, length))
            case TryAgain(seconds) if seconds:
                self._wait_for_memory(work, seconds, "clamping" if climb.limits.clamp_length else "trying again", poll)
        self.journal.emit(events.Retry(step=work.step))
        return remedy

    def _wait_for_memory(self, work: Work, seconds: float, next_move: str, poll: Poll) -> None:
        self.journal.inform(f"Waiting {duration(seconds)} before {next_move}, in case the shortage passes")
        deadline = time.monotonic() + seconds
        self._wait_for_more_than(self._memory.budget.usable_mb, work, poll, lambda: time.monotonic() >= deadline)

    def _wait_out_a_neighbour(self, work: Work, length: int, wait: WaitOutANeighbour, poll: Poll) -> None:
        def is_overdue() -> bool:
            return time.monotonic() - wait.since >= 60 * self.settings.healing.max_wait_minutes  # it may be set anew

        def is_over() -> bool:
            return is_overdue() or not self._ladder(work).is_a_neighbour_to_blame(length)

        if is_overdue():
            problem = f"Step {work.step} has waited {duration(time.monotonic() - wait.since)} for memory"
            advice = "Run the same command again when it is free, or raise healing.max_wait_minutes."
            raise GaveUp(f"{problem}. {self.guard.neighbours()}. {advice}", weights_intact=True)
        self.task.begin_attempt(work.step, work.worker)  # so that the save holds nothing of the failed one
        with self.guard.waiting(work.step):
            self._wait_for_more_than(wait.failed_with_mb, work, poll, is_over)

    def _wait_for_more_than(self, too_little_mb: float, work: Work, poll: Poll, unless: Callable[[], bool]) -> None:
        while not unless() and self._memory.budget.usable_mb < too_little_mb * 1.05 + _WORTH_A_RETRY_MB:
            time.sleep(0.1)
            poll()
            self._note_budget(work)

    def _may_use(self, mode: Mode) -> bool:
        """Return whether a mode is allowed and exact. Each rung builds on those below it, so all are checked."""
        if mode not in EXACT_RUNGS or not isinstance(rungs := self.checkpointing, CheckingRungs):
            return True
        is_as_released = mode == "offload" and self._memory.is_apart_from_ram and not self.memory_kills
        if not (self.settings.healing.exact_rungs or is_as_released):
            return False
        why = None
        for rung in EXACT_RUNGS[: EXACT_RUNGS.index(mode) + 1]:
            try:
                with self.guard.lifted():  # the budget may be too small for the very check of what would mend that
                    why = rungs.objection_to(rung)
            except Exception as error:
                if isinstance(error, Halt) or not self._memory.ran_out(error):
                    raise
                return False  # for now
            if why:
                self.journal.warn_once(f"Level 3 passes over {IN_WORDS[rung]} for this model: {why}")
        return not why

    def _ladder(self, work: Work) -> Ladder:
        return self.training_ladder if work.training else self._evaluation_ladder

    def _note_budget(self, work: Work) -> None:
        self.guard.refresh()
        budget = self._memory.budget
        room_mb = budget.usable_mb - self._resting_mb(work) if self.settings.healing.enabled else math.inf
        self._ladder(work).note_budget(budget.usable_mb, self._memory.alone_mb(), room_mb)

    def _resting_mb(self, work: Work) -> float:
        if work.training and self.state:
            return self._loaded_mb + self.state.weights_mb + self.state.lazy_optimizer_mb - self._optimizer_at_first_mb
        return self._loaded_mb

    def _record(self, work: Work, level: int, message: str, **details: Any) -> None:
        if not work.training:
            message += " (evaluation only)"
        self.journal.emit(events.Heal(step=work.step, level=level, message=message, **details))

    def _record_foreseen(self, work: Work, plan: Plan, batch_size: int) -> None:
        opening, size, largest = f"Step {work.step} is long, and starts with", plan.micro_batch_size, plan.largest
        # An automatic batch is meant to be cut to the budget, so that is news only where few rows are left.
        if size < (AUTOMATIC_BATCH_SIZE if self.settings.training.batch_size == "auto" else batch_size):
            self._record(work, 2, f"{opening} micro-batch {size}", foreseen=True, micro_batch=(batch_size, size))
        if largest.checkpointing != self.training_ladder.modes[0]:
            mode, layers = largest.checkpointing, largest.layers
            where = f" in {layers} of {self.checkpointing.layers} layers" if mode == "on" else ""
            self._record(
                work, 3, f"{opening} {IN_WORDS[mode]}{where}", foreseen=True, layers=layers, rung=rung_of(mode)
            )

    def _clamp_message(self, sample: int, old: int, new: int) -> str:
        where = self.task.describe(sample).origin.brief
        return f"Clamped {where}: {old:,} -> {new:,} tokens ({self.settings.healing.clamp})"

    def _does_not_fit(self, work: Work, fault: OutOfMemory) -> DoesNotFit:
        problem = f"Step {work.step} does not fit in {self._memory.budget.explain()}"
        if fault.rows == 1 and fault.length > 1:
            problem += f", even {fault.length} tokens at a time"
        advice = f"Free some memory, {self.guard.advice}, or train a smaller model."
        return DoesNotFit(f"{problem}. {advice}", weights_intact=True)
