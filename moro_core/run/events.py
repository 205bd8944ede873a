"""Everything that a run can report. One event is one line of events.jsonl.

Scripts read these: a field may be added, with a default, but never renamed or removed.
"""

import time
from typing import Annotated, Any, Literal

import msgspec

from moro_core.run.rungs import Mode, mode_of
from moro_core.text import position

FORMAT_VERSION = 1
APPLE_GPU = "Apple GPU"  # the `device` of a budget on MPS

Status = Literal["done", "stopped", "gave_up", "crashed"]
Verdict = Literal["improved", "overfit", "unchanged", "worse", "unmeasured"]
Phase = Literal["forward", "backward", "optimizer", "evaluation"]
CheckpointingMode = Literal["off", "on", "offload"]
ClampMode = Literal["window", "truncate"]
Action = ClampMode | Literal["skip"]
Severity = Literal["info", "restart", "hardware"]
NoticeLevel = Literal["info", "warning"]
RestartCause = Literal["crash", "hang", "memory", "device"]
LossCause = RestartCause | Literal["stopped", "silent", "drained", "evicted"]
WorkerState = Literal["loading", "spare", "joining", "training", "healing", "cooling", "hung"]
# A line with a value beyond these is damaged, and is passed over.
Moment = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Event(msgspec.Struct, kw_only=True, tag_field="type"):
    time: Moment = msgspec.field(default_factory=lambda: time.time())
    clock_jump: Annotated[float, msgspec.Meta(ge=-1e11, le=1e11)] = 0.0  # how far the clock has been set in this run

    @property
    def steady_time(self) -> float:
        """The time on a clock that never jumps, for durations."""
        return self.time - self.clock_jump


class OfAWorker(Event, kw_only=True):
    rank: int | None = None  # where the run has several workers


class Started(Event, kw_only=True, tag="started"):
    """A trainer process has taken the run."""

    format: int = FORMAT_VERSION
    version: str
    pid: int
    host: str
    settings: dict[str, Any]  # as given at this start
    flagged: list[str] = []  # those of them that were given on the command line
    steered: dict[str, Any]  # earlier live changes that still hold
    supervisor_pid: int | None = None
    launch: str = ""  # with several workers: the same until all their nodes have ended
    layout: dict[str, Any] = {}  # with several workers: how many, and their rendezvous
    script: str = ""  # the name of the user's own, if that trains the run


class Queued(Event, kw_only=True, tag="queued"):
    """A supervisor has taken the run, and starts it when another has ended."""

    after: str  # the other's directory
    pid: int  # of the supervisor
    settings: dict[str, Any]
    layout: dict[str, Any] = {}


class Loading(Event, kw_only=True, tag="loading"):
    message: str
    done: float = 0
    total: float = 0  # 0: unknown
    in_bytes: bool = False


class Ready(Event, kw_only=True, tag="ready"):
    """The model and the data are loaded, and training goes on after `step`."""

    step: int
    total_steps: int
    steps_per_epoch: int
    samples: int
    validation_samples: int
    clamp_length: int
    trainable_parameters: int
    precision: str
    resting_mb: float  # between steps
    lr_scale: float
    certified: list[int]
    fingerprints: dict[str, str]  # SHA-256 by data file
    held_out: str = ""  # a checksum of the tokens of the held-out rows
    streamed_layers: int = 0  # frozen layers that lie off the device in every step
    shards: int = 1  # among how many workers the model is sharded


class Budget(Event, kw_only=True, tag="budget"):
    device: str
    label: Literal["VRAM", "RAM"]
    total_mb: float
    others_mb: float
    declared_mb: float | None
    margin_mb: float
    usable_mb: float
    used_mb: float
    gpu: str | None = None  # its UUID


class Step(Event, kw_only=True, tag="step", gc=False):
    step: Count
    loss: float | None  # None: the step had no target token
    lr: float
    grad_norm: float
    tokens: Count
    target_tokens: int
    seconds: float  # of the attempt that was kept
    memory_mb: float
    world_size: int = 1
    ema: float | None = None
    micro_batch: int = 0
    recompute: CheckpointingMode = "off"
    cache_mb: float = 0.0  # the part of `memory_mb` that held no tensor
    rung: str | None = None  # the highest of level 3 that it ran on
    reward_accuracy: float | None = None  # these three in a preference run; see rewards.py
    reward_margin: float | None = None
    chosen_likelihood: float | None = None  # of a token of the chosen answers, over that at the start
    # In a script that is only monitored: "not finite" or "unknown". `grad_norm` has to be a number, and is 0 then.
    no_grad_norm: str | None = None


