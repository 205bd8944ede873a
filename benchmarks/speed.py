"""moro, transformers' Trainer and TRL on the same rows, as a Markdown table of medians.

python benchmarks/speed.py DATA [--model NAME] [--device NAME] [--steps N] [--repeats N] [--set section.key=value]...
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

TUNED = {"batch": 1, "tight_heap": True}  # the heap setting that the moro command gives itself
CONTENDERS: dict[str, tuple[str, dict[str, Any]]] = {
    "moro": ("moro", {}),
    "moro, checkpointing": ("moro", {"training.gradient_checkpointing": True}),
    "Trainer 4×4": ("peer", {"batch": 4}),
    "Trainer 4×4, sorted": ("peer", TUNED | {"batch": 4, "by_length": True}),
    "Trainer 1×16": ("peer", TUNED),
    "Trainer 1×16, checkpointing": ("peer", TUNED | {"gradient_checkpointing": True}),
    "TRL defaults": ("peer", {"trl": True, "batch": 8}),
    "TRL 1×16": ("peer", TUNED | {"trl": True, "gradient_checkpointing": False}),
    "TRL 1×16, checkpointing": ("peer", TUNED | {"trl": True}),
}


def parser_of_a_job(description: str, steps: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def job_of(options: argparse.Namespace) -> dict[str, Any]:
    settings = {"model.name": options.model, "dataset.source": options.data, "training.device": options.device}
    return {"settings": settings, "assignments": options.set, "steps": options.steps}


def run(job: dict[str, Any], contender: tuple[str, dict[str, Any]]) -> dict[str, Any] | None:
    """None if it fails, as a peer may for lack of memory."""
    command = [sys.executable, Path(__file__).with_name("contenders.py"), json.dumps(job), json.dumps(contender)]
    result = subprocess.run(command, capture_output=True, text=True)
    said = result.stderr[-2000:] if result.returncode else result.stdout.splitlines()[-1]
    print(contender, said, file=sys.stderr, flush=True)
    return None if result.returncode else json.loads(said)


def main() -> None:
    parser = parser_of_a_job(__doc__, steps=2)
    parser.add_argument("--only", action="append", choices=CONTENDERS, help="beside moro")
    options = parser.parse_args()
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in ["moro", *(options.only or CONTENDERS)]}
    for _ in range(options.repeats):  # in turns, so that a slow spell of the machine hits all alike
        for name, runs in results.items():
            runs += filter(None, [run(job_of(options), CONTENDERS[name])])
        if not results["moro"]:
            raise SystemExit("moro could not train.")

    print("| | Seconds (range) | Tokens/s | moro is faster by | Peak MB | First loss |\n|---|---|---|---|---|---|")
    moros = statistics.median(each["seconds"] for each in results["moro"])
    for name, runs in results.items():
        if not runs:
            print(f"| {name} | failed | | | | |")
            continue
        times = sorted(each["seconds"] for each in runs)
        seconds, peak_mb = statistics.median(times), statistics.median(each["peak_mb"] for each in runs)
        print(
            f"| {name} | {seconds:.1f} ({times[0]:.1f}–{times[-1]:.1f}) | {runs[0]['tokens'] / seconds:,.0f} "
            f"| {seconds / moros:.2f}× | {peak_mb:,.0f} | {runs[0]['loss']:.4f} |"
        )


if __name__ == "__main__":
    main()
