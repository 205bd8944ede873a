"""A script's loss, for the batches of one step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Backward = Callable[[Tensor], None]
Run = Callable[[Any, Backward], Tensor]  # on a batch: hands the loss to `Backward`, and returns it
Undo = Callable[[], None]


@dataclass(frozen=True)
class Loss:
    run: Run
    remember: Callable[[], Undo] = lambda: lambda: None  # what else `run` changes, such as a count of tokens
    decode: Callable[[list[int]], str] | None = None
    run_with_twice_the_count: Run | None = None  # if it is told the step's tokens, which it may or may not divide by
