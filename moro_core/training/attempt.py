"""One attempt at a batch: its pieces, run one after another."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor

from moro_core.healing.ladder import Plan
from moro_core.run import events
from moro_core.run.faults import Halt, OutOfMemory
from moro_core.text import first_line
from moro_core.training.audit import Auditor
from moro_core.training.learner import Learner
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import R, Totals, Workload


class Attempts(Generic[R]):
    """With a learner, an attempt leaves the gradient of the mean loss behind. Without one it only evaluates."""

    def __init__(
        self, workload: Workload[R], learner: Learner | None, auditor: Auditor | None, surroundings: Surroundings
    ) -> None:
        self.workload, self.learner, self._auditor, self._around = workload, learner, auditor, surroundings
        self._memory, self._heartbeat = surroundings.budget.memory, surroundings.journal.heartbeat
        self._phase: events.Phase = "forward"
        self._piece: Sequence[R] = ()

    def run(self, step: int, rows: Sequence[R], plan: Plan) -> Totals | OutOfMemory:
        """Longest first, so that a failure comes early and wastes little."""
        rows = sorted(rows, key=len, reverse=True)
        target_tokens = sum(row.target_tokens for row in rows)
        pieces = [rows[start : start + plan.micro_batch] for start in range(0, len(rows), plan.micro_batch)]
        if pieces and self.learner and self._around.drills.fire("oom", step):
            return self._fault("forward", "fire drill", pieces[0], injected=True)
        try:
            losses = self._run_pieces(step, pieces if target_tokens else [], plan, target_tokens)
            return Totals(sum(map(float, losses)), sum(map(len, rows)), target_tokens)
        except Exception as error:
            if isinstance(error, Halt) or not self._memory.ran_out(error):
                raise
            return self._fault(self._phase, first_line(error), self._piece)  # leaving the block frees the failed pass
        finally:
            self._heartbeat.running(None)

    def _fault(self, phase: events.Phase, message: str, piece: Sequence[R], injected: bool = False) -> OutOfMemory:
        longest = piece[0]
        alone, origin = longest.index if len(piece) == 1 else None, self.workload.origin(longest.index)
        return OutOfMemory(
            phase, message, len(piece), len(longest), alone, injected, (origin.file, origin.line, origin.row)
        )

    def _run_pieces(self, step: int, pieces: Sequence[Sequence[R]], plan: Plan, target_tokens: int) -> list[Tensor]:
        def afresh(piece: Sequence[R]) -> float:
            self._begin(step, plan)
            return float(self._run_piece(piece, plan, target_tokens))

        if pieces and self._auditor and not self._auditor.calibrated:
            self._auditor.calibrate(partial(afresh, pieces[-1][-1:]))
        self._begin(step, plan)
        losses, began = [], time.monotonic()
        for piece in pieces:
            losses.append(self._run_piece(piece, plan, target_tokens))
            if self._auditor and len(losses) == 1:  # only now is the gradient that of a single piece
                self._auditor.spot_check(step, losses[0], time.monotonic() - began, partial(afresh, piece))
        return losses

    def _begin(self, step: int, plan: Plan) -> None:
        if self.learner:
            self.learner.discard_gradients()
            self.workload.set_recompute(plan.recompute)
            _seed(self._around.settings.project.seed, step, self._memory.device)
        self._memory.reset_peak()

    def _run_piece(self, piece: Sequence[R], plan: Plan, target_tokens: int) -> Tensor:
        self._piece, self._phase = piece, "forward" if self.learner else "evaluation"
        self._around.pulse()
        self._heartbeat.running(events.Piece(len(piece), len(piece[0]), plan.recompute, self.learner is not None))
        with torch.set_grad_enabled(self.learner is not None):
            loss = self.workload.loss(piece)
        if self.learner:
            self._phase = "backward"
            self.learner.backward(loss / target_tokens)
        self._memory.check()
        return loss.detach()


def _seed(seed: int, step: int, device: torch.device) -> None:
    """Dropout depends on the step alone, so no generator's state has to be saved. The CPU's reads 32 bits."""
    generator: Any = torch.mps if device.type == "mps" else torch.default_generator
    if device.type == "cuda":
        generator = torch.cuda.default_generators[device.index]
    generator.manual_seed((seed * 1_000_003 + step) % 2**32)
