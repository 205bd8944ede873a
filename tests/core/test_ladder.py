"""The ladder's decisions, against a memory that is only a number."""

import math
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moro_core.config.settings import HealingSettings
from moro_core.healing.climb import Clamp, Climb, Split, SwitchCheckpointing, TryAgain, WaitOutANeighbour
from moro_core.healing.ladder import QUIET_STEPS, Ladder, Limits, lethal_shapes
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.healing.spikes import LossHistory
from moro_core.run.events import MicroBatchShape
from moro_core.run.faults import OutOfMemory
from moro_core.run.rungs import MODES

LAYERS, PADDED, PACKED = 12, MicroBatchPlanner(), MicroBatchPlanner(packs_up_to=math.inf)
LIMITS = Limits(4, PADDED, 100)


def new_ladder(batch_size=4, planner=PADDED, room_mb=math.inf, lethal=(), modes=("off", "on"), **options):
    """Without a room, it learns from failures only. It carries the limits that its steps are planned with."""
    ladder = Ladder(modes, LAYERS, lethal, **options)
    ladder.limits = Limits(batch_size, planner, 100)
    ladder.note_budget(1000, 1000, room_mb)
    return ladder


def megabytes(micro_batch):
    """A token takes one, and a quarter of that with every layer recomputed."""
    return micro_batch.tokens * max(0.25, 1 - 0.9 * micro_batch.layers / LAYERS)


def take_step(ladder, lengths, room, flush_could_help=False):
    """Returns the remedies, and the plan that fitted or None."""
    climb, remedies = Climb(ladder, lengths, ladder.limits, {}), []
    while True:
        plan = climb.plan
        place, micro_batch = next(
            (each for each in enumerate(plan.micro_batches) if megabytes(each[1]) > room), (0, None)
        )
        if micro_batch is None:
            climb.note_success(max(map(megabytes, plan.micro_batches)))
            return remedies, plan
        sample, rows = micro_batch.rows[0], len(micro_batch.rows)
        length = plan.clamps.get(sample, lengths[sample])
        fault = OutOfMemory("forward", "", rows, length, sample if rows == 1 else None, position=place)
        if (remedy := climb.remedy(fault, flush_could_help)) is None:
            return remedies, None
        remedies.append(remedy)
        if isinstance(remedy, WaitOutANeighbour):
            return remedies, None
        if isinstance(remedy, Clamp):
            clamped = [climb.plan.clamps.get(index, each) for index, each in enumerate(lengths)]
            climb.start_from_the_bottom(clamped, ladder.limits)
        assert len(remedies) < 500


def rung(ladder, lengths, room):
    """Of a step that meets no failure."""
    remedies, plan = take_step(ladder, lengths, room)
    assert not remedies
    return plan.micro_batch_size, plan.checkpointing


def test_the_levels_come_in_order():
    remedies, _ = take_step(new_ladder(), [10, 900, 10, 10], room=15, flush_could_help=True)
    assert remedies[:6] == [
        TryAgain(),
        Split(4, 2),
        Split(2, 1),
        SwitchCheckpointing("on"),
        TryAgain(2.0),
        Clamp(1, 100),
    ]
    assert [each for each in remedies[6:] if isinstance(each, Clamp)] == [Clamp(1, 50)]


def test_an_odd_micro_batch_is_halved_upwards():
    assert take_step(new_ladder(5), [10] * 5, room=35)[0] == [Split(5, 3)]


def test_only_the_steps_that_need_a_remedy_pay_for_it():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    assert rung(ladder, [100] * 4, room=700) == (4, "off")
    assert rung(ladder, [320] * 4, room=700) == (2, "off")


def test_a_long_row_is_set_apart_and_recomputed_in_as_many_layers_as_it_needs_before_it_fails():
    ladder = new_ladder(planner=PACKED, room_mb=1000)
    take_step(ladder, [100] * 8, room=1000)
    for length, layers in ((900, 0), (1200, 4), (2000, 8)):
        remedies, plan = take_step(ladder, [length, *[100] * 8], room=1000)
        assert not remedies
        assert (plan.micro_batches[0].rows, plan.micro_batches[0].layers) == ([0], layers)
        assert [(len(micro_batch.rows), micro_batch.layers) for micro_batch in plan.micro_batches[1:]] == [(4, 0)] * 2


