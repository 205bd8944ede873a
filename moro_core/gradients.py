"""Comparing two gradients without keeping a copy of either.

The check of the fast paths, the audit for silent corruption and the check of a script's splits all do it this way.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_BUCKETS = 1021  # a prime, so that no bucket lines up with a row or a column of a matrix


def sketch(weights: Iterable[Tensor]) -> Tensor:
    """Return a short vector that stands for the gradients of `weights`.

    Each gradient is summed into a few buckets. So every value counts, distances are about those of the whole
    gradients, and the sketch of a weighted sum is the weighted sum of the sketches.
    """
    sums = [_in_buckets(weight) for weight in weights]
    if not sums:
        return torch.zeros(0, dtype=torch.float64)
    return torch.cat([each.to(sums[0].device) for each in sums]).cpu().double()


def distance(one: Tensor, other: Tensor, least_size: float = 1e-30) -> float:
    """Return how far two sketches or two losses lie apart, as a share of the smaller one or of `least_size`.

    It is infinite if only one of them is finite, and NaN if neither is.
    """
    is_finite = bool(one.isfinite().all()), bool(other.isfinite().all())
    if not all(is_finite):
        return math.inf if any(is_finite) else math.nan
    return float((one - other).norm()) / max(least_size, min(float(one.norm()), float(other.norm())))


def _in_buckets(weight: Tensor) -> Tensor:
    buckets = max(1, min(_BUCKETS, _on_this_worker(weight).numel()))
    if weight.grad is None:
        return _on_this_worker(weight).new_zeros(buckets)
    values = _on_this_worker(weight.grad).to_dense().flatten()
    whole_rounds = len(values) // buckets * buckets
    sums = values[:whole_rounds].view(-1, buckets).sum(0)
    sums[: len(values) - whole_rounds] += values[whole_rounds:]
    return sums


def _on_this_worker(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
