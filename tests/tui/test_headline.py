"""The verdict line and the digest."""

import pytest

from moro_core.run import events
from moro_core.run.state import RunState
from moro_tui.app import MoroApp
from moro_tui.headline import headline
from moro_tui.link import Link
from tests.support.preferences import pairs
from tests.tui.conftest import comes_to_show, shows


@pytest.mark.parametrize(
    ("losses", "says"),
    [
        ([2.0], "Too early"),
        ([2.0, 1.5, 1.2], "Learning: validation 2.00 → 1.20"),
        ([2.0, 2.0, 1.995], "Flat so far"),
        ([2.0, 1.2, 1.2, 1.199, 1.2], "Flat since step 100"),
        ([2.0, 1.5, 1.2, 1.4], "Overfitting since step 200"),
        ([2.0, 2.5], "Getting worse"),
    ],
)
def test_the_verdict_follows_the_held_out_loss(losses, says):
    state = RunState()
    for position, loss in enumerate(losses):
        state.apply(events.Validation(step=100 * position, loss=loss, rows=50))
    assert headline(state).verdict.startswith(says)
    state.apply(events.Divergence(step=500, kind="nan", message="the loss is nan"))
    assert headline(state).verdict == "Being rescued: the loss is nan at step 500."


async def test_a_preference_run_shows_its_rewards(tuning):
    tuning.write(pairs(80))
    run = tuning.train({"training.objective": "dpo", "training.max_steps": 12, "evaluation.prompts": 0})
    async with MoroApp(Link(run.run)).run_test(size=(160, 40)) as pilot:
        shown = await comes_to_show(pilot, "Finished, and improved")
        assert all(part in shown for part in (", reward accuracy ", "Reward accuracy ", "Reward margin "))

    state = run.state
    state.finished, state.state, state.validations[-1].chosen_likelihood = None, "training", 0.4
    assert headline(state).verdict.startswith("Collapsing")


async def test_the_digest_tells_only_what_has_happened_since_the_last_look(tuning):
    tuning.settings |= {"training.learning_rate": 1e-2, "evaluation.prompts": 0}
    run = tuning.train(inject=["oom@3"], stop_after=10)
    async with MoroApp(Link(run.run)).run_test(size=(80, 24)) as pilot:
        shown = await comes_to_show(pilot, "In all: 1 drill healed, no data lost.")
        assert "The run is stopped. Press R to resume it." in shown
    tuning.train(inject=["nan@15", "nan@25"])
    async with MoroApp(Link(run.run)).run_test(size=(160, 40)) as pilot:
        shown = await comes_to_show(pilot, "Since ")
        assert all(part in shown for part in ("Finished, and improved", ": 20 steps, validation", "2 drills healed"))
        assert "★30" in shown and "Since " in await shows(pilot, "7")