def test_a_peak_that_is_mostly_noise_predicts_nothing():
    ladder = new_ladder(room_mb=1000)
    Climb(ladder, [5], ladder.limits, {}).note_success(growth_mb=40)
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


@pytest.mark.parametrize(
    ("has_fitted", "usable", "length", "waits"),
    [(True, 400, 900, True), (False, 400, 3000, True), (False, 400, 90_000, False), (False, 980, 3000, False)],
    ids=["it has fitted", "it would fit", "it would not fit anyway", "the neighbour is small"],
)
def test_a_neighbour_is_waited_out_if_it_is_what_keeps_a_row_from_fitting(has_fitted, usable, length, waits):
    ladder = new_ladder(room_mb=900)
    take_step(ladder, [length if has_fitted else 200], room=900)
    ladder.note_budget(usable, 1000, usable - 100)
    remedies, _ = take_step(ladder, [length], room=100)
    assert [isinstance(remedies[-1], WaitOutANeighbour), any(isinstance(each, Clamp) for each in remedies)] == [
        waits,
        not waits,
    ]


def test_a_neighbour_that_wavers_restarts_neither_the_limit_nor_the_step():
    ladder, fault, waits = new_ladder(modes=["off"]), OutOfMemory("forward", "", 1, 900, 0), []
    take_step(ladder, [900], room=900)
    climb = Climb(ladder, [900], ladder.limits, {})
    for usable in (300, 500, 200):
        ladder.note_budget(usable, 1000, 0)
        waits.append(climb.remedy(fault, flush_could_help=False))
    assert waits == [WaitOutANeighbour(waits[0].since, mb) for mb in (300, 500, 500)]


def test_the_rungs_come_in_order_before_a_clamp_and_are_checked_only_when_needed():
    asked = []
    ladder = new_ladder(modes=MODES, may_use=lambda mode: asked.append(mode) or mode != "tiles")
    take_step(ladder, [100], room=100)
    assert not asked
    remedies, _ = take_step(ladder, [900], room=100)
    assert remedies[:6] == [
        *map(SwitchCheckpointing, ["on", "offload", "chunks", "streaming"]),
        TryAgain(2.0),
        Clamp(0, 100),
    ]


def test_rows_of_about_one_length_climb_together_and_not_one_restart_each(monkeypatch):
    fits = {"chunks": 0, "streaming": 0}
    monkeypatch.setitem(globals(), "megabytes", lambda each: fits.get(each.checkpointing, each.tokens))
    remedies, plan = take_step(new_ladder(1, modes=MODES), list(range(1000, 840, -10)), room=100)
    assert len(remedies) == 5 and {each.checkpointing for each in plan.micro_batches} == {"chunks"}


def test_after_a_kill_with_checkpointing_the_row_goes_to_the_top_and_only_kills_there_clamp():
    ladder = new_ladder(modes=MODES, lethal=[MicroBatchShape(1, 900, "on", True)] * 2)
    assert (rung(ladder, [900], room=9000)[1], ladder.lethal_clamps({0: 900}, LIMITS)) == ("streaming", {})
    at_the_top = MicroBatchShape(1, 900, "offload", True, rung="streaming")
    assert new_ladder(modes=MODES, lethal=[at_the_top] * 2).lethal_clamps({0: 900}, LIMITS) == {0: 100}


LENGTHS = st.lists(st.integers(2, 5000), min_size=1, max_size=20)
PLANNERS = st.builds(MicroBatchPlanner, st.sampled_from([0, 300, math.inf]), st.sampled_from([512, math.inf]))


