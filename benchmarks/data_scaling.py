"""The time and the peak memory of reading and tokenizing ever more rows, as a Markdown table.

python benchmarks/data_scaling.py [--model NAME] [--rows N]...
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = ["plum", "pear", "fig", "quince", "apple", "cherry", "lime", "date", "ripe", "sour", "the", "and", "is"]


def write_rows(path: Path, rows: int) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        for row in range(rows):
            question, answer = (" ".join(chance.choices(WORDS, k=chance.randint(5, 60))) for _ in range(2))
            messages = [{"role": "user", "content": f"{row}: {question}?"}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)


def measure(data: Path, model: str, cache: Path) -> tuple[float, float]:
    """Seconds and MB."""
    models = os.environ.get("HF_HOME") or str(Path.home() / ".cache/huggingface")
    environment = os.environ | {"HF_HOME": models, "XDG_CACHE_HOME": str(cache)}
    command, began = [sys.executable, "-m", "moro_core", "data", str(data), "--model", model], time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        raise SystemExit("moro data failed.")
    return time.perf_counter() - began, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", action="append", type=int)
    options = parser.parse_args()
    print("| Rows | File MB | Seconds | Peak MB | Seconds, cached | Peak MB, cached |\n|---|---|---|---|---|---|")
    for rows in options.rows or [100_000, 1_000_000]:
        with tempfile.TemporaryDirectory() as folder:
            write_rows(data := Path(folder, "data.jsonl"), rows)
            first, again = (measure(data, options.model, Path(folder, "cache")) for _ in range(2))
            figures = rows, data.stat().st_size / 2**20, *first, *again
            print(f"| {' | '.join(f'{figure:,.0f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
