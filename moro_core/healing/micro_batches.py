"""Micro-batch planning: which of a step's rows are run together. The gradient is the same for any grouping."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Groups rows by length, into micro-batches that are either packed or padded."""

    packs_up_to: float = 0  # longer rows are padded, not packed
    enough_tokens: float = math.inf  # a micro-batch with more would be no faster

    def tokens(self, lengths: Sequence[int]) -> int:
        """Return the tokens that a micro-batch of these rows holds, padding included."""
        return sum(lengths) if max(lengths) <= self.packs_up_to else len(lengths) * max(lengths)

    def group(self, lengths: Sequence[int], most_rows: int, most_tokens: float = math.inf) -> list[list[int]]:
        """Return the micro-batches, as positions in `lengths`. The largest is first, so that an OOM comes early."""
        order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        limit, long = min(most_tokens, self.enough_tokens), sum(length > self.packs_up_to for length in lengths)
        groups = self._padded(order[:long], lengths, most_rows, limit)
        groups += self._packed(order[long:], lengths, most_rows, limit)
        return sorted(groups, key=lambda group: -self.tokens([lengths[row] for row in group]))

    def _padded(self, order: list[int], lengths: Sequence[int], most_rows: int, limit: float) -> list[list[int]]:
        groups: list[list[int]] = []
        for row in order:
            if not groups or len(groups[-1]) == most_rows or (len(groups[-1]) + 1) * lengths[groups[-1][0]] > limit:
                groups.append([])
            groups[-1].append(row)
        return groups

    def _packed(self, order: list[int], lengths: Sequence[int], most_rows: int, limit: float) -> list[list[int]]:
        """Give each row to the micro-batch with the fewest tokens so far, which keeps the largest one small."""
        full = [[row] for row in order if lengths[row] > limit]
        rest = order[len(full) :]
        count = max(len(rest) / most_rows, sum(lengths[row] for row in rest) / max(limit, 1))
        lightest: list[tuple[int, list[int]]] = [(0, []) for _ in range(math.ceil(count))]
        for row in rest:
            has_room = lightest and lightest[0][0] + lengths[row] <= limit
            tokens, group = heapq.heappop(lightest) if has_room else (0, [])
            group.append(row)
            if len(group) == most_rows:
                full.append(group)
            else:
                heapq.heappush(lightest, (tokens + lengths[row], group))
        return full + [group for _, group in lightest if group]


@dataclass(frozen=True)
class BatchSplitter(MicroBatchPlanner):
    """Plans rows that a script has already batched. Its batches keep their order, and are split but never mixed."""

    sizes: Sequence[int] = ()  # of the script's batches, in rows

    def group(self, lengths: Sequence[int], most_rows: int, most_tokens: float = math.inf) -> list[list[int]]:
        groups = []
        for start, end in pairwise(accumulate(self.sizes, initial=0)):
            own = super().group(lengths[start:end], most_rows, most_tokens)
            groups += [[start + row for row in group] for group in own]
        return groups
