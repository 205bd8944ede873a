"""Which of a step's rows are run together. The gradient is the same for any grouping."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise


@dataclass(frozen=True)
class Packing:
    joins_up_to: float = 0  # longer rows are padded, not joined
    enough_tokens: float = math.inf  # a piece with more would be no faster

    def tokens(self, lengths: Sequence[int]) -> int:
        """That a piece of these rows holds."""
        return sum(lengths) if max(lengths) <= self.joins_up_to else len(lengths) * max(lengths)

    def pieces(self, lengths: Sequence[int], micro_batch: int, most_tokens: float = math.inf) -> list[list[int]]:
        """Positions in `lengths`. The largest piece comes first, so that a failure comes early and wastes little."""
        order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
        limit, long = min(most_tokens, self.enough_tokens), sum(length > self.joins_up_to for length in lengths)
        pieces = self._padded(order[:long], lengths, micro_batch, limit)
        pieces += self._joined(order[long:], lengths, micro_batch, limit)
        return sorted(pieces, key=lambda piece: -self.tokens([lengths[row] for row in piece]))

    def _padded(self, order: list[int], lengths: Sequence[int], micro_batch: int, limit: float) -> list[list[int]]:
        pieces: list[list[int]] = []
        for row in order:
            if not pieces or len(pieces[-1]) == micro_batch or (len(pieces[-1]) + 1) * lengths[pieces[-1][0]] > limit:
                pieces.append([])
            pieces[-1].append(row)
        return pieces

    def _joined(self, order: list[int], lengths: Sequence[int], micro_batch: int, limit: float) -> list[list[int]]:
        """Each row goes to the lightest piece, which keeps the largest one small."""
        full = [[row] for row in order if lengths[row] > limit]
        rest = order[len(full) :]
        count = max(len(rest) / micro_batch, sum(lengths[row] for row in rest) / max(limit, 1))
        lightest: list[tuple[int, list[int]]] = [(0, []) for _ in range(math.ceil(count))]
        for row in rest:
            has_room = lightest and lightest[0][0] + lengths[row] <= limit
            tokens, piece = heapq.heappop(lightest) if has_room else (0, [])
            piece.append(row)
            if len(piece) == micro_batch:
                full.append(piece)
            else:
                heapq.heappush(lightest, (tokens + lengths[row], piece))
        return full + [piece for _, piece in lightest if piece]


@dataclass(frozen=True)
class Batched(Packing):
    """For rows that come in a script's micro-batches. These keep their order, and are split but never mixed."""

    sizes: Sequence[int] = ()  # in rows

    def pieces(self, lengths: Sequence[int], micro_batch: int, most_tokens: float = math.inf) -> list[list[int]]:
        pieces = []
        for start, end in pairwise(accumulate(self.sizes, initial=0)):
            own = super().pieces(lengths[start:end], micro_batch, most_tokens)
            pieces += [[start + row for row in piece] for piece in own]
        return pieces
