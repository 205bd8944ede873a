from moro_tui.app import MoroApp
from moro_tui.link import Link
from tests.tui.conftest import screen_text, until


async def test_the_pane_shows_each_worker_and_d_drains_the_chosen_one(cluster):
    cluster.launch("--nproc-per-node", 2, "--spares", 1)
    cluster.begins_with(training=2, spares=1)
    pids, app = cluster.pids, MoroApp(Link(cluster.run.run))
    async with app.run_test(size=(140, 40)) as pilot:
        shown = ("2 with a rank, 1 spare", "0 leads", str(pids[1]), "tok/s", "0s ago", "lo up")
        await until(lambda: all(part in screen_text(app) for part in shown))  # speed and age change with each heartbeat
        await pilot.press("d", "up", "d")
        assert "Drain worker 0?" in screen_text(app)
        await pilot.press("y")
        await until(lambda: "2 with a rank, no spare" in screen_text(app))
        await until(lambda: "Worker 0: Drained on request" in screen_text(app))
    assert cluster.pids[1] == pids[1]


async def test_one_worker_has_no_such_pane(monitor):
    async with monitor() as pilot:
        await pilot.press("d")
        assert not any(part in screen_text(pilot.app) for part in ("Workers", "Drain", "with a rank"))
