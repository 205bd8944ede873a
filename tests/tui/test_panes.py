import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moro_core.run import events
from moro_tui.app import MoroApp
from moro_tui.link import Link
from moro_tui.panes import braille
from moro_tui.panes.heal_log import HealLog
from moro_tui.panes.plot import Axes, Series
from moro_tui.panes.scale import Scale
from tests.support.models import write_model
from tests.tui.conftest import screen_text, until


@pytest.mark.parametrize("size", [(80, 24), (250, 70)])
async def test_the_four_panes_show_a_healed_run(monitor, size):
    async with monitor({"project.name": "[b]old"}, size, inject=["nan@4"]) as pilot:
        await until(lambda: "AutoPeftModelForCausalLM" in screen_text(pilot.app))
        await pilot.press("escape")
        await until(lambda: "[SUCCESS]" in screen_text(pilot.app))
        shown = screen_text(pilot.app)
    for expected in ("[b]old", "DONE", "10/10", "Loss 5.", "▼5", "┃", "margin 1,024 MB", "✓ 5 Roll back ×1"):
        assert expected in shown


@pytest.mark.parametrize(("size", "shown"), [((64, 24), "3 Streaming ×1"), ((80, 24), "3 Recompute ×1  streaming")])
async def test_the_ladder_names_the_rung_in_use(shop, size, shown):
    model = write_model(shop.folder / "model", num_hidden_layers=4)
    with shop.running({"model.name": str(model), "model.offload": True}) as run:
        async with MoroApp(Link(run=run.run)).run_test(size=size) as pilot:
            await until(lambda: shown in screen_text(pilot.app))
            assert f"● {shown}" in screen_text(pilot.app)


@pytest.mark.parametrize(
    ("settings", "says"), [({"model.name": "nobody/nothing"}, "not in the cache"), ({"dataset.source": "[x]"}, "[x]")]
)
async def test_a_failure_is_a_readable_message(monitor, settings, says):
    async with monitor(settings) as pilot:
        await until(lambda: "The run could not go on" in screen_text(pilot.app))
        assert says in pilot.app.screen.sections[0][1]
        await pilot.press("q")
        await until(lambda: pilot.app.return_code is not None)
        assert pilot.app.link.trainer.exit_code == 2


async def test_the_heal_log_follows_the_tail_until_it_is_scrolled(shop):
    with shop.running({"training.save_steps": 1}) as run:
        async with MoroApp(Link(run=run.run)).run_test(size=(80, 24)) as pilot:
            log = pilot.app.screen.query_one(HealLog)
            await until(lambda: log.scroll_y == log.max_scroll_y > 20)
            await pilot.press("pageup")
            await pilot.pause()
            held_at, lines = log.scroll_y, len(log.entries)
            await until(lambda: len(log.entries) > lines + 10)
            assert 0 < log.scroll_y == held_at
            await pilot.press("end")
            lines = len(log.entries)
            await until(lambda: len(log.entries) > lines + 10 and log.scroll_y == log.max_scroll_y)


def test_a_one_step_spike_shows_among_a_million_steps():
    losses = np.zeros(10**6)
    losses[[500_000, 7]] = 1, np.nan
    cells = braille.plot(np.linspace(0, 1, len(losses)), losses, 40, 5)
    assert np.count_nonzero(cells[0]) == 1 and cells[-1].all()


@given(st.floats(-1e4, 1e6), st.floats(0, 1e6), st.sampled_from([1e-9, 1e-4, 1]), st.integers(1, 60), st.booleans())
def test_a_scale_covers_its_values_and_has_short_round_ticks(low, span, unit, rows, log):
    low, high = round(low, 3) * unit, round(low + span, 3) * unit
    scale = Scale.of(low, high, rows, log=log)
    assert all(-1e-9 <= share <= 1 + 1e-9 for share in scale.shares(np.array([low, high])))
    for value, label in scale.ticks.items():
        assert not label or (len(label) <= 6 and float(label.replace(",", "")) == pytest.approx(value, rel=1e-9, abs=0))


@pytest.mark.parametrize("height", range(2, 12))
def test_a_point_is_drawn_on_the_curve_that_passes_through_it(height):
    def cells(steps, mark):
        rows = Axes(0, 3000, 40, height).rows([Series(steps, 2 + np.cos(steps / 3000 * np.pi), "", mark)])
        return {(y, x) for y, row in enumerate(rows) for x, each in enumerate(row.plain[7:]) if each != " "}

    few = np.arange(0, 3001.0, 100)
    assert {x for _, x in cells(few, "•")} >= {0, 39}
    assert cells(few, "•") <= cells(few, "") and cells(few, "•") <= cells(np.arange(3001.0), "•")


async def test_the_gauge_shows_a_gpu_with_its_cache_its_vitals_and_its_neighbours(shop):
    run = shop.train()
    cards = [
        events.Gpu(name="RTX 4080", index=0, temperature_c=71, use_percent=96, power_w=250),
        events.Gpu(name="RTX 4080", index=1, total_mb=16376, used_mb=2048),
    ]
    sizes = {"total_mb": 16000, "others_mb": 2048, "margin_mb": 1024, "usable_mb": 12928, "used_mb": 0}
    readings = [
        events.Budget(device="RTX 4080", label="VRAM", declared_mb=None, **sizes),
        events.Health(gpus=cards, ram_total_mb=1, ram_available_mb=1, disk_free_mb=None),
        msgspec.structs.replace(run.state.last_step, step=11, memory_mb=6144, cache_mb=1024),
    ]
    with run.run.events.open("ab") as journal:
        journal.writelines(map(events.encode, readings))
    async with MoroApp(Link(run.run)).run_test(size=(130, 40)) as pilot:
        await until(lambda: "GPU 1" in screen_text(pilot.app), seconds=10)
        for expected in (
            "VRAM 6.0 GB of 12.6 GB usable · 71°C · 96% · 250 W",
            "▒█",
            "█▚",
            "cache 1.0 GB",
            "others 2.0",
        ):
            assert expected in screen_text(pilot.app)
