"""How the losses of a batch's pieces add up to that of the whole. A script does not say, so moro tries it out.

Losses alone would not tell: an untrained model has nearly the same for every sample. Their gradients differ.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from moro_core.gradients import distance
from moro_core.integrations.batches import Span


class Weighing(Enum):
    TOKENS = auto()  # a mean over target tokens
    SAMPLES = auto()  # a mean over samples
    SUM = auto()

    def share(self, piece: Sequence[Span], whole: Sequence[Span]) -> float:
        if self is Weighing.TOKENS:
            return sum(span.target_tokens for span in piece) / max(1, sum(span.target_tokens for span in whole))
        return len(piece) / len(whole) if self is Weighing.SAMPLES else 1.0


class Trial(NamedTuple):
    """What the script's loss gave for a few samples."""

    loss: Tensor
    gradient: Tensor  # a spread of its values; empty in an evaluation
    tolerance: float

    @property
    def is_finite(self) -> bool:
        return bool(self.loss.isfinite() and self.gradient.isfinite().all())


class Verdict(NamedTuple):
    weighing: Weighing | None  # None: the samples depend on each other
    is_checked: bool = True


def find_weighing(
    spans: list[Span], run: Callable[[list[Span]], Trial | None], guess: Callable[[Span, Trial], Weighing]
) -> Verdict | None:
    """`run` returns None for a piece that does not fit in memory. So does this, if it cannot tell."""
    alone = {span: trial for span in spans if (trial := run([span]))}
    finite = [span for span in alone if alone[span].is_finite]
    group = list(alone)
    while len(group) > 1:
        if not (together := run(group)):
            group = group[: len(group) // 2] if len(group) != 3 else group[:2]
        elif together.is_finite:  # then one that is not finite alone has no label
            errors = {each: _error(each, {span: alone[span] for span in group}, together) for each in Weighing}
            best = min(errors, key=errors.__getitem__)
            return Verdict(best if errors[best] <= together.tolerance else None)
        elif set(group) <= set(finite):
            return None
        else:
            group = finite
    if len(finite) < 2:
        return None
    compares_samples = all(float(alone[span].loss) == 0 for span in finite)  # as a contrastive loss is for one alone
    return Verdict(None) if compares_samples else Verdict(guess(finite[0], alone[finite[0]]), is_checked=False)


def _error(weighing: Weighing, alone: dict[Span, Trial], together: Trial) -> float:
    counted = {span: share for span in alone if (share := weighing.share([span], list(alone)))}
    shares, trials = counted.values(), [alone[span] for span in counted]
    if not all(trial.is_finite for trial in trials):
        return math.inf

    def apart(whole: Tensor, parts: list[Tensor]) -> float:
        weighted = [part * share for part, share in zip(parts, shares, strict=True)]
        return distance(whole, torch.stack(weighted).sum(0), max(1e-30, *(float(part.norm()) for part in weighted)))

    return max(
        apart(together.loss, [trial.loss for trial in trials]),
        apart(together.gradient, [trial.gradient for trial in trials]),
    )
