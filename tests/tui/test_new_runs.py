"""Starting, cloning, queueing, comparing and using runs. Each is a `moro` command in a process of its own."""

import os
import shutil
import signal
from contextlib import suppress

import pytest

from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader
from moro_tui.app import MoroApp
from moro_tui.draft import Draft
from moro_tui.link import Link
from tests.support.by_hand import questions
from tests.tui.conftest import comes_to_show, shows, until


@pytest.fixture(autouse=True)
def _no_supervisor_is_left(shop):
    yield
    for run in RunDirectory.all_here():
        if run.has_trainer() and (started := RunReader(run).catch_up().started) and started.supervisor_pid:
            with suppress(ProcessLookupError):
                os.kill(started.supervisor_pid, signal.SIGKILL)


async def test_a_newcomer_is_led_from_a_file_to_a_run(shop):
    rows = "".join(f"What comes after {number}?;It is {number + 1}, I think.\n" for number in range(40))
    (shop.folder / "my rows.csv").write_text(f"Customer says;We reply\n{rows}")
    async with MoroApp(None).run_test(size=(80, 24)) as pilot:
        await comes_to_show(pilot, "my rows.csv")
        await pilot.press(*"rows", "enter")
        assert "⟦It is 1, I think." in await comes_to_show(pilot, "40 rows of Customer says/We reply")
        await pilot.press("enter")
        pilot.app.focused.value = shop.settings["model.name"]
        await pilot.press("enter")
        await comes_to_show(pilot, "It fits")
        await pilot.press("down", "1", "enter")
        await comes_to_show(pilot, "Finished")
    settings = shop.record("my rows").state.settings
    assert (settings["training.epochs"], settings["dataset.columns"]["completion"]) == (1, "We reply")


async def test_the_models_of_earlier_runs_are_offered_but_not_the_toy_of_a_demo(shop):
    toy = shutil.copytree(shop.settings["model.name"], shop.folder / "runs/demo/demo/toy")
    shop.train({"training.max_steps": 1})
    shop.train({"training.max_steps": 1, "model.name": str(toy)}, "demo")
    async with MoroApp(None).run_test(size=(80, 24)) as pilot:
        await pilot.press("N", *"data.jsonl", "enter")
        await comes_to_show(pilot, "rows of")
        await pilot.press("enter")
        offered = [str(option.prompt) for option in pilot.app.screen.query_one("OptionList").options]
    assert [each for each in offered if "used here" in each] == [f"{shop.settings['model.name']}  used here before"]


async def test_a_clone_takes_live_changes_and_exclusions_and_can_be_queued_and_cancelled(shop):
    with shop.running({"training.checkpoint_dir": "saves"}) as run:
        for command in (["pause"], ["set", "healing.spike_factor=5"], ["exclude", "data.jsonl:3"]):
            run.command(*command)
        async with MoroApp(Link(run.run)).run_test(size=(100, 30)) as pilot:
            assert "should be" in await shows(pilot, "C", *"fast", "enter")
            assert "--after runs/run" in await shows(pilot, "ctrl+u", *"3e-4")
            await pilot.press("enter")
            await comes_to_show(pilot, "Queued: it starts when run has ended")
            await pilot.press("S", "y")
            await comes_to_show(pilot, "The run is stopped")
    before, after = run.state.settings, shop.record("run-2").state.settings
    assert {key: value for key, value in after.items() if value != before[key]} == {
        "project.name": "run-2",
        "dataset.exclude": ["data.jsonl:3"],
        "training.learning_rate": 3e-4,
        "training.checkpoint_dir": f"{shop.folder}/saves-run-2",
    }


def test_saved_thresholds_do_not_change_a_clone(shop):
    run = shop.train(stop_after=1)
    (shop.folder / "runs/saved-thresholds.toml").write_text("[training]\nlearning_rate = 0.5")
    assert Draft.like(run.run, run.state).settings().learning_rate == 1e-3


async def test_the_better_of_two_runs_is_asked_and_exported(asking, monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "verbose")
    asking.train({"evaluation.prompts": 0}, "fast")
    asking.train({"training.learning_rate": 1e-5, "training.max_steps": 2, "evaluation.prompts": 0}, "slow")
    async with MoroApp(None).run_test(size=(80, 24)) as pilot:
        latest_first, best_first = await shows(pilot), await shows(pilot, "s")
        assert latest_first.index("slow") < latest_first.index("fast") and "improved" in latest_first
        assert best_first.index("fast") < best_first.index("slow")
        shown = await shows(pilot, "o")
        assert "fast has the lowest" in shown and "training.learning_rate" in shown and "project.seed" not in shown
        row = questions(1)[0]
        await pilot.press("a")
        pilot.app.focused.value = row["prompt"]
        await pilot.press("enter")
        await comes_to_show(pilot, row["completion"].strip())
        await until(lambda: "Answering" not in pilot.app.screen.query_one("#status").content)
        assert "  GOMP_SPINCOUNT = '0'" in pilot.app.screen._process.messages  # or it would stall a trainer
        await pilot.press("escape", "X", "enter")
        await comes_to_show(pilot, "✓ Done")
    assert (asking.folder / "fast-model/adapter_config.json").is_file()
