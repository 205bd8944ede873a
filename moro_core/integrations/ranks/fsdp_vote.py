"""The vote that lets the ranks of an FSDP2 script run different passes, and recover from an OOM on one of them.

FSDP expects all ranks to run the same passes. These do not: one splits its batch after an OOM, and the leader checks
the weights alone. So before each pass and each collective, every rank says what it needs next. Passes begin together,
and a rank that is between two passes joins in the collectives of the others, with zeros for a gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from moro_core.integrations.ranks.channel import Channel
from moro_core.integrations.ranks.ddp import collectives_so_far
from moro_core.integrations.ranks.fsdp_internals import Units
from moro_core.run.faults import CalledOff, GradientAbandoned, Halt


class Need(IntEnum):
    """What a rank votes for. The lowest wins, so none of the last three is met until every rank has got that far."""

    ALL_GATHER = 0
    FULL_TENSOR = 1
    REDUCE_SCATTER = 2
    PASS_ALONE = 3
    PASS_TOGETHER = 4
    START_OF_THE_GRADIENT = 5
    END_OF_THE_GRADIENT = 6
    END_OF_THE_SHARE = 7


class _Ballot(NamedTuple):
    need: int
    unit: int  # or the weight, for a full tensor
    is_accumulating: int


class Vote:
    """One rank's part in the vote."""

    def __init__(self, channel: Channel, units: Units) -> None:
        self._channel, self._units = channel, units
        self.is_accumulating = False  # whether this rank is in an attempt at the step's gradient
        self.collectives = 0  # that the vote and FSDP have called, as opposed to the script
        self._is_serving = False

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Vote while this rank runs its share of some work."""
        self._units.end_a_pass()  # the script may have run one
        gates = (partial(self._gate, need) for need in (Need.ALL_GATHER, Need.REDUCE_SCATTER, Need.FULL_TENSOR))
        with self._units.behind(*gates):
            yield

    @contextmanager
    def a_pass(self, *, alone: bool) -> Iterator[None]:
        """Run the model. A pass that runs alone has no other rank's gradient mixed into its own."""
        self._wait_for(Need.PASS_ALONE if alone else Need.PASS_TOGETHER)
        try:
            yield
        finally:
            self._units.end_a_pass()

    def begin_gradient(self) -> None:
        """Wait until all ranks are ready for an attempt."""
        self.is_accumulating = False
        self._wait_for(Need.START_OF_THE_GRADIENT)
        self.is_accumulating = True

    def end_gradient(self) -> None:
        """Wait until every rank's passes are in the gradient."""
        self._wait_for(Need.END_OF_THE_GRADIENT)
        self.is_accumulating = False

    def end_the_share(self) -> None:
        """Serve the other ranks until they are done too."""
        self.is_accumulating = False
        self._wait_for(Need.END_OF_THE_SHARE)

    def _gate(self, need: Need, unit: int, collective: Callable[[], Any]) -> Any:
        if self._is_serving:
            return collective()
        self._wait_for(need, unit)
        with self._counted(), self._channel.or_lost():
            return collective()

    def _wait_for(self, need: Need, unit: int = 0) -> None:
        """Vote, and serve whatever wins, until this rank's own need is met."""
        with self._counted():
            while not self._is_met(_Ballot(need, unit, self.is_accumulating)):
                pass

    def _is_met(self, own: _Ballot) -> bool:
        ballots = [_Ballot(*each) for each in self._channel.exchange_numbers(own)]
        if len({each.is_accumulating for each in ballots}) > 1:
            # A failed attempt cannot be taken out of the reduced gradient, so all ranks start theirs again.
            if self.is_accumulating:
                self.is_accumulating = False
                raise GradientAbandoned
            return False
        match (winner := min(ballots)).need:
            case Need.ALL_GATHER | Need.FULL_TENSOR | Need.REDUCE_SCATTER:
                self._serve_unless_it_is(own, winner, ballots)
            case Need.PASS_ALONE:
                return ballots.index(winner) == self._channel.rank
            case Need.START_OF_THE_GRADIENT if own == winner != max(ballots):
                raise CalledOff
        return own == winner

    def _serve_unless_it_is(self, own: _Ballot, winner: _Ballot, ballots: list[_Ballot]) -> None:
        if any(each.need <= Need.REDUCE_SCATTER and each != winner for each in ballots):
            raise Halt("The ranks run different parts of the model, and FSDP needs them all to run the same.")
        join = self._units.join_a_full_tensor if winner.need == Need.FULL_TENSOR else self._units.join_an_all_gather
        serve = partial(join, winner.unit)
        if winner.need == Need.REDUCE_SCATTER and len(set(ballots)) > 1:
            being_reduced = self._channel.exchange(self._units.being_reduced)[ballots.index(winner)]
            serve = partial(self._units.join_a_reduce_scatter, winner.unit, being_reduced)
        if own != winner:
            self._is_serving = True
            try:
                with self._channel.or_lost():
                    serve()
            finally:
                self._is_serving = False

    @contextmanager
    def _counted(self) -> Iterator[None]:
        before = collectives_so_far()
        try:
            yield
        finally:
            self.collectives += collectives_so_far() - before