class Validation(Event, kw_only=True, tag="validation"):
    step: int
    loss: float | None  # None: not finite
    rows: int = 0  # 0: unknown
    folds: list[float] = []  # the loss of each eighth of the rows, from which its noise can be told
    reward_accuracy: float | None = None  # as in a step
    reward_margin: float | None = None
    chosen_likelihood: float | None = None


class Oom(OfAWorker, kw_only=True, tag="oom"):
    step: int
    phase: Phase
    rows: int = 0
    length: int = 0
    file: str | None = None  # of the longest sample
    line: int | None = None
    row: int | None = None
    message: str = ""
    injected: bool = False


class SampleLoss(msgspec.Struct, kw_only=True):
    """One sample's loss, as the mean over its target tokens."""

    file: str
    line: int
    row: int | None = None
    loss: float | None  # None: not finite
    target_tokens: int
    sample: Count  # its number among all the rows of the run

    @property
    def place(self) -> tuple[str, int, int | None]:
        return self.file, self.line, self.row


class Divergence(Event, kw_only=True, tag="divergence"):
    step: int
    kind: Literal["nan", "spike"]
    message: str
    loss: float | None = None  # None: not finite
    applied: bool = False  # the step had been applied, and the fault is in the weights after it
    injected: bool = False
    samples: list[SampleLoss] = []  # the hardest of a rejected step, the highest loss first


class Heal(OfAWorker, kw_only=True, tag="heal"):
    step: int
    level: int
    message: str
    injected: bool = False
    foreseen: bool = False  # applied before a failure, from what earlier steps have shown
    rung: str | None = None  # of level 3: checkpointing, offload, tiles, chunks or streaming
    layers: int | None = None  # that get activation checkpointing, or are streamed from the start
    freed_mb: float | None = None
    micro_batch: tuple[int, int] | None = None  # old and new
    peak_mb: float | None = None
    lr_scale: float | None = None
    learning_rate: float | None = None  # the peak that a measured cut has left; 0 when such cuts are cleared


class Retry(OfAWorker, kw_only=True, tag="retry"):
    """The same step starts again, with no checkpoint reloaded."""

    step: int


class Rollback(Event, kw_only=True, tag="rollback"):
    step: int
    to_step: int
    lr_scale: float
    cause: Literal["nan", "spike", "oom", "command", "mismatch"]
    injected: bool = False


class Checkpoint(Event, kw_only=True, tag="checkpoint"):
    step: int
    status: Literal["saved", "certified", "removed", "damaged", "failed"]
    message: str = ""


class SampleTouched(Event, kw_only=True, tag="sample"):
    """A sample was not trained whole. `step` is 0 for one that was left out from the start."""

    step: int
    action: Action
    file: str
    line: int
    reason: str
    tokens: int  # 0 for a row that never became tokens
    clamp_length: int | None = None
    tokens_dropped: int = 0
    row: int | None = None  # its number in a JSON array or a Parquet file, where a line need not be unique
    excluded_sample: Count | None = None  # its number among the run's rows, if the user has taken it out

    @property
    def place(self) -> tuple[str, int, int | None]:
        return self.file, self.line, self.row

    @property
    def is_excluded(self) -> bool:
        return self.excluded_sample is not None

    @property
    def position(self) -> str:
        return position(self.line, self.row)


class Drill(Event, kw_only=True, tag="drill"):
    step: int
    kind: str
    injected: bool = True


class Answer(Event, kw_only=True, tag="command"):
    """What became of a command."""

    id: str
    action: str
    step: int
    status: Literal["applied", "refused"]
    message: str
    changes: dict[str, Any] = {}
    clamp_length: int | None = None


class Notice(OfAWorker, kw_only=True, tag="notice"):
    level: NoticeLevel
    message: str
    hard_step: int | None = None  # whose loss spiked, if that is the subject


class MicroBatchShape(msgspec.Struct, frozen=True):
    """The size of a micro-batch, and how it was run."""

    rows: int
    length: int  # of the longest
    recompute: CheckpointingMode
    learning: bool
    tokens: int = 0  # with any padding
    rung: str | None = None

    @property
    def mode(self) -> Mode:
        return mode_of(self.rung) if self.rung else self.recompute


