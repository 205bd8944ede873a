"""Each key changes a real running trainer."""

import asyncio
import os
import signal
from contextlib import closing

import pytest

from moro_core.run.commands import Mailbox
from moro_tui.app import MoroApp
from moro_tui.link import Link
from tests.support.workshop import ENDLESS
from tests.tui.conftest import screen_text, until


async def test_p_pauses_and_resumes(shop, monitor):
    run = shop.record()
    async with monitor() as pilot:
        await pilot.press("p")
        await until(lambda: "PAUSED" in screen_text(pilot.app))
        assert "p go on" in screen_text(pilot.app)
        steps = len(run.losses)
        await asyncio.sleep(0.4)
        assert len(run.losses) == steps
        await pilot.press("p")
        await until(lambda: len(run.losses) > steps)


async def test_c_saves_a_checkpoint(shop, monitor):
    async with monitor(ENDLESS | {"training.save_steps": 10**6}) as pilot:
        await pilot.press("c")
        [answer] = await until(lambda: shop.record().events("command", action="checkpoint"))
        assert shop.record().checkpoints == [0, answer["step"]]


@pytest.mark.parametrize("is_paused", [False, True])
async def test_at_a_restart_a_command_stays_pending_unless_it_died_with_the_trainer(cluster, is_paused):
    cluster.launch()
    cluster.until(lambda: cluster.run.losses)
    if is_paused:
        cluster.run.command("pause")
    run, app = cluster.run, MoroApp(Link(cluster.run.run))
    async with app.run_test(size=(140, 40), notifications=True) as pilot:
        await until(lambda: app.link.state.step)
        os.kill(pid := app.link.state.started.pid, signal.SIGSTOP)
        await pilot.press("c")
        with closing(Mailbox(run.run)) as mailbox:  # as the trainer does within a step
            assert len(mailbox.take()) == 1
        await pilot.press("+")
        os.kill(pid, signal.SIGKILL)
        await until(lambda: len(run.events("started")) == 2 and app.link.state.started.pid != pid)
        assert "checkpoint, set pending" in screen_text(app)
        await until(lambda: "died before it answered checkpoint" in screen_text(app))
        assert "pending" not in screen_text(app) and "answered set" not in screen_text(app)
    assert run.column("command", "action") == (["pause", "pause", "set"] if is_paused else ["set"])


async def test_r_rolls_back_only_when_confirmed(shop, monitor):
    run = shop.record()
    async with monitor(ENDLESS | {"training.save_steps": 10}) as pilot:
        state = pilot.app.link.state
        await until(lambda: 0 not in state.certified and state.certified)
        await pilot.press("p")
        await until(lambda: state.state == "paused")
        target = (await until(lambda: run.state.certified == state.certified and state.certified))[-1]
        await pilot.press("r")
        assert f"Roll back to step {target}?" in screen_text(pilot.app)
        await pilot.press("n", "r", "y")
        await until(lambda: len(run.events("command")) > 1)
        assert run.column("command", "action") == ["pause", "rollback"]
        assert run.column("rollback", "to_step") == [target]
        await until(lambda: state.story.incidents)
        await pilot.pause()
        assert "Latest faults" not in screen_text(pilot.app)


async def test_plus_and_minus_move_the_margin_and_it_survives_a_resume(shop, monitor):
    run, settings = shop.record(), ENDLESS | {"memory.vram_gb": 6}
    async with monitor(settings) as pilot:
        await pilot.press("+", "+", "+", "-")
        await until(lambda: len(run.events("command")) == 4 and "margin 1,280 MB" in screen_text(pilot.app))
    async with monitor(settings):
        await until(lambda: len(run.events("ready")) == 2)
    assert run.events("budget")[-1]["usable_mb"] == 6144 - 1280


async def test_t_edits_the_thresholds(shop, monitor):
    run = shop.record()
    async with monitor(ENDLESS | {"training.max_steps": 10**6}) as pilot:
        await pilot.press("t", *"0.5", "enter")
        assert "should be greater than 1" in screen_text(pilot.app)
        await pilot.press("ctrl+u", "4", "tab", *"0.5", "tab", *"50", "tab", *"900", "enter")
        [answer] = await until(lambda: run.events("command"))
        await until(lambda: "at 4 × ema" in screen_text(pilot.app) and "p50 = 28" in screen_text(pilot.app))
    assert answer["changes"] == {
        "healing.spike_factor": 4,
        "healing.lr_backoff": 0.5,
        "healing.clamp_percentile": 50,
        "memory.safety_margin_mb": 900,
    }
    step = run.finished["step"]
    shop.train(ENDLESS, inject=[f"nan@{step + 1}"], stop_after=step + 1)
    assert run.column("rollback", "lr_scale") == [0.5]


async def test_q_asks_first_and_saves(shop, monitor):
    run = shop.record()
    async with monitor() as pilot:
        await pilot.press("q", "n")
        steps = len(run.losses)
        await until(lambda: len(run.losses) > steps + 3)
        await pilot.press("q", "y")
        await until(lambda: pilot.app.return_code is not None)
        assert (run.finished["status"], run.checkpoints[-1]) == ("stopped", len(run.losses))


async def test_question_mark_lists_the_keys(monitor):
    async with monitor() as pilot:
        await pilot.press("?")
        assert "Zoom in" in screen_text(pilot.app)
        await pilot.press("pagedown")
        await until(lambda: "Edit the healing thresholds" in screen_text(pilot.app))
