"""What the ranks of a script say to each other, and the process group that carries it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moro_core.engine.collective import Work
from moro_core.run import events
from moro_core.run.faults import Diverged, Halt, OutOfMemory
from moro_core.text import first_line

T = TypeVar("T")
_USUAL_TIMEOUT_MINUTES = 30  # torch's own for gloo


@dataclass(frozen=True)
class Report:
    """What a follower says when the ranks meet."""

    place: str  # in the script's loop
    fault: OutOfMemory | Diverged | None  # that has struck its update
    lengths: list[int]  # of its samples in the current step
    news: list[events.Event]  # for the leader to write
    stop_signal: int | None


@dataclass(frozen=True)
class SendReport:
    """The order to report again. In a long pause, it also keeps the group from timing out."""


@dataclass(frozen=True)
class SendOwnState:
    """The order to send what a checkpoint has to hold for each rank."""


@dataclass(frozen=True)
class RunShare:
    """The order to run those of these samples that a rank holds."""

    work: Work
    scaler: dict[str, Any]
    steered: dict[str, Any]  # the settings that were changed live


@dataclass(frozen=True)
class Restore:
    """The order to go back to a checkpoint, whose tensors follow. So only the leader needs the run directory."""

    outline: Any
    scaler: dict[str, Any]


@dataclass(frozen=True)
class Decided:
    """The end of a meeting, after which each rank goes on with the script's loop."""

    result: Any
    scaler: dict[str, Any]
    progress: list[events.Event]  # that has moved the run to another step


@dataclass(frozen=True)
class End:
    """The order to leave the script. The leader has saved the run, and put its end on record."""

    exit_code: int
    is_ctrl_c: bool


Order = SendReport | SendOwnState | RunShare | Restore | Decided | End


class RankLost(Halt):
    """Another rank has died, has left the training, or has not answered in time."""


class Channel:
    """A gloo group of moro's own. No message can be taken for one of the script's collectives, or needs a GPU."""

    def __init__(self, max_wait_minutes: float) -> None:
        """Every rank has to make one. A rank may wait for memory for `max_wait_minutes`, and the others for it."""
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        timeout = timedelta(minutes=_USUAL_TIMEOUT_MINUTES + max_wait_minutes)
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self.followers_listen = False  # on the leader: whether they are waiting for an order

    def tell(self, order: Order) -> None:
        self._broadcast(order)

    def hear(self) -> Order:
        order: Order = self._broadcast(None)
        return order

    def send_to_the_leader(self, message: object) -> None:
        with self._or_lost():
            dist.gather_object(message, None, dst=0, group=self._group)

    def from_the_followers(self) -> list[Any]:
        """Return the message of each follower, from rank 1 on."""
        messages = [None] * self.size
        with self._or_lost():
            dist.gather_object(None, messages, dst=0, group=self._group)
        return messages[1:]

    def exchange(self, own: T) -> list[T]:
        """Return the message of every rank."""
        messages = [own] * self.size
        with self._or_lost():
            dist.all_gather_object(messages, own, group=self._group)
        return messages

    def send_tensors(self, tensors: Iterable[tuple[str, Tensor]]) -> None:
        """Send tensors on the CPU to all followers, one at a time."""
        for name, tensor in tensors:
            self._broadcast((name, tensor.shape, tensor.dtype))
            self._broadcast_values(tensor.contiguous())
        self._broadcast(None)

    def receive_tensors(self) -> Iterator[tuple[str, Tensor]]:
        while header := self._broadcast(None):
            name, shape, dtype = header
            self._broadcast_values(tensor := torch.empty(shape, dtype=dtype))
            yield name, tensor

    def close(self) -> None:
        """Close the connections, which ends the wait of any rank that still expects this one."""
        with suppress(AssertionError, ValueError):  # the script may have destroyed all groups
            dist.destroy_process_group(self._group)
        self._group = None

    def _broadcast(self, message: object) -> Any:
        box = [message]
        with self._or_lost():
            dist.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def _broadcast_values(self, tensor: Tensor) -> None:
        if tensor.numel():
            with self._or_lost():  # as bytes, since gloo lacks some types
                dist.broadcast(tensor.view(-1).view(torch.uint8), src=0, group=self._group)

    @contextmanager
    def _or_lost(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.followers_listen = False
            what = "has not answered in time" if "timed out" in first_line(error).lower() else "has died or left"
            raise RankLost(
                f"Another rank {what}; its own output may say why. The same command resumes from the last checkpoint."
            ) from None
