"""What the ranks of a script say to each other, and the process group that carries it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from moro_core.device.errors import classify
from moro_core.engine.collective import Work
from moro_core.run import events
from moro_core.run.faults import Diverged, NeedsRestart, OutOfMemory
from moro_core.text import first_line

T = TypeVar("T")
_USUAL_TIMEOUT_MINUTES = 30  # torch's own for gloo
_SECONDS_TO_LEAVE = 10


@dataclass(frozen=True)
class Report:
    """What a follower says when the loop needs a decision."""

    place: str  # in the script's loop
    fault: OutOfMemory | Diverged | None  # that has struck its update
    lengths: list[int]  # of its samples in the current step
    pending: list[events.Event]  # for the leader to write
    stop_signal: int | None


@dataclass(frozen=True)
class SendReport:
    """The order to report again. In a long pause, it also keeps the group from timing out."""


@dataclass(frozen=True)
class Call:
    """The order to call a method of the rank's state."""

    method: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class RunShare:
    """The order to run those of these samples that a rank holds."""

    work: Work
    scaler: dict[str, Any]
    steered: dict[str, Any]  # the settings that were changed live


@dataclass(frozen=True)
class Decided:
    """The result of a decision, after which each rank goes on with the script's loop."""

    result: Any
    scaler: dict[str, Any]
    progress: list[events.Event]  # that has moved the run to another step


@dataclass(frozen=True)
class End:
    """The order to leave the script. The leader has saved the run, and put its end on record."""

    exit_code: int
    is_ctrl_c: bool


Order = SendReport | Call | RunShare | Decided | End


class RankLost(NeedsRestart):
    """The ranks are out of step for good: one has died, has left the training, or has not answered in time."""


class Channel:
    """A gloo group of moro's own. No message can be taken for one of the script's collectives, or needs a GPU."""

    def __init__(self, max_wait_minutes: float) -> None:
        """Connect the ranks, each of which has to call this. They wait for one that waits for memory."""
        self.rank: int = dist.get_rank()
        self.size: int = dist.get_world_size()
        self.followers = range(1, self.size)
        timeout = timedelta(minutes=_USUAL_TIMEOUT_MINUTES + max_wait_minutes)
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._for_leaving = dist.new_group(backend="gloo", timeout=timedelta(seconds=_SECONDS_TO_LEAVE))
        self._followers_listen = not self.rank

    @property
    def followers_listen(self) -> bool:
        """Whether this is the leader, and the followers are waiting for an order."""
        return self._followers_listen

    @contextmanager
    def carrying_out(self, order: Order) -> Iterator[None]:
        """Give an order, and do the leader's part of it. If that fails, the followers can be given no other."""
        self.tell(order)
        yield
        self._followers_listen = True

    def hear_reports(self) -> list[Report]:
        reports = self.from_the_followers()
        self._followers_listen = True
        return reports

    def all_leave_now(self) -> bool:
        """Return whether every rank calls this within a few seconds. One that has met an error may be alone."""
        try:
            dist.barrier(self._for_leaving)
        except RuntimeError:
            return False
        return True

    def tell(self, order: Order) -> None:
        self._followers_listen = False
        with self.or_lost():
            dist.broadcast_object_list([order], src=0, group=self._group)

    def hear(self) -> Order:
        box: list[Any] = [None]
        with self.or_lost():
            dist.broadcast_object_list(box, src=0, group=self._group)
        order: Order = box[0]
        return order

    def send_to_the_leader(self, message: object) -> None:
        with self.or_lost():
            dist.gather_object(message, None, dst=0, group=self._group)

    def from_the_followers(self) -> list[Any]:
        """Return the message of each follower, from rank 1 on."""
        messages = [None] * self.size
        with self.or_lost():
            dist.gather_object(None, messages, dst=0, group=self._group)
        return messages[1:]

    def exchange(self, own: T) -> list[T]:
        """Return the message of every rank."""
        messages = [own] * self.size
        with self.or_lost():
            dist.all_gather_object(messages, own, group=self._group)
        return messages

    def exchange_numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Return the numbers of every rank. That takes one collective, where `exchange` takes two."""
        table = torch.zeros(self.size, len(own), dtype=torch.int64, device="cpu")
        with self.or_lost():
            dist.all_gather(list(table), table.new_tensor(own), group=self._group)
        return table.tolist()

    def send_tensors(self, tensors: Iterable[tuple[str, Tensor]], to: Sequence[int]) -> None:
        """Send tensors to some ranks, one at a time, so that neither side needs room for all of them."""
        with self.or_lost():
            for name, tensor in tensors:
                values = _as_bytes(tensor.cpu().contiguous())
                for rank in to:
                    dist.send_object_list([(name, tensor.shape, tensor.dtype)], rank, self._group)
                    if len(values):
                        dist.send(values, rank, self._group)
            for rank in to:
                dist.send_object_list([None], rank, self._group)

    def receive_tensors(self, rank: int) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that a rank sends, on the CPU."""
        header: list[Any] = [None]
        with self.or_lost():
            while dist.recv_object_list(header, rank, self._group) == rank and header[0]:
                name, shape, dtype = header[0]
                if (tensor := torch.empty(shape, dtype=dtype, device="cpu")).numel():
                    dist.recv(_as_bytes(tensor), rank, self._group)
                yield name, tensor

    def close(self) -> None:
        """Close the connections, which ends the wait of any rank that still expects this one."""
        with suppress(AssertionError, ValueError):  # the script may have destroyed all groups
            dist.destroy_process_group(self._group)
            dist.destroy_process_group(self._for_leaving)
        self._group = self._for_leaving = None

    @contextmanager
    def or_lost(self) -> Iterator[None]:
        """Raise `RankLost` if communication fails. Other ranks may be in the middle of it, so it is not retried."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            self._followers_listen = False
            if classify(error) in {"oom", "host_oom"}:
                what = f"Memory has run out while the ranks were communicating ({first_line(error)})"
            elif "timed out" in first_line(error).lower():
                what = "Another rank has not answered in time"
            else:
                what = "Another rank has died or left; its own output may say why"
            raise RankLost(f"{what}.") from error


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a view that gloo can send, whatever the tensor's type."""
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else torch.empty(0)
