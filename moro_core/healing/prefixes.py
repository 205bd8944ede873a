"""Finding the beginnings that a step's rows share, such as a system prompt or a list of tools."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int64]


class Prefix(NamedTuple):
    """The first tokens of some rows. They are computed once, and the rows attend to them."""

    row: int  # one of those rows, by its position in the batch
    length: int


def shared_prefixes(rows: Mapping[int, Tokens], least_saving: float) -> dict[int, tuple[Prefix, ...]]:
    """Return the prefixes of each row, the shortest first. Each spares at least `least_saving` tokens of work.

    A prefix ends one token before its rows part, since its last token predicts the next.
    """
    order = sorted(rows, key=lambda row: rows[row].tobytes())  # so that rows which begin alike are neighbours
    with_the_next = [_common_length(rows[one], rows[other]) for one, other in pairwise(order)]
    found: dict[int, tuple[Prefix, ...]] = {}
    pending: list[tuple[int, int, tuple[Prefix, ...]]] = [(0, len(order), ())] if order else []
    while pending:
        start, end, prefixes = pending.pop()
        if end - start == 1:
            found[order[start]] = prefixes
            continue
        common = min(with_the_next[start : end - 1])
        new_tokens = common - 1 - (prefixes[-1].length if prefixes else 0)
        if new_tokens > 0 and (end - start - 1) * new_tokens >= least_saving:
            prefixes += (Prefix(order[start], common - 1),)
        pending += [(*branch, prefixes) for branch in _branches(with_the_next, start, end, common)]
    return found


def _branches(with_the_next: list[int], start: int, end: int, common: int) -> Iterator[tuple[int, int]]:
    """Cut a range of rows wherever two neighbours share no more than all of them do."""
    return pairwise([start, *(at + 1 for at in range(start, end - 1) if with_the_next[at] == common), end])


def _common_length(one: Tokens, other: Tokens) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
