"""A task for each objective, and the loading that makes a `Recipe` of it, which is all the engine needs. Internal."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from moro_core.checkpoints.identity import Identity
from moro_core.engine.attempt import Poll
from moro_core.engine.state import TrainState
from moro_core.engine.task import ActivationCheckpointing, ReferenceRows, Task
from moro_core.run.directory import RunDirectory
from moro_core.run.events import SampleTouched
from moro_core.run.sample_losses import Sources


@dataclass(frozen=True)
class DataSummary:
    """How much data a run has. A count of 0 is unknown, as for a script's stream."""

    samples: int
    steps_per_epoch: int
    held_out: Sequence[int] = ()  # the samples to validate on
    left_out: Callable[[], Iterable[SampleTouched]] = tuple  # for the ledger: what is missing from the start
    fingerprints: dict[str, str] = field(default_factory=dict)  # SHA-256 by file
    held_out_fingerprint: str = ""
    excluded: frozenset[int] = frozenset()  # by the settings
    sources: Sources | None = None  # if each sample's loss is kept


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A loaded model with its data, ready to be trained. `launch/startup.py` hands its parts to the engine."""

    task: Task[Any]
    state: TrainState
    checkpointing: ActivationCheckpointing
    reference_rows: ReferenceRows
    data: DataSummary
    identity: Identity
    precision: str
    write_model: Callable[[Path, int], None] | None = None  # given the step; a script saves its model itself
    write_answers: Callable[[RunDirectory, float, Poll], None] | None = None  # given a validation's seconds
    first_step: int = 0  # that the weights are at, if no checkpoint is loaded
    streamed_layers: int = 0  # in every step
    shards: int = 1  # of the model, whether it is trained or frozen
