"""moro, transformers' Trainer and TRL on the same rows, as a Markdown table of medians for each file.

python benchmarks/speed.py DATA... [--model NAME] [--device NAME] [--steps N] [--repeats N] [--set section.key=value]...

DATA is a file, or the name of rows that `synthetic.py` makes: short-rows or shared-prompt.
With --set training.objective=dpo it holds pairs, and the peer is TRL's DPOTrainer.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import synthetic

Contender = tuple[str, dict[str, Any]]
Results = dict[str, list[dict[str, Any]]]
CHECKOUT = Path(__file__).resolve().parents[1]
TUNED = {"batch": 1, "as_moro_is_tuned": True}  # with the settings of the heap and of CUDA that moro gives itself
LEAN_DPO = TUNED | {"gradient_checkpointing": False}
CONTENDERS: dict[str, Contender] = {
    "moro": ("moro", {}),
    "moro, checkpointing": ("moro", {"training.gradient_checkpointing": True}),
    "Trainer 4×4": ("peer", {"batch": 4}),
    "Trainer 16×1": ("peer", TUNED | {"batch": 16}),
    "Trainer 16×1, checkpointing": ("peer", TUNED | {"batch": 16, "gradient_checkpointing": True}),
    "Trainer 8×2, sorted": ("peer", TUNED | {"batch": 8, "by_length": True}),
    "Trainer 4×4, sorted": ("peer", TUNED | {"batch": 4, "by_length": True}),
    "Trainer 2×8, sorted": ("peer", TUNED | {"batch": 2, "by_length": True}),
    "Trainer 1×16": ("peer", TUNED),
    "Trainer 1×16, checkpointing": ("peer", TUNED | {"gradient_checkpointing": True}),
    "TRL defaults": ("peer", {"trl": True, "batch": 8}),
    "TRL 1×16": ("peer", TUNED | {"trl": True, "gradient_checkpointing": False}),
    "DPOTrainer defaults": ("peer", {"batch": 8}),
    "DPOTrainer 1×16": ("peer", LEAN_DPO),
    "DPOTrainer 1×16, precomputed": ("peer", LEAN_DPO | {"precompute_ref_log_probs": True}),
    "DPOTrainer 1×16, checkpointing": ("peer", TUNED),
    "DPOTrainer 2×8, sorted": ("peer", LEAN_DPO | {"batch": 2, "by_length": True}),
}
USUAL = ["Trainer 1×16", "Trainer 2×8, sorted", "Trainer 4×4, sorted"]
USUAL_FOR_PAIRS = ["DPOTrainer 1×16", "DPOTrainer 1×16, precomputed", "DPOTrainer 2×8, sorted"]


def parser_of_a_job(description: str, steps: int, files: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs=files)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


def job_of(options: argparse.Namespace, data: str | Path | None = None) -> dict[str, Any]:
    source = str(data or options.data)
    settings = {"model.name": options.model, "dataset.source": source, "training.device": options.device}
    return {"settings": settings, "assignments": options.set, "steps": options.steps}


def run(
    job: dict[str, Any], contender: Contender, checkout: Path = CHECKOUT, seconds: float | None = None
) -> dict[str, Any] | None:
    """Return a run's figures, or None if it fails, as a peer may for lack of memory, or takes over `seconds`."""
    command = [sys.executable, checkout / "benchmarks" / "contenders.py", json.dumps(job), json.dumps(contender)]
    path = os.pathsep.join([str(checkout), *filter(None, [os.environ.get("PYTHONPATH")])])
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=seconds, env=os.environ | {"PYTHONPATH": path}
        )
    except subprocess.TimeoutExpired:
        print(contender, "ran out of time", file=sys.stderr, flush=True)
        return None
    said = result.stderr[-2000:] if result.returncode else result.stdout.splitlines()[-1]
    print(checkout.name, contender, said, file=sys.stderr, flush=True)
    return None if result.returncode else json.loads(said)


def table(results: Results) -> str:
    """Compare each contender with the first. The median step leaves out the warm-up and moro's checks."""

    def median(runs: list[dict[str, Any]], figure: str) -> float:
        return statistics.median(each[figure] for each in runs)

    def with_ratio(runs: list[dict[str, Any]], figure: str) -> str:
        if figure not in runs[0]:  # an older checkout lacks some
            return ""
        ratio = f" ({median(runs, figure) / median(moros, figure):.2f}×)" if moros and runs is not moros else ""
        return f"{median(runs, figure):.4g}{ratio}"

    lines = ["| | Seconds | Range | Median step | Tokens/s | Peak MB | First loss |", "|---" * 7 + "|"]
    moros = next(iter(results.values()))
    for name, runs in results.items():
        if not runs:
            lines.append(f"| {name} | failed | | | | | |")
            continue
        times, speed = sorted(each["seconds"] for each in runs), runs[0]["tokens"] / median(runs, "seconds")
        lines.append(
            f"| {name} | {with_ratio(runs, 'seconds')} | {times[0]:.1f}–{times[-1]:.1f} "
            f"| {with_ratio(runs, 'median_step')} | {speed:,.0f} | {median(runs, 'peak_mb'):,.0f} "
            f"| {runs[0]['loss']:.4f} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = parser_of_a_job(__doc__, steps=10, files="+")
    parser.add_argument("--only", action="append", choices=CONTENDERS, help=f"beside moro, and in place of {USUAL}")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version of moro, to run beside these")
    options = parser.parse_args()
    usual = USUAL_FOR_PAIRS if "training.objective=dpo" in options.set else USUAL
    entrants = {name: (CONTENDERS[name], CHECKOUT) for name in ["moro", *(options.only or usual)]}
    if options.against:
        entrants[f"moro in {options.against.name}"] = CONTENDERS["moro"], options.against.resolve()
    with tempfile.TemporaryDirectory() as folder:
        for data in options.data:
            job = job_of(options, synthetic.write_rows(Path(folder), data) if data in synthetic.ROWS else data)
            results: Results = {name: [] for name in entrants}
            for _ in range(options.repeats):  # in turns, so that a slow spell of the machine hits all alike
                for name, runs in results.items():
                    runs += filter(None, [run(job, *entrants[name])])
                if not results["moro"]:
                    raise SystemExit("moro could not train.")
            print(f"{Path(data).name}\n\n{table(results)}\n", flush=True)


if __name__ == "__main__":
    main()
