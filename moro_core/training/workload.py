"""All that the healed step knows of what it trains."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from moro_core.data.rows import Origin
from moro_core.healing.micro_batches import BatchSplitter, MicroBatchPlanner
from moro_core.run.events import CheckpointingMode, SampleTouched

if TYPE_CHECKING:
    from torch import Tensor


class Row(Protocol):
    """The smallest thing that can be run: a sample, or one window of it."""

    @property
    def index(self) -> int:
        """Of its sample."""

    @property
    def target_tokens(self) -> int: ...

    def __len__(self) -> int: ...


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Batch(Generic[R]):
    rows: list[R]
    touched: list[SampleTouched]  # for the ledger, if the step is applied
    planner: BatchSplitter | None = None  # for rows that come in micro-batches


class Workload(Protocol[R]):
    @property
    def checkpointing_modes(self) -> Sequence[CheckpointingMode]:
        """From the fastest to the leanest."""

    @property
    def layers(self) -> int:
        """That can be recomputed one by one; 1 if it is all or none."""

    @property
    def reads_text(self) -> bool:
        """Whether it is a causal language model."""

    @property
    def planner(self) -> MicroBatchPlanner: ...

    @property
    def clamp_length(self) -> int:
        """What a sample that does not fit is first clamped to."""

    def length(self, sample: int) -> int:
        """In tokens, without reading it."""

    def look_ahead(self, samples: Sequence[int]) -> None:
        """These will be asked for after the next batch."""

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[R]: ...

    def row_losses(self, rows: Sequence[R]) -> "Tensor":
        """Return each row's loss, summed over its target tokens, without dropout or a gradient."""

    def reference_batches(self) -> list[list[int]]:
        """Return the few training samples by which the weights are checked, in batches that are measured whole."""

    def choose_other_reference_rows(self) -> None:
        """Replace the reference rows if that is possible, because their loss was never finite."""

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        """Return a context in which passes always draw the same random numbers, and change nothing."""

    def begin(self, step: int) -> None:
        """Before each attempt, so that all of a step's start from the same random state."""

    def learn(self, rows: Sequence[R], step_target_tokens: int, backward: Callable[["Tensor"], None]) -> "Tensor":
        """Hand `backward` the rows' part of the step's mean loss, and return their summed loss."""

    def can_apply(self, level: int) -> bool:
        """Of the ladder, from 2 to 4. Asked only when it is needed, and while there is no gradient."""

    def set_recompute(self, mode: CheckpointingMode, layers: int) -> None: ...

    def origin(self, sample: int) -> Origin: ...

    def skipped(self, step: int, sample: int, reason: str) -> SampleTouched: ...


class Order(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def at(self, step: int) -> list[int]:
        """Its samples."""


@dataclass(frozen=True)
class Totals:
    summed_loss: float
    tokens: int
    target_tokens: int
    by_row: list[tuple[int, float, int]] = field(default_factory=list)  # in evaluation: sample, loss, target tokens

    @property
    def loss(self) -> float | None:
        return self.summed_loss / self.target_tokens if self.target_tokens else None
