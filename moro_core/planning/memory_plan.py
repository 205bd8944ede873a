"""What a plan says. `moro plan --json` prints it: a field may be added, but never renamed or removed."""

from typing import Any

import msgspec

from moro_core.run.events import CheckpointingMode

NEED_BITSANDBYTES = {"model.quantization", "training.optimizer"}


class Parts(msgspec.Struct):
    """The parts of a step's memory, in MB."""

    weights: float  # of a sharded model, with those that a pass gathers
    gradients: float
    optimizer: float
    activations: float
    logits: float
    overhead: float  # the allocator's slack, and on a CPU the libraries

    @property
    def total(self) -> float:
        return round(float(sum(msgspec.structs.astuple(self))), 1)


class Batch(msgspec.Struct):
    """The largest micro-batch of a step."""

    rows: int
    length: int  # of its longest row
    tokens: int  # with any padding
    parts_mb: Parts
    peak_mb: float  # without healing
    level: int | None  # of the ladder; 0 if it needs none, and None if none helps
    micro_batch: int
    recompute: CheckpointingMode
    healed_peak_mb: float
    rung: str | None = None  # the highest of level 3 that it needs
    time_factor: float = 1.0  # about how many times as long that makes it


class Advice(msgspec.Struct):
    reason: str
    settings: dict[str, Any] = {}


class MemoryPlan(msgspec.Struct):
    device: str
    label: str
    total_mb: float
    others_mb: float
    margin_mb: float
    usable_mb: float
    model: str | None = None  # without one, there is only the budget
    parameters: int | None = None
    trainable_parameters: int | None = None
    precision: str | None = None
    quantization: str | None = None
    samples: int | None = None
    steps: int | None = None
    peak_mb: float | None = None  # this and the level are of the worst batch
    level: int | None = None
    fits: bool | None = None
    typical: Batch | None = None
    worst: Batch | None = None
    longest_row: int | None = None
    longest_whole_row: int | None = None  # about the longest that fits with no clamp, up to the model's context
    streamed_layers: int = 0  # in every step
    clamped_over: int | None = None  # the length that memory or dataset.max_seq_length allows, if a sample exceeds it
    samples_clamped: int = 0
    recommendations: list[Advice] = []
    notes: list[str] = []
    workers: int = 1  # all memory is that of one of them
    least_shards: int = 0  # the fewest workers that can share out the model; 0 if each holds all of it
