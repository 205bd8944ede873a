"""The steps of a run, column by column, so that a million of them stay small."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from struct import Struct

from moro_core.run import events


class Curve:
    def __init__(self) -> None:
        self.steps, self.tokens = array("q"), array("q")
        self.losses, self.emas, self.seconds = array("d"), array("d"), array("d")
        self.lrs, self.grad_norms, self.memory_mb = array("d"), array("d"), array("d")
        # These stay empty unless it is a preference run.
        self.reward_accuracies, self.reward_margins, self.chosen_likelihoods = array("d"), array("d"), array("d")

    def extend(self, steps: Sequence[events.Step]) -> tuple[float, float]:
        """Add some steps, and return their seconds and their peak of memory."""
        # Packing is four times as fast as an array's own conversion, and most of an attach is spent here.
        nan, whole, real = math.nan, Struct(f"{len(steps)}q").pack, Struct(f"{len(steps)}d").pack
        self.steps.frombytes(whole(*[each.step for each in steps]))
        self.tokens.frombytes(whole(*[each.tokens for each in steps]))
        self.losses.frombytes(real(*[nan if each.loss is None else each.loss for each in steps]))
        self.emas.frombytes(real(*[nan if each.ema is None else each.ema for each in steps]))
        self.seconds.frombytes(real(*(seconds := [each.seconds for each in steps])))
        self.lrs.frombytes(real(*[each.lr for each in steps]))
        self.grad_norms.frombytes(real(*[nan if each.no_grad_norm else each.grad_norm for each in steps]))
        self.memory_mb.frombytes(real(*(memory_mb := [each.memory_mb for each in steps])))
        if self.reward_accuracies or steps[-1].reward_accuracy is not None:
            self._fill(self.reward_accuracies, [each.reward_accuracy for each in steps])
            self._fill(self.reward_margins, [each.reward_margin for each in steps])
            self._fill(self.chosen_likelihoods, [each.chosen_likelihood for each in steps])
        return sum(seconds), max(memory_mb)

    def _fill(self, column: "array[float]", last: Sequence[float | None]) -> None:
        """Make a column as long as the others, with these as its last values."""
        column.extend([math.nan] * (len(self.steps) - len(column) - len(last)))
        column.extend(math.nan if value is None else value for value in last)

    def cut_after(self, step: int) -> "Curve":
        """Remove the steps after `step`, and return them."""
        kept, rest = bisect_right(self.steps, step), Curve()
        for name, column in vars(self).items():
            setattr(rest, name, column[kept:])
            del column[kept:]
        return rest

    def seconds_after(self, step: int) -> float:
        return sum(self.seconds[bisect_right(self.steps, step) :])

    def place_of(self, step: int) -> int | None:
        place = bisect_right(self.steps, step) - 1
        return place if place >= 0 and self.steps[place] == step else None
