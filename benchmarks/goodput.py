"""Goodput while workers are killed at a steady rate, with real processes and a small model, as a Markdown table.

python benchmarks/goodput.py [--minutes N] [--model NAME] [--only TEXT]
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.cluster import Cluster
from tests.support.models import write_model
from tests.support.workshop import Workshop, texts

CALM_SECONDS = 20
SETTINGS = {"training.save_steps": 100, "training.batch_size": 4, "training.gradient_accumulation_steps": 3}


class Case(NamedTuple):
    name: str
    workers: int
    spares: int
    seconds_between_kills: int


CASES = (
    Case("One worker, a kill a minute", 1, 0, 60),
    Case("Three workers and a spare, a kill a minute", 3, 1, 60),
    Case("Three workers and a spare, a kill every 15 s", 3, 1, 15),
)


def measure(case: Case, model: Path | str, minutes: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        cluster, chance = Cluster(Workshop(Path(folder), model), cold=True), random.Random(0)
        cluster.shop.write(texts(600, length=200))
        cluster.configure(SETTINGS)
        try:
            cluster.launch("--nproc-per-node", case.workers, "--spares", case.spares)
            cluster.until(lambda: cluster.run.events("step"))
            time.sleep(CALM_SECONDS)  # for the standby or the spare to load
            calm = time.time()
            time.sleep(CALM_SECONDS)
            began, kills = time.time(), round(minutes * 60 / case.seconds_between_kills)
            for kill in range(1, kills + 1):
                pids = [*cluster.pids.values()] or [cluster.run.events("started")[-1]["pid"]]
                os.kill(chance.choice(pids), signal.SIGKILL)
                time.sleep(began + kill * case.seconds_between_kills - time.time())
            ended = time.time()
        finally:
            cluster.end()
        steps = [each for each in cluster.run.events("step") if calm < each["time"] <= ended]

    before = [each["seconds"] for each in steps if each["time"] <= began]
    # A step that was done again counts once, and not at all if it had been reached before the kills.
    reached = max(each["step"] for each in steps if each["time"] <= began)
    during = [*{each["step"]: each["seconds"] for each in steps if each["step"] > reached}.values()]
    goodput, calm_goodput = sum(during) / (ended - began), sum(before) / (began - calm)
    pace = len(during) / (ended - began) / (len(before) / (began - calm))
    return (
        f"| {case.name} | {kills} | {goodput:.1%} | {calm_goodput:.1%} | {pace:.0%} | {sum(before) / len(before):.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=5, help="of kills, in each case")
    parser.add_argument("--model")
    parser.add_argument("--only", default="", help="a part of the name of the cases to run")
    options = parser.parse_args()
    print("| | Kills | Goodput | Before the kills | Steps kept, against that pace | Seconds a step |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or write_model(
            Path(folder, "small"), hidden_size=128, intermediate_size=512, num_hidden_layers=4
        )
        for case in CASES:
            if options.only in case.name:
                print(measure(case, model, options.minutes), flush=True)


if __name__ == "__main__":
    main()
