"""The ladder's decisions, against a memory that is only a number."""

import math

from hypothesis import given
from hypothesis import strategies as st

from moro_core.config.settings import HealingSettings
from moro_core.healing.climb import Clamp, Climb, Split, SwitchRecompute, TryAgain
from moro_core.healing.detector import Detector
from moro_core.healing.ladder import QUIET_STEPS, Ladder, lethal_pieces
from moro_core.healing.packing import Packing
from moro_core.run.events import Piece
from moro_core.run.faults import OutOfMemory

LAYERS, PADDED, JOINED = 12, Packing(), Packing(joins_up_to=math.inf)


def new_ladder(batch_size=4, packing=PADDED, room_mb=math.inf, lethal=()):
    """Without a room, it learns from failures only."""
    ladder = Ladder(batch_size, packing, ["off", "on"], LAYERS, lethal)
    ladder.note_budget(1000, 1000, room_mb)
    return ladder


def megabytes(part):
    """A token takes one, and a quarter of that with every layer recomputed."""
    return part.tokens * max(0.25, 1 - 0.9 * part.layers / LAYERS)


def take_step(ladder, lengths, room, flush_could_help=False):
    """Returns the remedies, and the plan that fitted or None."""
    climb, remedies = Climb(ladder, lengths, 100, {}), []
    while True:
        plan = climb.plan
        place, part = next((each for each in enumerate(plan.parts) if megabytes(each[1]) > room), (0, None))
        if part is None:
            climb.fitted(max(map(megabytes, plan.parts)))
            return remedies, plan
        sample, rows = part.rows[0], len(part.rows)
        length = plan.clamps.get(sample, lengths[sample])
        fault = OutOfMemory("forward", "", rows, length, sample if rows == 1 else None, part=place)
        if (remedy := climb.remedy(fault, flush_could_help)) is None:
            return remedies, None
        remedies.append(remedy)
        if isinstance(remedy, Clamp):
            climb.start_from_the_bottom([climb.plan.clamps.get(index, each) for index, each in enumerate(lengths)])
        assert len(remedies) < 500


def rung(ladder, lengths, room):
    """Of a step that meets no failure."""
    remedies, plan = take_step(ladder, lengths, room)
    assert not remedies
    return plan.micro_batch, plan.recompute


def test_the_levels_come_in_order():
    remedies, _ = take_step(new_ladder(), [10, 900, 10, 10], room=15, flush_could_help=True)
    assert remedies[:6] == [TryAgain(), Split(4, 2), Split(2, 1), SwitchRecompute("on"), TryAgain(2.0), Clamp(1, 100)]
    assert [each for each in remedies[6:] if isinstance(each, Clamp)] == [Clamp(1, 50)]


def test_an_odd_micro_batch_is_halved_upwards():
    assert take_step(new_ladder(5), [10] * 5, room=35)[0] == [Split(5, 3)]


def test_only_the_steps_that_need_a_remedy_pay_for_it():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    assert rung(ladder, [100] * 4, room=700) == (4, "off")
    assert rung(ladder, [320] * 4, room=700) == (2, "off")


def test_a_long_row_is_set_apart_and_recomputed_in_as_many_layers_as_it_needs_before_it_fails():
    ladder = new_ladder(packing=JOINED, room_mb=1000)
    take_step(ladder, [100] * 8, room=1000)
    for length, layers in ((900, 0), (1200, 4), (2000, 8)):
        remedies, plan = take_step(ladder, [length, *[100] * 8], room=1000)
        assert not remedies
        assert (plan.parts[0].rows, plan.parts[0].layers) == ([0], layers)
        assert [(len(part.rows), part.layers) for part in plan.parts[1:]] == [(4, 0)] * 2


def test_a_peak_that_is_mostly_noise_predicts_nothing():
    ladder = new_ladder(room_mb=1000)
    Climb(ladder, [5], 100, {}).fitted(growth_mb=40)
    assert rung(ladder, [200] * 4, room=1000) == (4, "off")


def test_failures_are_forgotten_after_a_quiet_stretch():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    assert [rung(ladder, [300] * 4, room=9000)[0] for _ in range(QUIET_STEPS + 1)] == [2] * QUIET_STEPS + [4]


def test_failures_are_forgotten_when_memory_comes_free():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    ladder.note_budget(1500, 1500, math.inf)
    assert rung(ladder, [300] * 4, room=1200) == (4, "off")


def test_a_clamp_is_never_made_on_a_prediction():
    ladder = new_ladder(room_mb=100)
    take_step(ladder, [900], room=100)
    assert not take_step(ladder, [900], room=900)[1].clamps


