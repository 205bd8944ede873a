"""A process group for a sharded model, whose workers vote before each collective on which one it is to be.

FSDP expects all workers to run the same passes. These do not: their shares differ, one splits its batch after an OOM,
and the leader evaluates and generates alone. So each says what it needs next, and all serve the one that is furthest
behind in its pass. Workers that need the same are served at once, so in a healthy step nothing is sent twice.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple

import msgspec
import torch
from torch import Tensor

from moro_core.distributed.process_group import Call, Order, ProcessGroup
from moro_core.distributed.transport import GroupBroken
from moro_core.model.sharding import Unit
from moro_core.run.faults import CalledOff, GradientAbandoned, Halt
from moro_core.run.heartbeat import Heartbeat


class ShardLost(GroupBroken, Halt):
    """The group has broken up, so its workers have to load their shards anew."""

    def __init__(self, why: object) -> None:
        super().__init__(f"The workers have lost each other: {why}.", weights_intact=True)


class Disbanded(ShardLost):
    """The leader has ended the group after a save, so that a worker can come or go."""


class Need(IntEnum):
    """What a worker votes for: a collective, or that all get as far as it has. The latter are in a step's order."""

    WEIGHTS = 0
    STARTING_WEIGHTS = 1
    REDUCTION = 2
    END_OF_THE_GRADIENT = 3
    END_OF_THE_SHARE = 4
    NEXT_ORDER = 5


_COLLECTIVES = {Need.WEIGHTS, Need.STARTING_WEIGHTS, Need.REDUCTION}


class _Ballot(NamedTuple):
    need: int
    unit: int
    progress: int  # the collectives that it has had in this pass
    starts_afresh: int  # it has given up a gradient that is already part of the sum


@dataclass
class ShardedGroup(ProcessGroup):
    """The `ShardGroup` of a sharded model. Whenever a worker waits for the others, it serves them."""

    heartbeat: Heartbeat
    needs_every_worker: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._units: list[Unit] = []
        self._procedures: dict[str, Callable[..., Any]] = {}
        self._progress = 0
        self._target_tokens: int | None = None  # of this worker's share, while it accumulates the gradient
        self._has_contributed = self._starts_afresh = False

    # Orders

    def tell(self, order: Order) -> None:
        self._wait_for(Need.NEXT_ORDER)
        with self._or_lost():
            super().tell(order)

    def hear(self) -> Order:
        while True:
            self._wait_for(Need.NEXT_ORDER)
            if not isinstance(order := super().hear(), Call):
                return order
            self._answer(order)

    def all_reduce(self, tensors: Sequence[Tensor], note: bytes) -> list[bytes]:
        self._wait_for(Need.END_OF_THE_SHARE)
        with self._or_lost():
            return super().all_reduce(tensors, note)

    def register_procedures(self, *procedures: Callable[..., Any]) -> None:
        """Name what the leader may call on this worker. Arguments and results have to fit in msgpack."""
        self._procedures |= {each.__name__: each for each in procedures}

    def on_every_worker(self, procedure: Callable[..., Any], *arguments: Any) -> list[Any]:
        """As the leader, call a procedure on all workers at once, and return their results."""
        self.tell(order := Call(procedure.__name__, list(arguments)))
        return self._answer(order)

    def close(self) -> None:
        super().close()
        self._units.clear()
        self._procedures.clear()

    # The ShardGroup

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def is_accumulating(self) -> bool:
        return self._target_tokens is not None

    def register_unit(self, unit: Unit) -> int:
        self._units.append(unit)
        return len(self._units) - 1

    def begin_a_pass(self) -> None:
        self._progress = 0

    def all_gather(self, unit: int, into: Tensor, *, starting_weights: bool) -> None:
        self._wait_for(Need.STARTING_WEIGHTS if starting_weights else Need.WEIGHTS, unit, into)

    def reduce_scatter(self, unit: int, gradient: Tensor) -> None:
        self._wait_for(Need.REDUCTION, unit, gradient.mul_(self._target_tokens or 0))

    # The gradient, which is summed over the target tokens of all workers

    def zero_the_gradient(self) -> None:
        """Start a new sum. All workers have to do so between the same two votes."""
        self._has_contributed = self._starts_afresh = False
        for unit in self._units:
            if unit.gradient is not None:
                unit.gradient.zero_()
        self.transport.wait_for_the_gpu()

    def begin_gradient(self, target_tokens: int) -> None:
        """Add backward passes to the sum from now on. Their loss is a mean over `target_tokens`."""
        self._target_tokens = target_tokens

    def end_gradient(self) -> None:
        """Wait until every worker's part is in the sum."""
        self._wait_for(Need.END_OF_THE_GRADIENT)
        self._target_tokens, self._has_contributed = None, False

    def give_up_gradient(self) -> None:
        """Stop adding to the sum. What is in it cannot be taken out, so then all workers have to start again."""
        self._starts_afresh |= self._has_contributed
        self._target_tokens, self._has_contributed = None, False

    # The vote

    def _wait_for(self, need: Need, unit: int = 0, buffer: Tensor | None = None) -> None:
        """Vote, and serve whatever wins, until this worker's own need is met."""
        if need in (Need.END_OF_THE_SHARE, Need.NEXT_ORDER) and self.is_accumulating:
            self.give_up_gradient()
        while True:
            with self._or_lost():
                ballots = self._vote(_Ballot(need, unit, self._progress, self._starts_afresh))
                needs, is_abandoned = {each.need for each in ballots}, False
                if any(each.starts_afresh for each in ballots):
                    is_met, is_abandoned = False, self._has_contributed
                    self.zero_the_gradient()
                elif requests := [each for each in ballots if each.need in _COLLECTIVES]:
                    winner = min(requests, key=lambda each: each.progress)
                    is_met = (winner.need, winner.unit) == (need, unit)
                    self._serve(winner, buffer if is_met else None)
                else:
                    is_met = min(needs) == need  # no worker is further behind
            if Need.NEXT_ORDER in needs and (self.is_accumulating or need == Need.END_OF_THE_SHARE):
                self.give_up_gradient()
                self.transport.wait_for_the_gpu()  # FSDP frees the buffer unaware of the work on it
                raise CalledOff
            if is_abandoned:
                raise GradientAbandoned
            if is_met:
                self._progress += 1
                return

    def _vote(self, own: _Ballot) -> list[_Ballot]:
        self.heartbeat.beat()
        return [_Ballot(*each) for each in self.transport.share_numbers(own)]

    def _serve(self, winner: _Ballot, buffer: Tensor | None) -> None:
        """Take part in a collective. `buffer` is this worker's own output or input, if it has asked for the same."""
        unit = self._units[winner.unit]
        if winner.need != Need.REDUCTION:
            self.transport.all_gather(unit.weights if winner.need == Need.WEIGHTS else unit.starting_weights, buffer)
        elif unit.gradient is not None:
            self.transport.reduce_scatter(buffer, unit.gradient)
            self._has_contributed |= buffer is not None

    def _answer(self, order: Call) -> list[Any]:
        with self._or_lost():
            with torch.no_grad():
                result = self._procedures[order.procedure](*order.arguments)
            return list(map(msgspec.msgpack.decode, self.transport.all_reduce([], msgspec.msgpack.encode(result))))

    @contextmanager
    def _or_lost(self) -> Iterator[None]:
        """Close the group if anything cuts a collective short, since the workers are then out of step for good."""
        if self.transport.is_closed:
            raise ShardLost("a worker has left")
        try:
            yield
        except BaseException as error:
            self.transport.close()
            if isinstance(error, GroupBroken):
                raise ShardLost(error) from None
            raise
