"""What the exact rungs of level 3 save and cost on a CPU, beside Trainer with activation checkpointing.

    python benchmarks/long_rows.py longest      the longest row that each trains whole under one `ulimit -d`
    python benchmarks/long_rows.py rungs        the memory above rest and the time of one long row, rung by rung
    python benchmarks/long_rows.py streaming    the speed and the losses with frozen layers streamed

Each run has a process of its own. Rows are random words, and the last fifth of each is the answer.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from synthetic import WORDS

from moro_core.heap import restart_with_a_tight_heap
from moro_core.run.rungs import MODES

Result = dict[str, Any]
_MARGIN_MB, _PRECISION_OF_THE_SEARCH = 1024, 32


def longest(options: argparse.Namespace) -> None:
    print(f"| Under ulimit -d {options.limit_mb:,} MB | Longest row | Peak resident MB |\n|---|---|---|")
    for trainer in ("Trainer", "moro with exact_rungs off", "moro"):
        job = {"trainer": trainer, "limit_mb": options.limit_mb}
        if trainer == "moro with exact_rungs off":
            job["settings"] = {"healing.exact_rungs": False}
        fits, fails, best = 0, options.context + 1, dict[str, Any]()
        tokens = options.context if trainer == "moro" else options.context // 8
        while fails - fits > max(_PRECISION_OF_THE_SEARCH, fits // 10):
            if result := in_a_process(options, job | {"tokens": tokens}):
                fits, best = tokens, result
            else:
                fails = tokens
            tokens = min(2 * fits or fails, (fits + fails) // 2)
        note = " (the model's context)" if fits == options.context else f" (not {fails:,})"
        print(f"| {trainer} | {fits:,}{note} | {best.get('peak_mb', 0):,.0f} |", flush=True)


def rungs(options: argparse.Namespace) -> None:
    print(f"| {options.tokens:,} tokens | MB above rest | Seconds | Loss | Gradient norm |\n|---|---|---|---|---|")
    jobs = {"Trainer, checkpointing": {"trainer": "Trainer"}} | {mode: {"mode": mode} for mode in MODES}
    for name, job in jobs.items():
        run = in_a_process(options, {"trainer": "moro", "tokens": options.tokens} | job)
        figures = f"{run['peak_mb'] - run['resting_mb']:,.0f} | {run['seconds']:.1f} | {run['losses'][0]:.6f}"
        print(f"| {name} | {figures} | {run['gradient_norm']:.6f} |", flush=True)


def streaming(options: argparse.Namespace) -> None:
    job = {"trainer": "moro", "tokens": 250, "rows": 16, "steps": 3}
    whole = in_a_process(options, job | {"settings": {"model.offload": False}})
    budgets = [("auto", whole["resting_mb"] - 150), (True, whole["resting_mb"] + 400), (True, None)]
    print("| model.offload | Budget MB | Layers streamed | MB at rest | Speed | Largest difference in a loss |")
    print(
        f"|---|---|---|---|---|---|\n| False | | 0 | {whole['resting_mb']:,.0f} | {whole['seconds']:.1f} s a step | |"
    )
    for offload, budget_mb in budgets:
        settings = {"model.offload": offload} | (
            {"memory.vram_gb": (budget_mb + _MARGIN_MB) / 1024} if budget_mb else {}
        )
        run = in_a_process(options, job | {"settings": settings})
        apart = max(abs(one - other) for one, other in zip(run["losses"], whole["losses"], strict=True))
        figures = f"{run['resting_mb']:,.0f} | {whole['seconds'] / run['seconds']:.0%} | {apart:.1g}"
        print(f"| {offload} | {budget_mb or 0:,.0f} | {run['streamed_layers']} | {figures} |", flush=True)


def in_a_process(options: argparse.Namespace, job: dict[str, Any]) -> Result:
    """Return the figures of one run, or nothing if a row did not fit whole under its limit."""
    job = {"model": options.model, "rows": 1, "steps": 1, "settings": {}} | job
    done = subprocess.run([sys.executable, __file__, "--job", json.dumps(job)], capture_output=True, text=True)
    if done.returncode and not ("limit_mb" in job and "alloc" in done.stderr):
        raise SystemExit(done.stderr)
    return {} if done.returncode else json.loads(done.stdout.splitlines()[-1])


def rows_of(job: dict[str, Any]) -> list[dict[str, str]]:
    """Return rows of a few tokens less than the job's, which leaves room for a template."""
    chance, answered = random.Random(0), job["tokens"] // 5

    def words(count: int) -> str:
        return "".join(f" {word}" for word in chance.choices(WORDS, k=count))

    count, asked = job["rows"] * job["steps"], job["tokens"] - answered - 4
    return [{"prompt": words(asked), "completion": words(answered)} for _ in range(count)]


