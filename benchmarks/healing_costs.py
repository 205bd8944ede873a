"""What healing costs: speed under a tight budget, the guards of a healthy run, a retry's delay, and memory over time.

python benchmarks/healing_costs.py DATA budget|guards|retry|soak [the flags of speed.py]
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from contenders import settings_of
from speed import job_of, parser_of_a_job, run

from moro_core.heap import restart_with_a_tight_heap

OVERFLOWING = 0.02
SOAK_STEPS, SOAK_HEALS = 5000, 200


def train(settings: Any, listen: Callable[[Any], None] = lambda _: None, drills: tuple[Any, ...] = ()) -> Any:
    from moro_core.launch.job import Job
    from moro_core.launch.session import run_job
    from moro_core.run.directory import RunDirectory
    from moro_core.run.reader import recorded_state

    with tempfile.TemporaryDirectory() as folder:
        directory = RunDirectory(Path(folder, "run"))
        if run_job(Job(settings, directory, drills=drills), lambda event, _: listen(event)):
            raise SystemExit(directory.log.read_text())
        return recorded_state(directory)


def budget(options: argparse.Namespace) -> None:
    """The budget is what `moro plan` gives for the longest row that should still fit."""
    import numpy as np

    from moro_core.data.survey import checked_survey
    from moro_core.planning.planner import Planner
    from moro_core.run.progress import Progress

    job, quiet = job_of(options), Progress(lambda _: None)
    settings = settings_of(job, {})
    planner = Planner(settings, checked_survey(settings.dataset, settings.training.objective, quiet), quiet)
    lengths = planner.steps.lengths
    longest = int(np.quantile(lengths, 1 - OVERFLOWING, method="lower"))
    usable_mb = planner.footprint(settings).parts(((longest, longest // 4),), "off").total
    limit = {"memory.vram_gb": (usable_mb + settings.memory.safety_margin_mb) / 1024}
    pairs = [(run(job, ("moro", {})), run(job, ("moro", limit))) for _ in range(options.repeats)]
    free, tight = (statistics.median(each["seconds"] for each in runs) for runs in zip(*pairs, strict=True))
    print(f"{usable_mb:,.0f} MB usable; {(lengths > longest).sum()} of {len(lengths)} rows are over {longest} tokens")
    print(f"Unlimited {free:.1f} s, limited {tight:.1f} s: {free / tight:.0%} of the speed\n{pairs[-1]}")


def guards(options: argparse.Namespace) -> None:
    """All that is not the micro-batches of a step or its update, and the checks between layers within them."""
    from moro_core.engine import attempt
    from moro_core.engine.audit import Auditor
    from moro_core.engine.checks import Checks
    from moro_core.engine.hardware import MemoryGuard
    from moro_core.engine.step import Evaluation
    from moro_core.model import language_model
    from moro_core.model.language_model import ComputedPrefix, LanguageModel
    from moro_core.recipes.adamw import AdamWState
    from moro_core.run import events
    from moro_core.run.sample_losses import SampleLossWriter

    seconds, marks, within = Counter[str](), list[float](), list[str]()

    def clock(owner: object, name: str, kind: str) -> None:
        method = getattr(owner, name)

        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            within.append(kind)
            try:
                return method(*arguments, **keywords)
            finally:
                within.pop()
                is_among_the_steps = 0 < len(marks) <= options.steps  # the last update is checked after them
                if is_among_the_steps and not {"audits", "reference rows"} & set(within):
                    seconds[kind] += time.perf_counter() - began

        setattr(owner, name, timed)

    for owner, name in (
        (LanguageModel, "losses"),
        (LanguageModel, "compute_prefix"),
        (ComputedPrefix, "backward"),
        *((AdamWState, each) for each in ("backward", "gradient_norm", "update")),
    ):
        clock(owner, name, "work")
    clock(Auditor, "calibrate", "audits")
    clock(Auditor, "spot_check", "audits")
    clock(Checks, "evaluate", "reference rows")
    clock(MemoryGuard, "between_layers", "checks")
    for owner, name in (
        (language_model, "_summed_by_row"),
        (attempt, "_by_row"),
        (Evaluation, "by_sample"),
        (SampleLossWriter, "write"),
    ):
        clock(owner, name, "sample losses")
    train(
        settings_of(job_of(options), {}),
        lambda event: marks.append(event.time) if isinstance(event, events.Ready | events.Step) else None,
    )
    total = marks[-1] - marks[0]
    shares = {"checks between layers": seconds["checks"], "audits": seconds["audits"]}
    shares["reference rows"] = seconds["reference rows"]
    shares["journal, budget, saves and the rest"] = (
        total - seconds["work"] - seconds["audits"] - shares["reference rows"]
    )
    print(
        f"Of {total:.0f} s: {sum(shares.values()) / total:.2%}",
        {name: f"{each / total:.2%}" for name, each in shares.items()},
        f"Keeping each sample's loss: {seconds['sample losses'] / total:.3%}",
    )


def retry(options: argparse.Namespace) -> None:
    """From the error to the next forward pass, with the ladder's foresight out of the way."""
    from moro_core.engine.attempt import Attempt
    from moro_core.healing.capacity import Capacity
    from moro_core.recipes.sft import SftTask

    failed, delays, fault, loss = list[float](), list[float](), Attempt._fault, SftTask.forward_backward
    Capacity.is_exceeded_by = lambda *_: False
    Attempt._fault = lambda *arguments: failed.append(time.perf_counter()) or fault(*arguments)
    SftTask.forward_backward = lambda *each: (
        delays.extend(time.perf_counter() - failed.pop() for _ in failed[:]) or loss(*each)
    )
    train(settings_of(job_of(options), {}))
    if not delays:
        raise SystemExit("Nothing ran out of memory. Lower the budget: --set memory.vram_gb=...")
    print(f"{len(delays)} retries: median {statistics.median(delays) * 1000:.0f} ms, most {max(delays) * 1000:.0f} ms")


