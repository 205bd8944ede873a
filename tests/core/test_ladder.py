"""The ladder's decisions, against a memory that is only a number."""

from hypothesis import given
from hypothesis import strategies as st

from moro_core.config.settings import HealingSettings
from moro_core.healing.detector import Detector
from moro_core.healing.ladder import QUIET_STEPS, Clamp, Ladder, Plan, Split, SwitchRecompute, TryAgain
from moro_core.run.events import Piece
from moro_core.run.faults import OutOfMemory


def new_ladder(batch_size=4):
    ladder = Ladder(batch_size, ["off", "on"])
    ladder.note_budget(1000, 1000)
    return ladder


def take_step(ladder, lengths, room, flush_could_help=False):
    """Returns the remedies, and the plan that fitted or None."""
    climb, remedies = ladder.climb(lengths, clamp_length=100), []
    while True:
        plan = climb.plan
        rows = sorted(((plan.clamps.get(index, length), index) for index, length in enumerate(lengths)), reverse=True)
        (longest, sample), count = rows[0], min(plan.micro_batch, len(rows))
        if longest * count <= room * (4 if plan.recompute == "on" else 1):
            ladder.fitted(climb, longest)
            return remedies, plan
        fault = OutOfMemory("forward", "", count, longest, sample if count == 1 else None)
        if (remedy := climb.remedy(fault, flush_could_help)) is None:
            return remedies, None
        remedies.append(remedy)
        if isinstance(remedy, Clamp):
            climb.come_down([climb.plan.clamps.get(index, length) for index, length in enumerate(lengths)])
        assert len(remedies) < 500


def test_the_levels_come_in_order():
    remedies, _ = take_step(new_ladder(), [10, 900, 10, 10], room=15, flush_could_help=True)
    assert remedies[:6] == [TryAgain(), Split(4, 2), Split(2, 1), SwitchRecompute("on"), TryAgain(2.0), Clamp(1, 100)]
    assert [each for each in remedies[6:] if isinstance(each, Clamp)] == [Clamp(1, 50)]


def test_an_odd_micro_batch_is_halved_upwards():
    assert take_step(new_ladder(5), [10] * 5, room=10)[0] == [Split(5, 3), Split(3, 2), Split(2, 1)]


def test_only_the_steps_that_need_a_remedy_pay_for_it():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    assert take_step(ladder, [100] * 4, room=700) == ([], Plan(4, "off"))
    assert take_step(ladder, [320] * 4, room=700) == ([], Plan(2, "off"))


def test_failures_are_forgotten_after_a_quiet_stretch():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    sizes = [take_step(ladder, [300] * 4, room=9000)[1].micro_batch for _ in range(QUIET_STEPS + 1)]
    assert sizes == [2] * QUIET_STEPS + [4]


def test_failures_are_forgotten_when_memory_comes_free():
    ladder = new_ladder()
    take_step(ladder, [300] * 4, room=700)
    ladder.note_budget(1500, 1500)
    assert ladder.climb([300] * 4, 100).plan == Plan(4, "off")


def test_a_clamp_is_never_made_on_a_prediction():
    ladder = new_ladder()
    take_step(ladder, [900], room=100)
    assert not take_step(ladder, [900], room=900)[1].clamps


def test_a_neighbour_is_waited_for_a_minute_but_only_once():
    ladder = new_ladder()
    ladder.note_budget(400, 1000)
    waits = [
        [each.wait_seconds for each in take_step(ladder, [900], 100)[0] if isinstance(each, TryAgain)] for _ in "12"
    ]
    assert (sum(waits[0]), sum(waits[1])) == (60, 2)


@given(st.lists(st.tuples(st.lists(st.integers(2, 5000), min_size=1, max_size=9), st.integers(0, 9000)), max_size=6))
def test_every_climb_ends_and_clamps_only_what_cannot_fit_alone(steps):
    ladder = new_ladder(batch_size=7)
    for lengths, room in steps:
        _, plan = take_step(ladder, lengths, room)
        assert plan is not None or room * 4 < 16
        assert all(lengths[sample] > room * 4 for sample in (plan.clamps if plan else ()))


def detector_after(*losses):
    detector = Detector(HealingSettings())
    for step, loss in enumerate(losses, start=1):
        detector.accept(step, loss)
    return detector


def test_the_average_is_not_biased_towards_zero():
    assert abs(detector_after(2.0).history.ema - 2.0) < 1e-12


def test_a_spike_must_pass_both_the_factor_and_the_floor():
    assert detector_after(*[1.0] * 9).judge(3.1, 1.0).kind == "spike"
    assert detector_after(*[1.0] * 9).judge(2.9, 1.0) is None
    assert detector_after(*[0.01] * 9).judge(0.4, 1.0) is None
    assert detector_after(1.0).judge(3.1, 1.0) is None, "warming up"


def test_a_piece_that_got_a_process_killed_is_never_tried_again():
    ladder = Ladder(4, ["off", "on"], [Piece(4, 500, "off", True)])
    for _ in range(QUIET_STEPS + 1):
        assert take_step(ladder, [450] * 4, room=9000) == ([], Plan(2, "off"))
    assert take_step(ladder, [50] * 4, room=9000) == ([], Plan(4, "off"))


def test_only_a_second_kill_of_a_lone_sample_clamps():
    alone = Piece(1, 900, "on", True)
    assert Ladder(4, ["off", "on"], [alone]).lethal_clamps({0: 900}, 100) == {}
    assert Ladder(4, ["off", "on"], [alone] * 2).lethal_clamps({0: 900, 1: 400}, 100) == {0: 100}
