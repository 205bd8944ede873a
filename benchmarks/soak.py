"""Supervised runs of a tiny model under random faults, checked, with a Markdown table of what they survived.

python benchmarks/soak.py [--seed N] [--faults N] [--form NAME] [--keep FOLDER]
"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.soak.soak import FORMS, Soak

DRAWN_FOR_ONE_THAT_STRIKES = 1.2  # a fault misses if another has just killed its worker


def soak(form: str, options: argparse.Namespace) -> dict[str, str]:
    count = round(options.faults * DRAWN_FOR_ONE_THAT_STRIKES)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        with Soak(Path(folder), options.seed, count, form, cold=True) as run:
            try:
                run.rage()
                difference = run.check()
            finally:
                if options.keep:
                    shutil.copytree(run.run.path, options.keep / form, dirs_exist_ok=True)
                    shutil.copy(Path(folder, "node-0.log"), options.keep / form / "terminal.log")
    state = run.state
    if run.struck.total() < options.faults:
        raise SystemExit(f"Only {run.struck.total()} faults struck: {dict(run.struck)}")
    return {kind.replace("_", " "): str(count) for kind, count in sorted(run.struck.items())} | {
        "Faults survived": str(run.struck.total()),
        "Remedies, levels 1 to 5": ", ".join(str(state.remedies[level]) for level in range(1, 6)),
        "Steps": f"{state.step:,}",
        "Minutes": f"{state.wall_seconds / 60:.1f}",
        "Goodput": f"{state.goodput:.0%}",
        "Data": state.data_loss.summary(),
        "Largest difference from a calm run's loss": "" if difference is None else f"{difference:.1e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=200, help="that must strike, in each form")
    parser.add_argument("--form", choices=FORMS)
    parser.add_argument("--keep", type=lambda text: Path(text).absolute(), help="where to copy the runs")
    options = parser.parse_args()
    for form in [options.form] if options.form else FORMS:
        rows = [f"| {name} | {value} |" for name, value in soak(form, options).items() if value]
        print(f"| Seed {options.seed} | {form} |\n|---|---|", *rows, "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
