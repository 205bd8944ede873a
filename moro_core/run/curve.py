"""The steps of a run, column by column, so that a million of them stay small."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence

from moro_core.run import events


class Curve:
    def __init__(self) -> None:
        self.steps, self.tokens = array("q"), array("q")
        self.losses, self.emas, self.seconds = array("d"), array("d"), array("d")
        self.lrs, self.grad_norms, self.memory_mb = array("f"), array("f"), array("f")

    def extend(self, steps: Sequence[events.Step]) -> None:
        nan = math.nan
        self.steps.fromlist([each.step for each in steps])
        self.tokens.fromlist([each.tokens for each in steps])
        self.losses.fromlist([nan if each.loss is None else each.loss for each in steps])
        self.emas.fromlist([nan if each.ema is None else each.ema for each in steps])
        self.seconds.fromlist([each.seconds for each in steps])
        self.lrs.fromlist([each.lr for each in steps])
        self.grad_norms.fromlist([each.grad_norm for each in steps])
        self.memory_mb.fromlist([each.memory_mb for each in steps])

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
