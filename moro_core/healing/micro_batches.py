"""Micro-batch planning: which of a step's rows are run together. The gradient is the same for any grouping."""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import NamedTuple

from moro_core.healing.prefixes import Prefix, Tokens, shared_prefixes


class Group(NamedTuple):
    """The rows of one micro-batch."""

    rows: list[int]  # positions in the batch, the longest first
    tokens: int  # that memory has to hold: with any padding, and with the prefix once
    prefixes: tuple[Prefix, ...] = ()  # that all its rows begin with, the shortest first


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Groups rows by their prefixes and lengths, into micro-batches that are either packed or padded."""

    packs_up_to: float = 0  # longer rows are padded, not packed
    enough_tokens: float = math.inf  # a micro-batch with more would be no faster
    cost_of_a_pass: float = math.inf  # in tokens; one more pass has to spare that much padding or repeated work
    shares_prefixes: bool = False
    contents: Sequence[Tokens] = ()  # of each row, to find the prefixes in

    def tokens(self, lengths: Sequence[int]) -> int:
        """Return the tokens that a micro-batch of these rows holds, padding included."""
        return sum(lengths) if max(lengths) <= self.packs_up_to else len(lengths) * max(lengths)

    def group(
        self, lengths: Sequence[int], most_rows: int, most_tokens: float = math.inf, shares_below: float = math.inf
    ) -> list[Group]:
        """Return the micro-batches. Only rows shorter than `shares_below` share a prefix.

        Those of one prefix follow each other, so that it can be freed after them. Among them the largest is first, so
        that an OOM comes early.
        """
        groups = []
        for prefixes, rows in sorted(self._by_prefixes(lengths, shares_below).items()):
            shared = prefixes[-1].length if prefixes else 0
            own = [length - shared for length in lengths] if shared else lengths
            # If the prefix alone is too much, it is checkpointed anyway, and a pass for each row would free little.
            room = self.cost_of_a_pass if shared >= max(1, most_tokens) else most_tokens - shared
            order, limit = sorted(rows, key=lambda row: -lengths[row]), min(room, self.enough_tokens)
            long = sum(lengths[row] > self.packs_up_to for row in rows)
            parts = self._padded(order[:long], own, most_rows, limit) + self._packed(
                order[long:], own, most_rows, limit
            )
            alike = (Group(part, shared + self.tokens([own[row] for row in part]), prefixes) for part in parts)
            groups += sorted(alike, key=lambda group: -group.tokens)
        return groups

    def _by_prefixes(self, lengths: Sequence[int], shares_below: float) -> dict[tuple[Prefix, ...], list[int]]:
        longest = min(self.packs_up_to, shares_below - 1)
        sharing = {row: tokens for row, tokens in enumerate(self.contents) if lengths[row] <= longest}
        prefixes, rows = shared_prefixes(sharing, self.cost_of_a_pass), defaultdict(list)
        for row in range(len(lengths)):
            rows[prefixes.get(row, ())].append(row)
        return rows

    def _padded(self, order: list[int], lengths: Sequence[int], most_rows: int, limit: float) -> list[list[int]]:
        groups: list[list[int]] = []
        padding = 0
        for row in order:
            longest = lengths[groups[-1][0]] if groups else 0
            padding += longest - lengths[row]
            has_room = groups and len(groups[-1]) < most_rows and (len(groups[-1]) + 1) * longest <= limit
            if not has_room or padding > self.cost_of_a_pass:
                groups.append([])
                padding = 0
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
class PairPlanner(MicroBatchPlanner):
    """Keeps the two answers of each pair in one micro-batch, unless memory asks for less than that."""

    pairs: Mapping[int, int] = field(default_factory=dict)  # the position of a second answer: the tokens of its prompt

    def group(
        self, lengths: Sequence[int], most_rows: int, most_tokens: float = math.inf, shares_below: float = math.inf
    ) -> list[Group]:
        units: list[Group] = []  # each a pair or a lone row
        for row, length in enumerate(lengths):
            if row in self.pairs and most_rows > 1:
                both = [lengths[row - 1], length]
                tokens = self.tokens(both) - (self.pairs[row] if max(both) <= self.packs_up_to else 0)
                if tokens <= most_tokens:
                    units[-1] = Group([row - 1, row], tokens)
                    continue
            units.append(Group([row], length))

        most_units, groups = max(1, most_rows // max((len(unit.rows) for unit in units), default=1)), []
        for packs in (False, True):
            alike = [unit for unit in units if packs == (max(lengths[row] for row in unit.rows) <= self.packs_up_to)]
            planner = MicroBatchPlanner(math.inf if packs else 0, self.enough_tokens, self.cost_of_a_pass)
            for members, tokens, _ in planner.group([unit.tokens for unit in alike], most_units, most_tokens):
                rows = (row for member in members for row in alike[member].rows)
                groups.append(Group(sorted(rows, key=lambda row: -lengths[row]), tokens))
        return sorted(groups, key=lambda group: -group.tokens)


@dataclass(frozen=True)
class BatchSplitter(MicroBatchPlanner):
    """Plans rows that a script has already batched. Its batches keep their order, and are split but never mixed."""

    sizes: Sequence[int] = ()  # of the script's batches, in rows

    def group(
        self, lengths: Sequence[int], most_rows: int, most_tokens: float = math.inf, shares_below: float = math.inf
    ) -> list[Group]:
        groups = []
        for start, end in pairwise(accumulate(self.sizes, initial=0)):
            own = super().group(lengths[start:end], most_rows, most_tokens)
            groups += [Group([start + row for row in group.rows], group.tokens) for group in own]
        return groups
