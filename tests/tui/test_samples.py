"""Finding and excluding rows, and reading the answers."""

from moro_core.run.hardness import samples_of_step
from moro_tui.app import MoroApp
from moro_tui.link import Link
from tests.support.workshop import orders
from tests.tui.conftest import comes_to_show, shows, until

GARBLED = {"text": "qz[/b]X \x1b[2J|9_~ Jk^w"}


async def test_the_hardest_row_is_shown_as_text_and_is_excluded_with_its_price(tuning):
    tuning.write([*orders(16), GARBLED, *orders(23, seed=1)])
    with tuning.running({"dataset.validation_ratio": 0, "training.save_steps": 10**6}) as run:
        await until(lambda: len(run.losses) > 10)
        run.command("pause")
        async with MoroApp(Link(run.run)).run_test(size=(80, 24)) as pilot:
            await pilot.press("6")
            assert r"q⟦z[/b]X \x1b[2J|9_~" in await comes_to_show(pilot, "─ data.jsonl:17 ─")
            assert f"Back to step 0: {run.state.step} steps" in " ".join(
                (await shows(pilot, "E")).replace("│", "").split()
            )
            await pilot.press("n", "e", "y")
            await comes_to_show(pilot, "✗ excluded")
            assert not run.events("rollback")
            await pilot.press("E", "y")
            await until(lambda: len(run.events("command", action="exclude")) == 2)
    assert run.column("rollback", "to_step") == [0] and run.state.excluded_rows == ["data.jsonl:17"]


async def test_the_cursor_stops_at_a_rejected_step_and_enter_shows_the_picked_steps_rows(shop):
    run = shop.train(inject=["nan@9"])
    hardest = {step: f"data.jsonl:{samples_of_step(run.run, step)[0].line} " for step in (8, 9)}
    async with MoroApp(Link(run.run)).run_test(size=(120, 40)) as pilot:
        assert "Its hardest row" in await shows(pilot, "enter")
        assert "Step 9 ✗ rejected" in await shows(pilot, "escape", "left", "left", "left")
        await pilot.press("enter")
        assert "the attempt that was rejected" in await comes_to_show(pilot, hardest[9])
        shown = await shows(pilot, "escape", "left")
        assert f"Gradient norm {run.state.curve.grad_norms[7]:.2f}" in shown, "the small charts share the cursor"
        await pilot.press("enter")
        assert "Step 8, the highest loss first" in await comes_to_show(pilot, hardest[8])


async def test_the_answers_stand_side_by_side(asking):
    async with MoroApp(Link(asking.train().run)).run_test(size=(80, 24)) as pilot:
        shown = await shows(pilot, "7")
        assert all(part in shown for part in ("Reference", "Base", "Step 30", "✓"))
        assert "Step 15" not in shown and "Step 15" in await shows(pilot, "left")