@given(st.lists(st.tuples(LENGTHS, st.integers(0, 9000)), max_size=6), PLANNERS, st.sampled_from([-5, 900, math.inf]))
def test_every_climb_ends_and_clamps_only_what_cannot_fit_alone(steps, planner, believed_room):
    ladder = new_ladder(7, planner, believed_room)
    for lengths, room in steps:
        _, plan = take_step(ladder, lengths, room)
        assert plan is not None or room * 4 < 16
        assert all(lengths[sample] > room * 4 for sample in (plan.clamps if plan else ()))


@given(LENGTHS, PLANNERS, st.integers(1, 8), st.integers(0, 9000))
def test_every_row_is_in_one_micro_batch_and_only_a_lone_row_may_exceed_a_limit(lengths, planner, micro_batch, most):
    groups = [group.rows for group in planner.group(lengths, micro_batch, most)]
    assert sorted(row for group in groups for row in group) == list(range(len(lengths)))
    for group in ([lengths[row] for row in group] for group in groups if len(group) > 1):
        assert len(group) <= micro_batch and planner.tokens(group) <= min(most, planner.enough_tokens)
        assert group[0] == max(group) and len({length > planner.packs_up_to for length in group}) == 1


def judged_after(losses, loss):
    return reduce(LossHistory.after, losses, LossHistory()).judge(loss, 1.0, HealingSettings())


def test_the_average_is_not_biased_towards_zero():
    assert abs(LossHistory().after(2.0).ema - 2.0) < 1e-12


def test_a_spike_must_pass_both_the_factor_and_the_floor():
    assert judged_after([1.0] * 9, 3.1).kind == "spike"
    assert judged_after([1.0] * 9, 2.9) is None
    assert judged_after([0.01] * 9, 0.4) is None
    assert judged_after([1.0], 3.1) is None, "warming up"


def test_a_micro_batch_that_got_a_process_killed_is_never_tried_again():
    ladder = new_ladder(lethal=[MicroBatchShape(4, 500, "off", True)])
    for _ in range(QUIET_STEPS + 1):
        assert rung(ladder, [450] * 4, room=9000) == (2, "off")
    assert rung(ladder, [50] * 4, room=9000) == (4, "off")


def test_evaluation_splits_what_killed_training_but_is_not_clamped_for_it():
    killed = [MicroBatchShape(4, 500, "on", True), *[MicroBatchShape(1, 900, "off", True)] * 2]
    evaluating = new_ladder(lethal=lethal_shapes(killed, False, "off"), modes=["off"])
    assert rung(evaluating, [450] * 4, room=9000) == (2, "off")
    assert evaluating.lethal_clamps({0: 900}, LIMITS) == {}


def test_only_a_second_kill_of_a_lone_sample_clamps():
    alone = MicroBatchShape(1, 900, "on", True)
    assert new_ladder(lethal=[alone]).lethal_clamps({0: 900}, LIMITS) == {}
    assert new_ladder(lethal=[alone] * 2).lethal_clamps({0: 900, 1: 400}, LIMITS) == {0: 100}


def test_kills_at_two_lengths_clamp_only_what_is_as_long_as_both():
    ladder = new_ladder(lethal=[MicroBatchShape(1, 120, "on", True), MicroBatchShape(1, 3000, "on", True)])
    assert ladder.lethal_clamps({0: 130, 1: 2000, 2: 3000}, LIMITS) == {2: 100}


def test_a_failed_row_has_the_smaller_micro_batches_of_its_step_run_as_usual():
    _, plan = take_step(new_ladder(planner=MicroBatchPlanner(math.inf, 500)), [2000] + [100] * 12, room=600)
    assert [micro_batch.layers for micro_batch in plan.micro_batches] == [LAYERS, 0, 0, 0]


def test_rows_too_long_to_be_packed_are_padded_together():
    planner, lengths = MicroBatchPlanner(packs_up_to=512), [600, 100, 700, 200]
    assert [group.rows for group in planner.group(lengths, 4)] == [[2, 0], [3, 1]]
    assert (planner.tokens([700, 600]), planner.tokens([200, 100])) == (1400, 300)
