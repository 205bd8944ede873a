"""Passes without a gradient that give more than a loss, such as generated text, on the step's own OOM ladder."""

from collections.abc import Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import torch

from moro_core.config.settings import Settings
from moro_core.engine.attempt import Poll
from moro_core.engine.collective import Work
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.oom import RetryOnOom
from moro_core.engine.task import ActivationCheckpointing, Batch, Losses, R, SampleInfo
from moro_core.run.journal import Journal

Output = TypeVar("Output", covariant=True)


class Inference(Protocol[R, Output]):
    """A computation that gives one output for each row."""

    def describe(self, sample: int) -> SampleInfo:
        """Return a sample's origin and length, without reading it."""

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[R]:
        """Read samples as rows. `clamps` gives the longest row allowed for some of them."""

    def infer(self, rows: Sequence[R]) -> Sequence[Output]:
        """Return the outputs of one micro-batch."""


class HealedInference(Generic[R, Output]):
    """Runs an `Inference` on this worker alone, in micro-batches that get smaller until they fit."""

    def __init__(
        self,
        inference: Inference[R, Output],
        checkpointing: ActivationCheckpointing,
        guard: MemoryGuard,
        settings: Settings,
        journal: Journal,
    ) -> None:
        self._task = _KeepingOutputs(inference)
        self._retry = RetryOnOom(
            task=self._task,
            checkpointing=checkpointing,
            guard=guard,
            settings=settings,
            journal=journal,
            waits_for_neighbours=False,
        )

    def run(self, step: int, samples: Sequence[int], poll: Poll) -> list[tuple[R, Output]]:
        """Return each row with its output, in any order. Raise `DoesNotFit` if one row alone is too much."""
        self._retry.run(Work(step, samples, training=False), poll)
        return self._task.outputs


class _KeepingOutputs(Generic[R, Output]):
    """An `Inference` as the retry loop takes it. That loop collects only losses, so the outputs are kept here."""

    def __init__(self, inference: Inference[R, Output]) -> None:
        self.describe, self.batch, self._infer = inference.describe, inference.batch, inference.infer
        self.outputs: list[tuple[R, Output]] = []

    def begin_attempt(self, step: int, worker: int = 0) -> None:
        self.outputs = []

    def evaluate(self, rows: Sequence[R]) -> Losses:
        self.outputs += zip(rows, self._infer(rows), strict=True)
        return Losses(torch.zeros(()), torch.zeros(len(rows)))