class Restart(Event, kw_only=True, tag="restart"):
    """The supervisor has lost its worker, and starts another."""

    step: int
    cause: RestartCause
    message: str
    attempt: int  # since the last progress
    wait_seconds: float
    piece: MicroBatchShape | None = None  # what was running at a kill for memory
    injected: bool = False


class Corruption(OfAWorker, kw_only=True, tag="corruption"):
    """A result differed from its recomputation, and the attempt was discarded."""

    step: int
    message: str
    injected: bool = False


class Gpu(msgspec.Struct, kw_only=True):
    """A reading of one GPU. None is a value that it or its driver does not report."""

    name: str
    index: int | None = None  # as nvidia-smi counts
    uuid: str | None = None
    pci: str | None = None
    total_mb: int | None = None
    used_mb: int | None = None
    processes: dict[int, int | None] | None = None  # MB by process id
    use_percent: int | None = None
    power_w: int | None = None
    power_limit_w: int | None = None
    temperature_c: int | None = None
    slowdown_c: int | None = None
    throttled: list[str] | None = None
    ecc_corrected: int | None = None
    ecc_uncorrected: int | None = None
    lost: bool = False


class Health(Event, kw_only=True, tag="health"):
    gpus: list[Gpu]
    ram_total_mb: float
    ram_available_mb: float
    disk_free_mb: float | None


class Finding(OfAWorker, kw_only=True, tag="finding"):
    severity: Severity
    kind: str
    message: str
    xid: int | None = None
    pci: str | None = None
    pid: int | None = None
    gpu: str | None = None  # its UUID, if it is a GPU of this run


class Cooling(OfAWorker, kw_only=True, tag="cooling"):
    step: int
    began: bool
    message: str


class Link(msgspec.Struct, kw_only=True):
    """The network interface of a worker. None is a value that the machine does not report."""

    interface: str
    up: bool
    drops: int | None = None  # of packets, with errors, since the worker started
    retransmits: int | None = None  # of the whole machine's TCP, likewise


class Worker(msgspec.Struct, kw_only=True):
    rank: int | None  # None: a spare
    host: str
    pid: int
    state: WorkerState = "loading"
    leads: bool = False
    heard: float = 0.0  # when its last heartbeat was
    device: str = ""
    memory_mb: float = 0.0  # the peak of its last step
    usable_mb: float = 0.0
    level: int = 0  # the highest of the ladder in that step
    tokens_per_second: float | None = None
    temperature_c: int | None = None
    link: Link | None = None


class Workers(Event, kw_only=True, tag="workers"):
    workers: list[Worker]


class Ending(msgspec.Struct, frozen=True):
    """How a worker's process has ended."""

    cause: LossCause
    message: str
    piece: MicroBatchShape | None = None  # what was running at a kill for memory


class WorkerLost(OfAWorker, kw_only=True, tag="worker_lost"):
    step: int
    host: str
    pid: int
    cause: LossCause
    message: str
    piece: MicroBatchShape | None = None
    injected: bool = False


class Regrouped(Event, kw_only=True, tag="regrouped"):
    """A new process group has formed, and goes on after `step` from the state that its workers hold."""

    step: int
    world_size: int
    message: str
    host: str  # of the one that writes the journal
    pid: int
    back: list[tuple[str, int]] = []  # the host and process id of each that had been given up for lost


class Finished(Event, kw_only=True, tag="finished"):
    status: Status
    step: int
    exit_code: int
    samples_clamped: int
    samples_skipped: int
    tokens_dropped: int
    message: str = ""
    restartable: bool = False  # a new process may get further
    verdict: Verdict | None = None


AnyEvent = (
    Started
    | Queued
    | Loading
    | Ready
    | Budget
    | Step
    | Validation
    | Oom
    | Divergence
    | Heal
    | Retry
    | Rollback
    | Checkpoint
    | SampleTouched
    | Drill
    | Answer
    | Notice
    | Restart
    | Corruption
    | Health
    | Finding
    | Cooling
    | Workers
    | WorkerLost
    | Regrouped
    | Finished
)

_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(AnyEvent)


def encode(event: Event) -> bytes:
    return msgspec.json.encode(event) + b"\n"


def decode(line: bytes) -> Event | None:
    """Return the event on a line, or None for a torn line or for a type that a later release added."""
    try:
        return _decoder.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def decode_lines(lines: bytes | memoryview) -> list[Event]:
    try:
        return _decoder.decode_lines(lines)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return [event for line in bytes(lines).split(b"\n") if (event := decode(line))]
