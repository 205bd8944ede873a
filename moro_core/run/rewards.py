"""The figures of a preference run. An answer's reward is beta times its log-probability less that at the start."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

_ROUNDING = 1e-3  # of a log-probability
_LARGEST_EXPONENT = 50.0


class ScoredAnswer(NamedTuple):
    log_ratio: float
    reward: float
    target_tokens: int


class Rewards(NamedTuple):
    """The answers of one sample. For KTO it has only one: a good answer counts as chosen, and a bad one as rejected."""

    chosen: ScoredAnswer | None
    rejected: ScoredAnswer | None


class Figures(TypedDict, total=False):
    """The fields that a `step` or a `validation` of a preference run has."""

    reward_accuracy: float
    reward_margin: float | None
    chosen_likelihood: float | None


def scored(log_ratio: float, target_tokens: int, beta: float) -> ScoredAnswer | None:
    """Return an answer with its reward, or None for one that has no token."""
    return ScoredAnswer(log_ratio, beta * log_ratio, target_tokens) if target_tokens else None


def target_tokens_of(samples: Sequence[Rewards]) -> int:
    return sum(answer.target_tokens for sample in samples for answer in sample if answer)


def figures_of(samples: Sequence[Rewards]) -> Figures:
    if not samples:
        return Figures()
    chosen, rejected = ([answer for answer in side if answer] for side in zip(*samples, strict=True))
    margin = likelihood = None
    if chosen:
        by_token = sum(each.log_ratio for each in chosen) / sum(each.target_tokens for each in chosen)
        likelihood = math.exp(min(by_token, _LARGEST_EXPONENT))
    if chosen and rejected:
        margin = sum(each.reward for each in chosen) / len(chosen) - sum(each.reward for each in rejected) / len(
            rejected
        )
    return Figures(reward_accuracy=fmean(accuracies(samples)), reward_margin=margin, chosen_likelihood=likelihood)


def accuracies(samples: Sequence[Rewards]) -> list[float]:
    """Return for each sample the share of its comparisons that the chosen answer wins. A tie counts half.

    A pair has one comparison. A lone answer is compared with each lone answer of the other kind, or else with 0.
    """
    good = sorted(chosen.log_ratio for chosen, rejected in samples if chosen and not rejected) or [0.0]
    bad = sorted(rejected.log_ratio for chosen, rejected in samples if rejected and not chosen) or [0.0]

    def accuracy(chosen: ScoredAnswer | None, rejected: ScoredAnswer | None) -> float:
        if chosen:
            return _share_below(chosen.log_ratio, [rejected.log_ratio] if rejected else bad)
        return 1 - _share_below(rejected.log_ratio, good) if rejected else 0.5

    return [accuracy(*sample) for sample in samples]


def _share_below(value: float, ordered: Sequence[float]) -> float:
    return (bisect_left(ordered, value - _ROUNDING) + bisect_right(ordered, value + _ROUNDING)) / (2 * len(ordered))