def test_a_neighbour_is_waited_for_a_minute_but_only_once():
    ladder = new_ladder()
    ladder.note_budget(400, 1000, math.inf)
    waits = [
        [each.wait_seconds for each in take_step(ladder, [900], 100)[0] if isinstance(each, TryAgain)] for _ in "12"
    ]
    assert (sum(waits[0]), sum(waits[1])) == (60, 2)


LENGTHS = st.lists(st.integers(2, 5000), min_size=1, max_size=20)
PACKINGS = st.builds(Packing, st.sampled_from([0, 300, math.inf]), st.sampled_from([512, math.inf]))


@given(st.lists(st.tuples(LENGTHS, st.integers(0, 9000)), max_size=6), PACKINGS, st.sampled_from([-5, 900, math.inf]))
def test_every_climb_ends_and_clamps_only_what_cannot_fit_alone(steps, packing, believed_room):
    ladder = new_ladder(7, packing, believed_room)
    for lengths, room in steps:
        _, plan = take_step(ladder, lengths, room)
        assert plan is not None or room * 4 < 16
        assert all(lengths[sample] > room * 4 for sample in (plan.clamps if plan else ()))


@given(LENGTHS, PACKINGS, st.integers(1, 8), st.integers(0, 9000))
def test_every_row_is_in_one_piece_and_only_a_lone_row_may_exceed_a_limit(lengths, packing, micro_batch, most):
    pieces = packing.pieces(lengths, micro_batch, most)
    assert sorted(row for piece in pieces for row in piece) == list(range(len(lengths)))
    for piece in ([lengths[row] for row in piece] for piece in pieces if len(piece) > 1):
        assert len(piece) <= micro_batch and packing.tokens(piece) <= min(most, packing.enough_tokens)
        assert piece[0] == max(piece) and len({length > packing.joins_up_to for length in piece}) == 1


def detector_after(*losses):
    detector = Detector(HealingSettings())
    for loss in losses:
        detector.accept(loss, 1.0)
    return detector


def test_the_average_is_not_biased_towards_zero():
    assert abs(detector_after(2.0).history.ema - 2.0) < 1e-12


def test_a_spike_must_pass_both_the_factor_and_the_floor():
    assert detector_after(*[1.0] * 9).judge(3.1, 1.0).kind == "spike"
    assert detector_after(*[1.0] * 9).judge(2.9, 1.0) is None
    assert detector_after(*[0.01] * 9).judge(0.4, 1.0) is None
    assert detector_after(1.0).judge(3.1, 1.0) is None, "warming up"


def test_a_piece_that_got_a_process_killed_is_never_tried_again():
    ladder = new_ladder(lethal=[Piece(4, 500, "off", True)])
    for _ in range(QUIET_STEPS + 1):
        assert rung(ladder, [450] * 4, room=9000) == (2, "off")
    assert rung(ladder, [50] * 4, room=9000) == (4, "off")


def test_evaluation_splits_what_killed_training_but_is_not_clamped_for_it():
    killed = [Piece(4, 500, "on", True), *[Piece(1, 900, "off", True)] * 2]
    evaluating = Ladder(4, PADDED, ["off"], LAYERS, lethal_pieces(killed, False, "off"))
    evaluating.note_budget(1000, 1000, math.inf)
    assert rung(evaluating, [450] * 4, room=9000) == (2, "off")
    assert evaluating.lethal_clamps({0: 900}, 100) == {}


def test_only_a_second_kill_of_a_lone_sample_clamps():
    alone = Piece(1, 900, "on", True)
    assert new_ladder(lethal=[alone]).lethal_clamps({0: 900}, 100) == {}
    assert new_ladder(lethal=[alone] * 2).lethal_clamps({0: 900, 1: 400}, 100) == {0: 100}


def test_kills_at_two_lengths_clamp_only_what_is_as_long_as_both():
    ladder = new_ladder(lethal=[Piece(1, 120, "on", True), Piece(1, 3000, "on", True)])
    assert ladder.lethal_clamps({0: 130, 1: 2000, 2: 3000}, 100) == {2: 100}


def test_a_failed_row_has_the_smaller_pieces_of_its_step_run_as_usual():
    _, plan = take_step(new_ladder(packing=Packing(math.inf, 500)), [2000] + [100] * 12, room=600)
    assert [part.layers for part in plan.parts] == [LAYERS, 0, 0, 0]


def test_rows_too_long_to_be_joined_are_padded_together():
    packing, lengths = Packing(joins_up_to=512), [600, 100, 700, 200]
    assert packing.pieces(lengths, 4) == [[2, 0], [3, 1]]
    assert (packing.tokens([700, 600]), packing.tokens([200, 100])) == (1400, 300)