def soak(options: argparse.Namespace) -> None:
    """A tiny model on short rows. Every 25th step fails in the middle of its backward pass, or is rolled back."""
    import torch

    from moro_core.device.host import resident_mb
    from moro_core.engine.drills import Drill
    from moro_core.recipes.adamw import AdamWState
    from moro_core.run import events
    from tests.support.models import write_model

    every, backward, samples, due = SOAK_STEPS // SOAK_HEALS, AdamWState.backward, dict[int, float](), list[int]()

    def fail(_: Any) -> None:
        raise torch.OutOfMemoryError("out of memory, for the soak")

    def failing_backward(state: AdamWState, loss: Any) -> None:
        with list(state.weights.values())[5].register_hook(fail if due and due.pop() else lambda _: None):
            backward(state, loss)

    def listen(event: Any) -> None:
        if isinstance(event, events.Step) and event.step not in samples:
            samples[event.step] = resident_mb()
            due.extend([event.step] * (event.step % every == 1 and event.step % (4 * every) != 1))

    AdamWState.backward = failing_backward
    drills = tuple(Drill("nan", step) for step in range(10, SOAK_STEPS, 4 * every))
    with tempfile.TemporaryDirectory() as folder:
        tiny = {"model.name": str(write_model(Path(folder, "tiny"))), "training.max_steps": SOAK_STEPS}
        short = {"training.gradient_accumulation_steps": 1, "healing.lr_backoff": 1}
        state = train(settings_of(job_of(options), tiny | short), listen, drills)
    print(f"Heals by level: {dict(state.remedies)}")
    for start in range(0, SOAK_STEPS, 1000):
        resident = statistics.median(list(samples.values())[start : start + 1000])
        print(f"Steps {start + 1} to {start + 1000}: {resident:.1f} MB")


def main() -> None:
    restart_with_a_tight_heap()
    sys.path.append(str(Path(__file__).parents[1]))
    parser = parser_of_a_job(__doc__, steps=7)
    measures = {each.__name__: each for each in (budget, guards, retry, soak)}
    parser.add_argument("measure", choices=measures)
    options = parser.parse_args()
    measures[options.measure](options)


if __name__ == "__main__":
    main()
