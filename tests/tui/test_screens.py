"""Looking at runs: the chart's controls, the log's, the other screens, and preferences."""

import json
import tomllib

import pytest

from moro_core.cli.train_options import TrainOptions
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_tui import actions
from moro_tui.app import MoroApp
from moro_tui.link import Link
from moro_tui.panes.chart import Chart
from moro_tui.panes.heal_log import HealLog
from moro_tui.preferences import Preferences
from moro_tui.replay import Replay
from tests.support.workshop import text_of, texts, wait_until
from tests.tui.conftest import screen_text, shows, until


@pytest.fixture
def healed(shop):
    shop.write([*texts(39), {"text": "[/b] " + text_of(90)}])
    settings = {"training.max_steps": 40, "training.save_steps": 10, "dataset.max_seq_length": 64}
    return shop.train(settings, inject=["oom@3", "spike@28"])


async def test_the_chart_switches_zooms_pans_and_reads_values(healed):
    async with MoroApp(Link(healed.run)).run_test(size=(140, 40)) as pilot:
        chart = pilot.app.screen.view
        assert "✗" in await shows(pilot), "the rejected spike"
        assert f"Step 38 · Loss {healed.state.curve.losses[37]:.2f}" in await shows(pilot, "left", "left", "left")
        await pilot.press("z", "z")
        first, last = chart.window
        assert first <= 38 <= last and last - first == 10
        await pilot.press("[")
        assert chart.window[0] < first
        for name in ("Learning rate", "Gradient norm", "Tokens/s", "Memory", "Loss"):
            assert name in await shows(pilot, "m")
        assert "· log" in await shows(pilot, "0", "l", "h")
        await pilot.click(Chart, offset=(10, 5))
        assert chart.cursor.step in (1, 2)
        assert "Heal log" not in await shows(pilot, "f")
        assert "Heal log" in await shows(pilot, "escape")


async def test_the_log_filters_searches_and_explains(healed):
    async with MoroApp(Link(healed.run)).run_test(size=(120, 40)) as pilot:
        shown = await shows(pilot, "/", *"oom", "enter")
        assert "RAM OOM at step 3" in shown and "[SUCCESS]" not in shown
        shown = await shows(pilot, "up", "enter")
        assert all(
            part in shown
            for part in ("Out of memory", "Which sample", '{"text": ', "Flushed the heap", "0 steps redone")
        )
        assert "[SUCCESS]" in await shows(pilot, "escape", "escape")
        await pilot.press("ctrl+f", *"level 5", "enter")
        log = pilot.app.screen.query_one(HealLog)
        assert "Level 5" in log.entries[log.chosen].line
        assert "7 steps redone" in await shows(pilot, "enter")


@pytest.mark.parametrize("size", [(60, 16), (160, 48)])
async def test_each_screen_shows_its_part(healed, size):
    async with MoroApp(Link(healed.run)).run_test(size=size) as pilot:
        assert not [line for line in (await shows(pilot)).splitlines() if "margin" in line and "…" in line]
        for key, expected in {
            "1": "◆ certified",
            "2": "data.jsonl:40",
            "3": "available of",
            "4": "project.seed",
            "5": "unmeasured",
            "6": "Hardest rows",
            "7": "no row is held out",
            "8": "runs here",
        }.items():
            assert expected in await shows(pilot, key)
            if key in "178" and size[0] < 80:  # a table, a screen of text, and the list of runs
                assert "This screen" in await shows(pilot, "?")
                assert "Search for commands" in await shows(pilot, "escape", ":")
                assert "Filter" in await shows(pilot, "escape", "/")
                await pilot.press("escape")
        await pilot.press("escape")
        shown = await shows(pilot, "4", "/", *"save_st", "enter")
        assert "training.save_steps" in shown and "project.seed" not in shown
        await pilot.press("escape")
        assert "[/b]" in await shows(pilot, "2", "enter")


async def test_the_chart_gives_the_threshold_of_the_warm_up(shop):
    run = shop.train(stop_after=2)
    async with MoroApp(Link(run.run)).run_test(size=(160, 40)) as pilot:
        assert f"spike at {6 * run.state.curve.emas[-1]:.2f}" in await shows(pilot)


async def test_the_ledger_names_a_row_that_shares_its_line_and_shows_it_in_the_runs_encoding(shop):
    rows = [*texts(7), {"text": "слива " * 20}]
    (data := shop.folder / "rows.json").write_bytes(json.dumps(rows, ensure_ascii=False).encode("koi8-r"))
    run = shop.train({"dataset.source": str(data), "dataset.encoding": "koi8-r", "dataset.max_seq_length": 64})
    async with MoroApp(Link(run.run)).run_test(size=(120, 40)) as pilot:
        assert "rows.json:1:8" in await shows(pilot, "2")
        assert "слива" in await shows(pilot, "enter")


async def test_a_stop_that_could_not_be_sent_does_not_pass_for_one(shop):
    with shop.running() as run:
        run.command("pause")
        run.run.mailbox.unlink()
        async with MoroApp(link := Link(run.run, owns_run=True)).run_test(notifications=True) as pilot:
            await pilot.press("q", "y")
            await until(lambda: "Cannot send a command" in screen_text(pilot.app))
            assert not link.stopping and "PAUSED" in screen_text(pilot.app)


