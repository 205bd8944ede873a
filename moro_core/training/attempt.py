"""One attempt at a batch: its pieces, run one after another."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

import torch
from torch import Tensor

from moro_core.healing.ladder import MicroBatch, Plan
from moro_core.run import events
from moro_core.run.faults import Halt, OutOfMemory
from moro_core.text import first_line
from moro_core.training.audit import Auditor
from moro_core.training.learner import Learner
from moro_core.training.surroundings import Surroundings
from moro_core.training.workload import R, Totals, Workload


@dataclass(frozen=True)
class _Piece(Generic[R]):
    place: int
    part: MicroBatch
    rows: list[R]


class Attempts(Generic[R]):
    """With a learner, an attempt leaves the gradient of the mean loss behind. Without one it only evaluates."""

    def __init__(
        self, workload: Workload[R], learner: Learner | None, auditor: Auditor | None, surroundings: Surroundings
    ) -> None:
        self.workload, self.learner, self._auditor, self._around = workload, learner, auditor, surroundings
        self._memory, self._heartbeat = surroundings.budget.memory, surroundings.journal.heartbeat
        self._phase: events.Phase = "forward"
        self._running: _Piece[R] | None = None

    def run(self, step: int, rows: Sequence[R], plan: Plan) -> Totals | OutOfMemory:
        target_tokens = sum(row.target_tokens for row in rows)
        pieces = [
            _Piece(place, part, [rows[row] for row in part.rows]) for place, part in enumerate(plan.micro_batches)
        ]
        if pieces and self.learner and self._around.drills.fire("oom", step):
            return self._fault("forward", "fire drill", max(pieces, key=lambda piece: len(piece.rows)), injected=True)
        self._running = pieces[0] if pieces else None
        try:
            losses = self._run_pieces(step, pieces if target_tokens else [], target_tokens)
            if self.learner or not losses:
                return Totals(sum(map(float, losses)), sum(map(len, rows)), target_tokens)
            ordered = zip((row for piece in pieces for row in piece.rows), torch.cat(losses).tolist(), strict=True)
            by_row = [(row.index, loss, row.target_tokens) for row, loss in ordered]
            return Totals(sum(loss for _, loss, _ in by_row), sum(map(len, rows)), target_tokens, by_row)
        except Exception as error:
            if isinstance(error, Halt) or not self._running or not self._memory.ran_out(error):
                raise
            return self._fault(self._phase, first_line(error), self._running)  # leaving frees the failed pass
        finally:
            self._heartbeat.running(None)

    def _fault(self, phase: events.Phase, message: str, piece: _Piece[R], injected: bool = False) -> OutOfMemory:
        longest, rows = piece.rows[0], len(piece.rows)
        origin = self.workload.origin(longest.index)
        alone, where = longest.index if rows == 1 else None, (origin.file, origin.line, origin.row)
        return OutOfMemory(phase, message, rows, len(longest), alone, injected, where, piece.place)

    def _run_pieces(self, step: int, pieces: Sequence[_Piece[R]], target_tokens: int) -> list[Tensor]:
        def afresh(piece: _Piece[R]) -> float:
            self._begin(step)
            return float(self._run_piece(piece, target_tokens))

        if pieces and self._auditor and not self._auditor.calibrated:
            self._auditor.calibrate(partial(afresh, min(map(_last_row, pieces), key=lambda piece: len(piece.rows[0]))))
        self._begin(step)
        losses, began = [], time.monotonic()
        for piece in pieces:
            losses.append(self._run_piece(piece, target_tokens))
            if self._auditor and len(losses) == 1:  # only now is the gradient that of a single piece
                self._auditor.spot_check(step, losses[0], time.monotonic() - began, partial(afresh, piece))
        return losses

    def _begin(self, step: int) -> None:
        if self.learner:
            self.learner.discard_gradients()
        self.workload.begin(step)
        self._memory.reset_peak()

    def _run_piece(self, piece: _Piece[R], target_tokens: int) -> Tensor:
        """Nothing here waits for a GPU."""
        self._running, self._phase = piece, "forward" if self.learner else "evaluation"
        self._around.pulse()
        rows, part, learning = piece.rows, piece.part, self.learner is not None
        mode = part.checkpointing if part.layers == self.workload.layers else "off"
        self._heartbeat.running(events.MicroBatchShape(len(rows), len(rows[0]), mode, learning, part.tokens))
        if learning:
            self.workload.set_recompute(part.checkpointing, part.layers)
        with torch.set_grad_enabled(learning):
            if learning:
                loss = self.workload.learn(rows, target_tokens, self._backward)
            else:
                loss = self.workload.row_losses(rows)
        self._memory.check()
        return loss.detach()

    def _backward(self, loss: Tensor) -> None:
        if self.learner:
            self._phase = "backward"
            self.learner.backward(loss)


def _last_row(piece: _Piece[R]) -> _Piece[R]:
    return replace(piece, rows=piece.rows[-1:])
