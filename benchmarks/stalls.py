"""The stall from a fault to the next finished step, with real workers and a tiny model, as a Markdown table.

python benchmarks/stalls.py [--repeats N] [--model NAME] [--one-worker]
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.cluster import Cluster
from tests.support.models import write_model
from tests.support.workshop import Workshop

Fault = Callable[[Cluster], object]


def kill_a_follower(cluster: Cluster) -> None:
    os.kill(cluster.followers[0], signal.SIGKILL)


def kill_the_leader(cluster: Cluster) -> None:
    os.kill(cluster.leader, signal.SIGKILL)


def drain(*, leads: bool) -> Fault:
    def send(cluster: Cluster) -> None:
        rank = next(each.rank for each in cluster.workers if each.leads == leads and each.rank is not None)
        cluster.run.command("drain", str(rank))

    return send


CASES: dict[str, tuple[str, int, Fault]] = {
    "`replace` with a spare, `kill -9` of a follower": ("replace", 1, kill_a_follower),
    "`replace` with a spare, `kill -9` of the leader": ("replace", 1, kill_the_leader),
    "A drain of a follower, with a spare": ("replace", 1, drain(leads=False)),
    "A drain of the leader, with a spare": ("replace", 1, drain(leads=True)),
    "`elastic`, `kill -9` of a follower": ("elastic", 0, kill_a_follower),
    "`restart`, `kill -9` of a follower": ("restart", 0, kill_a_follower),
}


def stall(model: Path | str, recovery: str, spares: int, fault: Fault) -> float:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        cluster = Cluster(Workshop(Path(folder), model), cold=True)
        cluster.configure({"cluster.recovery": recovery})
        try:
            cluster.launch("--nproc-per-node", 2, "--spares", spares)
            cluster.begins_with(training=2, spares=spares)
            began, groups = time.time(), len(cluster.run.events("regrouped"))
            fault(cluster)
            cluster.until(lambda: len(cluster.run.events("regrouped")) > groups)
            met = cluster.run.events("regrouped")[groups]["time"]
            return cluster.until(lambda: [at for at in cluster.run.column("step", "time") if at > met])[0] - began
        finally:
            cluster.end()


def restart_of_one_worker(model: Path | str) -> tuple[float, float, float]:
    """Return the seconds to the first step, those from `kill -9` to the next step, and the standby's own MB of RAM."""
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        cluster, launched = Cluster(Workshop(Path(folder), model), cold=True), time.time()

        def first_step_after(moment: float) -> float:
            return cluster.until(lambda: [at for at in cluster.run.column("step", "time") if at > moment])[0]

        try:
            supervisor = psutil.Process(cluster.launch().pid)
            cold, worker = first_step_after(launched) - launched, cluster.run.state.started.pid
            with cluster.paused():
                [standby] = cluster.until(lambda: [each for each in supervisor.children() if each.pid != worker])
                cluster.until(lambda: not standby.cpu_percent(1))
            standby_mb, killed = standby.memory_full_info().uss / 2**20, time.time()
            os.kill(worker, signal.SIGKILL)
            restarted = cluster.until(lambda: cluster.run.column("restart", "time"))[0]
            return cold, first_step_after(restarted) - killed, standby_mb
        finally:
            cluster.end()


def row(name: str, values: Sequence[float]) -> str:
    least, median, most = (f"{measure(values):.1f}" for measure in (min, statistics.median, max))
    return f"| {name} | {median} ({least}–{most}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--model")
    parser.add_argument("--one-worker", action="store_true", help="leave out the cases with several")
    options = parser.parse_args()
    print("| Fault | Seconds to the next step (range) |\n|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_model(Path(folder, "tiny"))
        cold, warm, standby_mb = zip(*(restart_of_one_worker(model) for _ in range(options.repeats)), strict=True)
        print(row("One worker, a cold start (for comparison)", cold))
        print(row("One worker, `kill -9`", warm), flush=True)
        if not options.one_worker:
            for name, case in CASES.items():
                print(row(name, [stall(model, *case) for _ in range(options.repeats)]), flush=True)
    print(f"\nThe standby holds {statistics.median(standby_mb):.0f} MB of RAM that it shares with no other process.")


if __name__ == "__main__":
    main()
