"""What a save and the audits cost the training loop.

python benchmarks/safety_costs.py [--model NAME] [--device cpu|cuda:N] [--steps N]
"""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from moro_core.config.resolve import resolve
from moro_core.config.sources import from_mapping
from moro_core.engine.audit import Auditor
from moro_core.engine.checkpointer import Checkpointer
from moro_core.launch.job import Job
from moro_core.launch.session import run_job
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import recorded_state

seconds: dict[str, list[float]] = defaultdict(list)


def clock(owner: type, name: str) -> None:
    method: Callable[..., Any] = getattr(owner, name)

    def timed(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        try:
            return method(*arguments, **options)
        finally:
            seconds[name].append(time.perf_counter() - began)

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=150)
    options = parser.parse_args()
    for owner, name in ((Checkpointer, "save"), (Auditor, "calibrate"), (Auditor, "spot_check"), (Auditor, "confirm")):
        clock(owner, name)

    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        rows = ({"prompt": f"What is {row} times 7?", "completion": f"It is {row * 7}."} for row in range(5000))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {
            "model.name": options.model,
            "dataset.source": str(data),
            "dataset.validation_ratio": 0,
            "training.device": options.device,
            "training.batch_size": 1,
            "training.max_steps": options.steps,
            "training.save_steps": 10,
        }
        run = RunDirectory(Path(folder, "run"))
        if code := run_job(Job(resolve(from_mapping(settings, "benchmark")), run)):
            raise SystemExit(f"The run ended with code {code}:\n{run.log.read_text()}")
        training = recorded_state(run).curve.seconds_after(0)

    stalls = [1000 * each for each in seconds["save"][1 : options.steps // 10]]  # the routine ones
    audits = sum(seconds["calibrate"]) + sum(seconds["spot_check"])
    print(f"Stall per save: median {statistics.median(stalls):.0f} ms, most {max(stalls):.0f} ms, of {len(stalls)}")
    print(
        f"Audits: {len(seconds['confirm'])} and the calibration, {audits / training:.2%} of {training:.0f} s of steps"
    )


if __name__ == "__main__":
    main()
