"""Decisions about several workers: who runs what, who is slow, and whose weights are wrong."""

import heapq
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

_STEPS_COMPARED, _TIMES_SLOWER = 20, 1.5


def deal(lengths: Sequence[int], workers: int) -> list[list[int]]:
    """Return each worker's positions in `lengths`. The longest goes first, to the worker with the fewest tokens."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    lightest = [(0, worker) for worker in range(workers)]
    for position in sorted(range(len(lengths)), key=lambda position: -lengths[position]):
        tokens, worker = lightest[0]
        shares[worker].append(position)
        heapq.heapreplace(lightest, (tokens + lengths[position], worker))
    return [sorted(share) for share in shares]


def dissenters(fingerprints: Sequence[int], kinds: Sequence[Hashable]) -> list[int] | None:
    """Return the positions of the workers that differ from the majority of their kind, or None without a majority."""
    found: list[int] = []
    for kind in set(kinds):
        alike = {place: each for place, each in enumerate(fingerprints) if kinds[place] == kind}
        [(usual, votes)] = Counter(alike.values()).most_common(1)
        if 2 * votes <= len(alike):
            return None
        found += [place for place, each in alike.items() if each != usual]
    return sorted(found)


class Paces:
    """Names a straggler once, and again only after it has caught up in between."""

    def __init__(self) -> None:
        self._seconds_per_token: dict[str, list[float]] = defaultdict(list)
        self._steps, self._named = 0, set[str]()

    def stragglers(self, seconds_per_token: Mapping[str, float]) -> dict[str, float]:
        """Take in one step's speeds, and return how many times slower each new straggler is."""
        for worker, pace in seconds_per_token.items():
            self._seconds_per_token[worker].append(pace)
        self._steps += 1
        if self._steps % _STEPS_COMPARED:
            return {}
        recent = self._seconds_per_token.items()
        paces = {worker: statistics.median(each) for worker, each in recent if 2 * len(each) >= _STEPS_COMPARED}
        self._seconds_per_token.clear()
        usual = statistics.median_low(paces.values()) if paces else 0.0
        slow = {worker: pace / usual for worker, pace in paces.items() if pace > _TIMES_SLOWER * usual > 0}
        named, self._named = self._named, set(slow)
        return {worker: times for worker, times in slow.items() if worker not in named}
