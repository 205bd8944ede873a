"""What transformers' Trainer does under each kind of fault, beside the same script healed and supervised by moro.

python benchmarks/trainer_under_faults.py [FAULT...]
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from safetensors.torch import load_file
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.disk import free, small_disk

FAULTS = {
    "oom": "Out of memory",
    "kill": "`kill -9`",
    "freeze": "A freeze",
    "damage": "A damaged checkpoint, and a kill",
    "disk": "A full disk for ten steps",
    "hangup": "The terminal hangs up",
    "nan": "One NaN gradient",
    "spike": "Weights that are thrown off",
}
SECONDS_FROZEN = 30


def run_once(command: list[str], folder: Path) -> int | None:
    """None if it stays frozen."""
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that a limit on memory bites at once
    with (folder / "log").open("a") as log:
        process = psutil.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env=environment)
    moved_at = time.monotonic()
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            moved_at = moved_at if process.status() == psutil.STATUS_STOPPED else time.monotonic()
        if time.monotonic() - moved_at > SECONDS_FROZEN:
            process.kill()
            process.wait()
            return None
        time.sleep(0.1)
    return int(process.returncode)


def outcome(variant: str, fault: str, calm: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    with tempfile.TemporaryDirectory() as name, small_disk((folder := Path(name)) / "disk", 128) as disk:
        script = [str(Path(__file__).with_name("faulty_script.py")), variant, fault, name, str(folder / "disk")]
        command = ["nsenter", "--target", disk.parts[2], "--user", "--mount", "--preserve-credentials", sys.executable]
        command += ["-m", "moro_core", "launch", "--", sys.executable] * (variant == "moro") + script
        story = "Finishes"
        if (code := run_once(command, folder)) != 0:
            free(disk)
            story = f"**{'Stands still' if code is None else 'Ends'}.** Run again, it "
            if run_once(command, folder) != 0:
                return f"{story}fails: {(folder / 'log').read_text().splitlines()[-1]}", {}
            story += "finishes"
        steps, result = (folder / "steps").read_text().split(), json.loads((folder / "result.json").read_text())
        weights = load_file(folder / "weights.safetensors")
    if redone := len(steps) - len(set(steps)):
        story += f", redoing {redone} steps"
    if result["batch"] != 16:
        story += f", at batch {result['batch']} in place of 16"
    if not math.isfinite(result["loss"]):
        return f"{story}, with **NaN weights**", weights
    is_same = bool(calm) and max(float((weights[key] - calm[key]).abs().max()) for key in calm) < 1e-4
    return f"{story}, with " + ("the same weights" if is_same else f"loss {result['loss']:.3f}"), weights


def main() -> None:
    told, calm = outcome("plain", "none", {})
    print(f"| Fault | Trainer | Under moro |\n|---|---|---|\n| None | {told} | {outcome('moro', 'none', calm)[0]} |")
    for fault in sys.argv[1:] or FAULTS:
        alone, healed = (outcome(variant, fault, calm)[0] for variant in ("plain", "moro"))
        print(f"| {FAULTS[fault]} | {alone} | {healed} |", flush=True)
        if fault == "oom":
            print(f"| The same, with `auto_find_batch_size` | {outcome('auto_find_batch_size', fault, calm)[0]} | |")


if __name__ == "__main__":
    main()