def settings_of(job: dict[str, Any], folder: Path) -> Any:
    from moro_core.config.resolve import resolve
    from moro_core.config.sources import from_mapping

    (data := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows_of(job)))
    given = {"model.name": job["model"], "dataset.source": str(data), "dataset.validation_ratio": 0}
    given |= {"training.device": "cpu", "training.max_steps": job["steps"], "health.audit_share": 0}
    if job["rows"] == 1:
        given |= {"training.batch_size": 1, "training.gradient_accumulation_steps": 1}
    return resolve(from_mapping(given | job["settings"], "benchmark"))


def run_moro(job: dict[str, Any], folder: Path) -> Result:
    from moro_core.healing.ladder import Ladder
    from moro_core.launch.job import Job
    from moro_core.launch.session import run_job
    from moro_core.run import events
    from moro_core.run.commands import StopFlag
    from moro_core.run.directory import RunDirectory

    seen, stop, usual = list[Any](), StopFlag(), Ladder._micro_batch

    def in_the_jobs_mode(ladder: Ladder, *arguments: Any) -> Any:
        micro_batch, mode = usual(ladder, *arguments), job.get("mode", "off")
        is_forced = mode != "off" and "on" in ladder.modes  # which an evaluation's lacks
        return replace(micro_batch, checkpointing=mode, layers=ladder.layers) if is_forced else micro_batch

    def listen(event: events.Event, _line: str | None) -> None:
        seen.append(event)
        is_a_clamp = isinstance(event, events.Heal) and event.level == 4
        if is_a_clamp or (isinstance(event, events.Step) and event.step == job["steps"]):
            stop.request("by the benchmark")

    with patch.object(Ladder, "_micro_batch", in_the_jobs_mode):
        run_job(Job(settings_of(job, folder), run := RunDirectory(folder / "run")), listen, stop)
    steps = [event for event in seen if isinstance(event, events.Step)]
    if any(isinstance(event, events.Heal) and event.level == 4 for event in seen):
        return {}
    if not steps:
        raise SystemExit(run.log.read_text())
    ready = next(event for event in seen if isinstance(event, events.Ready))
    return {
        "resting_mb": ready.resting_mb,
        "streamed_layers": ready.streamed_layers,
        "peak_mb": max(step.memory_mb for step in steps),
        "seconds": sum(step.seconds for step in steps) / len(steps),
        "losses": [step.loss for step in steps],
        "gradient_norm": steps[0].grad_norm,
    }


def run_trainer(job: dict[str, Any], folder: Path) -> Result:
    import peft
    import torch
    import transformers
    from contenders import rows_in_order

    from moro_core.device.host import resident_mb, trim_heap

    rows = rows_in_order(settings := settings_of(job, folder), by_length=False, batch=1)
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32, use_cache=False)
    torch.manual_seed(settings.project.seed)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    arguments = transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=1, max_steps=1, gradient_checkpointing=True, use_cpu=True,
        save_strategy="no", logging_steps=1, disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(peft.get_peft_model(model, lora), arguments, train_dataset=rows)
    trim_heap()
    resting_mb, began = resident_mb(), time.monotonic()
    trainer.train()
    return {
        "resting_mb": resting_mb,
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "seconds": time.monotonic() - began,
        "losses": [trainer.state.log_history[0]["loss"]],
        "gradient_norm": trainer.state.log_history[0]["grad_norm"],
    }


def run_one(job: dict[str, Any]) -> None:
    restart_with_a_tight_heap()  # for both trainers, as the moro command does
    if limit_mb := job.get("limit_mb"):
        resource.setrlimit(resource.RLIMIT_DATA, (limit_mb * 2**20, resource.RLIM_INFINITY))
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps((run_trainer if job["trainer"] == "Trainer" else run_moro)(job, Path(folder))))


def main() -> None:
    measures = {each.__name__: each for each in (longest, rungs, streaming)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", nargs="?", choices=measures, default="rungs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--context", type=int, default=8192, help="the model's, for `longest`")
    parser.add_argument("--limit-mb", type=int, default=1700, help="for `longest`")
    parser.add_argument("--tokens", type=int, default=4096, help="for `rungs`")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        run_one(options.job)
    else:
        measures[options.measure](options)


if __name__ == "__main__":
    main()
