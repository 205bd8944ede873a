"""How far up the ladder a run's steps will have to climb."""

from bisect import bisect_left

from moro_core.config.settings import Settings
from moro_core.healing.ladder import SHORTEST_CLAMP, Ladder
from moro_core.planning.footprint import Footprint
from moro_core.planning.outlook import Batch, Piece
from moro_core.planning.steps import Step

_LENGTHS_TRIED = 64


def forecast(step: Step, footprint: Footprint, settings: Settings) -> Batch:
    ladder = Ladder(settings.training.batch_size, footprint.modes)
    whole, first_mode = step.first_piece(ladder.batch_size), footprint.modes[0]
    level: int | None
    for rung in ladder.rungs():
        if footprint.fits(piece := step.first_piece(rung.micro_batch), rung.recompute):
            level = 0 if rung == ladder.lowest_rung else 2 if rung.recompute == first_mode else 3
            break
    else:
        length = longest_that_fits(footprint, step.longest)
        level, piece = 4 if length else None, _alone(length or SHORTEST_CLAMP)
    parts, healed = footprint.parts(whole, first_mode), footprint.parts(piece, rung.recompute)
    return Batch(whole.rows, whole.length, parts, parts.total, level, rung.micro_batch, rung.recompute, healed.total)


def longest_that_fits(footprint: Footprint, too_long: int) -> int | None:
    """Alone, and at the top of level 3."""
    lengths = range(SHORTEST_CLAMP, too_long, max(1, too_long // _LENGTHS_TRIED))

    def fails(length: int) -> bool:
        return not footprint.fits(_alone(length), footprint.modes[-1])

    if not lengths or fails(lengths[0]):
        return None
    return lengths[bisect_left(lengths, True, key=fails) - 1]


def _alone(length: int) -> Piece:
    return Piece(1, length, length - 1)
