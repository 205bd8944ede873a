"""`moro plan` against the peak that `moro train` then reports, as a Markdown table.

python benchmarks/plan_accuracy.py [--model NAME]... [--length TOKENS]... [other flags of moro train]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "EleutherAI/pythia-160m"]
LENGTHS = [128, 512, 1024]
STEPS, BATCH = 3, 2


def moro(*arguments: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "moro_core", *arguments], check=True, capture_output=True
    ).stdout.decode()


def compare(model: str, length: int, flags: list[str]) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "data.jsonl"), Path(folder, "run")
        rows = ({"text": f"Row {row}." + " plums and pears" * length} for row in range(STEPS * BATCH * 2))
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = {
            "dataset.max_seq_length": length,
            "healing.clamp": "truncate",
            "training.batch_size": BATCH,
            "training.gradient_accumulation_steps": 2,
        }
        options = [f"--model={model}", f"--data={data}", *(f"--set={key}={each}" for key, each in settings.items())]
        predicted = json.loads(moro("plan", "--json", *options, *flags))["peak_mb"]
        moro("train", f"--run-dir={run}", *options, *flags)
        events = map(json.loads, (run / "events.jsonl").read_text().splitlines())
        return predicted, max(event["memory_mb"] for event in events if event["type"] == "step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append")
    parser.add_argument("--length", action="append", type=int)
    options, flags = parser.parse_known_args()
    print("| Model | Tokens a row | Predicted MB | Measured MB | Error |\n|---|---|---|---|---|")
    for model in options.model or MODELS:
        for length in options.length or LENGTHS:
            predicted, measured = compare(model, length, flags)
            cells = model.rpartition("/")[2], f"{length:,}", f"{predicted:,.0f}", f"{measured:,.0f}"
            print(f"| {' | '.join(cells)} | {predicted / measured - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
