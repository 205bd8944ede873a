"""How the losses of a batch's pieces add up to that of the whole. A script does not say, so moro tries it out.

Losses alone would not tell: an untrained model has nearly the same for every sample. Their gradients differ.
"""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor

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


class Verdict(NamedTuple):
    weighing: Weighing | None  # None: the samples depend on each other
    is_checked: bool = True


def find_weighing(
    spans: list[Span], run: Callable[[list[Span]], Trial | None], guess: Callable[[Span, Trial], Weighing]
) -> Verdict | None:
    """`run` returns None for a piece that does not fit in memory, or is not finite. So does this if one is left."""
    tried = [(span, trial) for span in spans if (trial := run([span]))]
    if len(tried) < 2:
        return None
    spans, alone = [span for span, _ in tried], [trial for _, trial in tried]
    for count in dict.fromkeys((len(spans), 2)):
        if together := run(spans[:count]):
            errors = {each: _error(each, spans[:count], alone[:count], together) for each in Weighing}
            best = min(errors, key=errors.__getitem__)
            return Verdict(best if errors[best] <= together.tolerance else None)
    compares_samples = all(float(trial.loss) == 0 for trial in alone)  # as a contrastive loss is for one alone
    return Verdict(None) if compares_samples else Verdict(guess(*tried[0]), is_checked=False)


def _error(weighing: Weighing, spans: list[Span], alone: list[Trial], together: Trial) -> float:
    shares = [weighing.share([span], spans) for span in spans]

    def distance(whole: Tensor, parts: list[Tensor]) -> float:
        weighted = [part * share for part, share in zip(parts, shares, strict=True)]
        size = max(float(whole.norm()), *(float(part.norm()) for part in weighted), 1e-30)
        return float((whole - sum(weighted)).norm()) / size

    return max(
        distance(together.loss, [trial.loss for trial in alone]),
        distance(together.gradient, [trial.gradient for trial in alone]),
    )
