import asyncio
import time
from contextlib import asynccontextmanager

import pytest
from textual.pilot import Pilot

from moro_tui.app import MoroApp
from moro_tui.link import Link
from moro_tui.trainer_thread import TrainerThread
from tests.support.workshop import ENDLESS


async def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        await asyncio.sleep(0.05)
    return result


def screen_text(app):
    return "\n".join(strip.text for strip in app.screen._compositor.render_strips())


async def shows(pilot, *keys):
    await pilot.press(*keys)
    await pilot.pause()
    return screen_text(pilot.app)


async def comes_to_show(pilot, text):
    await until(lambda: text in screen_text(pilot.app))
    return screen_text(pilot.app)


@pytest.fixture(autouse=True)
def _idle_means_the_screens_thread(monkeypatch):
    """After each key the pilot waits for the whole process to be idle, which one with a trainer in it never is."""
    monkeypatch.setattr("textual._wait.process_time", time.thread_time)


@pytest.fixture(autouse=True)
def _a_press_lasts_until_its_keys_are_handled(monkeypatch):
    press = Pilot.press

    async def press_and_wait(pilot, *keys):
        await press(pilot, *keys)
        await until(lambda: pilot.app.key_order.is_idle or pilot.app.return_code is not None)

    monkeypatch.setattr(Pilot, "press", press_and_wait)


@pytest.fixture
def monitor(shop):
    """The app with a real trainer in its thread."""

    @asynccontextmanager
    async def open_monitor(settings=ENDLESS, size=(120, 40), **options):
        trainer = TrainerThread(lambda: shop.job(settings, **options))
        app = MoroApp(Link(trainer=trainer))
        try:
            async with app.run_test(size=size) as pilot:
                await until(lambda: app.link.state.step or trainer.ended)
                yield pilot
        finally:
            trainer.stop.request("by the test")
            trainer.join()

    return open_monitor
