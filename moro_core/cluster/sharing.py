"""One worker's part in a task: its share of the samples, and the reduction that combines all shares."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from moro_core.cluster.messages import Copy, Share
from moro_core.cluster.presence import Presence
from moro_core.cluster.team import Team
from moro_core.healing.workers import deal
from moro_core.training.fitting import Fitted
from moro_core.training.peers import Task
from moro_core.training.trainee import Trainee
from moro_core.training.workload import Totals

_SMOOTHING = 0.8


class Sharing:
    def __init__(self, trainee: Trainee[Any], presence: Presence) -> None:
        self._trainee, self._presence, self._around = trainee, presence, trainee.surroundings
        self._weights = list(trainee.learner.weights.values())

    def share_of(self, samples: Sequence[int], team: Team) -> list[int]:
        lengths = [self._trainee.workload.length(sample) for sample in samples]
        return [samples[position] for position in deal(lengths, len(team.members))[team.place]]

    def fit(self, task: Task, team: Team, fit_here: Callable[[Task], Fitted]) -> tuple[Fitted, Share]:
        self._presence.worker.level = 0
        with self._around.interrupted_by(team.check):
            fitted = fit_here(replace(task, samples=self.share_of(task.samples, team)))
        seconds = time.monotonic() - fitted.began
        untrained = [place for place, weight in enumerate(self._weights) if weight.grad is None]
        self._show(fitted.totals.tokens / seconds if task.learning else 0.0)
        return fitted, Share(
            self.fingerprint(),
            fitted.totals,
            seconds,
            zlib.crc32(repr(fitted.plan).encode()),
            dict(fitted.plan.clamps),
            fitted.touched,
            untrained if task.learning and len(untrained) < len(self._weights) else None,
            complaint=self._around.health.complaint,
        )

    def combine(self, own: Share, team: Team, *, learning: bool) -> list[Share]:
        """Each gradient, a mean over this worker's target tokens, becomes the mean over those of all."""
        for weight in self._weights if learning else ():
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.contiguous()
        gradients = self._trainee.learner.gradients() if learning else []
        _scale(gradients, own.totals.target_tokens)
        notes = team.group.reduce(gradients, msgspec.msgpack.encode(own))
        shares = [msgspec.msgpack.decode(note, type=Share) for note in notes]
        _scale(gradients, 1 / max(1, total_of(shares).target_tokens))
        lacking = (each.untrained for each in shares if each.untrained is not None)
        for place in set(range(len(gradients))).intersection(*lacking):
            self._weights[place].grad = None  # the optimizer passes it over, as in one process
        return shares

    def copy(self, order: Copy, team: Team) -> None:
        """The weights and the optimizer's state."""
        learner, receives = self._trainee.learner, team.place in order.targets
        learner.torn |= receives
        team.group.copy(learner.tensors().values(), order.source, receives=receives)
        if receives:
            learner.torn, self._trainee.detector.history = False, order.history

    def fingerprint(self) -> int:
        """Of every bit of the trained weights. Sums of integers come out the same in any order."""
        sums = torch.stack([weight.detach().view(torch.int32).sum(dtype=torch.int32) for weight in self._weights])
        return zlib.crc32(sums.cpu().numpy().tobytes())

    def _show(self, tokens_per_second: float) -> None:
        worker, memory, gpu = self._presence.worker, self._around.budget.memory, self._around.health.gpu
        worker.memory_mb, worker.usable_mb = round(memory.peak_mb(), 1), round(memory.budget.usable_mb, 1)
        worker.state, worker.temperature_c = "training", gpu.temperature_c if gpu else None
        if tokens_per_second:
            before = worker.tokens_per_second or tokens_per_second
            worker.tokens_per_second = round(_SMOOTHING * before + (1 - _SMOOTHING) * tokens_per_second, 1)
        self._presence.beat()


def total_of(shares: Sequence[Share]) -> Totals:
    totals = [share.totals for share in shares]
    return Totals(
        sum(each.summed_loss for each in totals),
        sum(each.tokens for each in totals),
        sum(each.target_tokens for each in totals),
        [row for each in totals for row in each.by_row],
    )


def _scale(gradients: list[Tensor], factor: float) -> None:
    if gradients:
        torch._foreach_mul_(gradients, factor)