async def test_any_certified_checkpoint_can_be_rolled_back_to_and_thresholds_saved(shop):
    shop.config()
    config = (shop.folder / "moro.yaml").read_bytes()
    with shop.running({"training.save_steps": 10, "training.keep_checkpoints": 10**6}) as run:
        await until(lambda: 20 in run.state.certified)
        run.command("pause")
        async with MoroApp(Link(run.run)).run_test(size=(100, 40)) as pilot:
            shown = await shows(pilot, "1", "ctrl+end", "up", "enter")
            assert f"Back to step 10: {run.state.step - 10} steps, about" in shown
            await pilot.press("y", "escape", "t", *["tab"] * 4, *"5e-4", "tab", "7", "ctrl+s")
            await until(lambda: run.events("command", action="set", status="applied"))
    assert run.column("rollback", "to_step") == [10]
    assert tomllib.loads((shop.folder / "runs/saved-thresholds.toml").read_text())["training"]["save_steps"] == 7
    assert TrainOptions().prepare()().settings.learning_rate == 5e-4
    assert TrainOptions(assignments=["training.save_steps=9"]).prepare()().settings.training.save_steps == 9
    assert (shop.folder / "moro.yaml").read_bytes() == config


async def test_home_lists_overlays_and_opens_runs(shop, healed):
    shop.train(name="[b]other", stop_after=4)
    async with MoroApp(None).run_test(size=(100, 30)) as pilot:
        shown = await shows(pilot)
        assert all(part in shown for part in ("[b]other", "STOPPED", "DONE", "40/40", "█"))
        shown = await shows(pilot, "o")
        assert "1 [b]other" in shown and "2 run" in shown
        assert "Heal log" in await shows(pilot, "escape", "down", "enter")
        assert "Resume the run?" in await shows(pilot, "escape", "up", "R")


async def test_read_only_holds_for_every_run_that_is_opened_afterwards(shop):
    async with MoroApp(Link(shop.train(stop_after=1).run, read_only=True)).run_test(size=(100, 30)) as pilot:
        assert "runs here" in await shows(pilot, "8", "R", "N", "C") and len(pilot.app.screen_stack) == 2
        shown = await shows(pilot, "enter", "R")
        assert "read-only" in shown and "Resume the run?" not in shown


async def test_replay_plays_pauses_and_jumps_from_heal_to_heal(healed):
    replay = Replay(healed.run)
    replay.playing = False
    async with MoroApp(replay).run_test(size=(120, 30)) as pilot:
        for key, step in ((".", 3), (".", 21), (",", 3)):
            await pilot.press(key)
            assert replay.state.step == step
        assert "replay ‖ 16×" in await shows(pilot, ">")
        await pilot.press("space")
        await until(lambda: replay.state.state == "done")


async def test_own_themes_and_keys_are_used_and_the_theme_is_remembered(shop, healed):
    (folder := shop.folder / "config/moro/themes").mkdir(parents=True)
    (folder / "mine.toml").write_text('primary = "#123456"')
    (folder / "broken.toml").write_text('primry = "red"')
    (folder.parent / "keys.toml").write_text('ledger = "L"\nback = "B"')
    async with MoroApp(Link(healed.run)).run_test(size=(120, 30), notifications=True) as pilot:
        await until(lambda: "primary?" in screen_text(pilot.app))  # one word, wherever the long path wraps
        assert "Dropped" in await shows(pilot, "L")
        assert "Dropped" not in await shows(pilot, "B")
        await pilot.press("ctrl+p", *"mine")
        await until(lambda: "Theme: mine" in screen_text(pilot.app))
        await pilot.pause(0.3)
        await pilot.press("enter")
        await until(lambda: pilot.app.theme == "mine")
    assert MoroApp(None).theme == "mine"


async def test_a_map_of_keys_keeps_a_key_that_a_later_action_would_take(shop, healed):
    (folder := shop.folder / "config/moro").mkdir(parents=True)
    (folder / "keys.toml").write_text('ledger = "a"')
    async with MoroApp(Link(healed.run)).run_test(size=(140, 30)) as pilot:
        assert "a ask" not in await shows(pilot) and "Dropped" in await shows(pilot, "a")


def test_a_long_journal_is_skimmed_and_then_read_whole(healed, monkeypatch):
    monkeypatch.setattr("moro_tui.link._BYTES_WORTH_SKIMMING", 0)
    monkeypatch.setattr("moro_tui.link._LAST_BYTES_READ_WHOLE", -1)
    link, whole = Link(healed.run), healed.state
    link.poll()
    assert (link.state.state, link.state.step, link.state.checkpoints) == (whole.state, whole.step, whole.checkpoints)
    assert link.has_gaps and len(link.state.curve.steps) < 40
    assert wait_until(lambda: link.poll().starts_over)
    assert not link.has_gaps and vars(link.state.curve) == vars(whole.curve)


def test_steps_taken_in_together_fold_as_they_do_one_by_one(healed):
    one_by_one, together = RunState(), healed.state
    for event in (event for chunk in RunReader(healed.run).new_chunks() for event in chunk):
        one_by_one.apply(event)
    assert vars(together.curve) == vars(one_by_one.curve)
    assert together.story.incidents == one_by_one.story.incidents
    assert together.goodput == pytest.approx(one_by_one.goodput)


@pytest.mark.parametrize(
    ("file", "content", "says"),
    [
        ("keys.toml", 'pause = "ctrl-k"', "is no key"),
        ("keys.toml", 'pause = "/"', "both pause and filter"),
        ("themes/a.toml", '[variables]\nblock-cursor-text-style = "red"', "no part of a theme"),
    ],
)
def test_a_mistake_in_a_preference_is_named_and_passed_over(shop, file, content, says):
    (shop.folder / "config/moro/themes").mkdir(parents=True)
    (shop.folder / "config/moro" / file).write_text(content)
    preferences = Preferences({str(binding.id): binding.key for binding in actions.ALL})
    assert says in preferences.problems[0] and not preferences.keys and "a" not in preferences.themes
