"""How far up the ladder a run's steps will have to climb."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence

from moro_core.config.settings import Settings
from moro_core.healing.climb import half_of
from moro_core.healing.ladder import SHORTEST_CLAMP
from moro_core.planning.footprint import Footprint
from moro_core.planning.memory_plan import Batch
from moro_core.planning.steps import Candidates, RowSizes
from moro_core.run.rungs import Mode, recompute_of, rung_of

_LENGTHS_TRIED, _SHORT = 64, 2048
# Against a plain pass, as benchmarks/long_rows.py has measured them on a CPU.
_TIME_FACTORS: dict[Mode, float] = {
    "off": 1.0,
    "on": 1.3,
    "offload": 1.3,
    "tiles": 1.4,
    "chunks": 1.5,
    "streaming": 1.5,
}


def forecast(step: Candidates, footprint: Footprint, settings: Settings) -> Batch:
    batch_size, first_mode = settings.training.most_rows(), footprint.modes[0]
    if footprint.workers > 1:
        rows_in_a_sample = 2 if settings.training.objective == "dpo" else 1
        batch_size = min(
            batch_size, rows_in_a_sample * math.ceil(settings.training.effective_batch / footprint.workers)
        )
    whole = step.largest_micro_batch(footprint.planner, batch_size)
    level: int | None
    for micro_batch, mode in _rungs(batch_size, footprint.modes):
        if footprint.fits(rows := step.largest_micro_batch(footprint.planner, micro_batch).sizes, mode):
            level = 3 if mode != first_mode else 2 if micro_batch < batch_size else 0
            break
    else:
        length = _longest_that_fits(footprint, step.longest)
        level, rows = 4 if length else None, _alone(length or SHORTEST_CLAMP)
    parts, healed = footprint.parts(whole.sizes, first_mode), footprint.parts(rows, mode)
    tokens = footprint.tokens(whole.sizes)
    if footprint.streaming and level is not None:
        level = max(level, 3)
    rung = rung_of(mode) or ("streaming" if footprint.streaming else None)
    return Batch(
        whole.rows, whole.longest, tokens, parts, parts.total, level, micro_batch, recompute_of(mode), healed.total,
        rung, _TIME_FACTORS[mode],
    )  # fmt: skip


def _longest_that_fits(footprint: Footprint, too_long: int) -> int | None:
    """Return the longest row that fits alone, at the top of level 3."""
    lengths = range(SHORTEST_CLAMP, too_long, max(1, too_long // _LENGTHS_TRIED))

    def fails(length: int) -> bool:
        return not footprint.fits(_alone(length), footprint.modes[-1])

    if not lengths or fails(lengths[0]):
        return None
    return lengths[bisect_left(lengths, True, key=fails) - 1]


def longest_whole_row(footprint: Footprint, worst: Batch, longest: int, at_most: int) -> int | None:
    """Return about the longest row that needs no clamp, or None if no row fits. `longest` is the data's."""
    if worst.level in (4, None):
        return _longest_that_fits(footprint, longest)
    top, usable_mb = footprint.modes[-1], footprint.usable_mb
    if "chunks" not in footprint.modes:  # each length would take a trace, so two stand for all
        short_mb, long_mb = (
            footprint.parts(_alone(min(length, at_most)), top).total for length in (_SHORT, 2 * _SHORT)
        )
        estimate = _SHORT * (1 + (usable_mb - short_mb) / max(0.1, long_mb - short_mb))
        return min(at_most, max(longest, int(estimate)))
    lengths = range(longest, at_most + 1)
    return longest + max(0, bisect_left(lengths, True, key=lambda each: not footprint.fits(_alone(each), top)) - 1)


def _rungs(micro_batch: int, modes: Sequence[Mode]) -> Iterator[tuple[int, Mode]]:
    while micro_batch > 1:
        yield micro_batch, modes[0]
        micro_batch = half_of(micro_batch)
    yield from ((1, mode) for mode in modes)


def _alone(length: int) -> RowSizes:
    return ((length, length - 1),)
