"""The tests and benchmarks that need a GPU, within eight minutes and with no network, as one Markdown report.

python benchmarks/gpu_check.py [--report FILE] [--minutes N] [--device cpu]

On the CPU it is a rehearsal: the model is small, and the GPU's tests are only collected. The report is written after
each part, and says what the time did not allow.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from importlib.metadata import distributions
from pathlib import Path

import speed
import synthetic

PACKAGES = ("torch", "transformers", "peft", "triton", "liger-kernel", "bitsandbytes")
FOR_A_REHEARSAL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
SHARE_FOR_TESTS = 0.5
# A title, the rows, the settings, and who runs. The most telling come first, in case the time runs out.
BENCHMARKS = (
    ("LoRA", "short-rows", [], ["moro", "Trainer 16×1", "Trainer 8×2, sorted"]),
    ("QLoRA", "short-rows", ["model.quantization=nf4"], ["moro", "Trainer 16×1", "Trainer 8×2, sorted"]),
    ("LoRA after a shared prompt", "shared-prompt", [], ["moro", "Trainer 16×1"]),
    ("LoRA in the least memory", "short-rows", [], ["moro, checkpointing", "Trainer 16×1, checkpointing"]),
)


def machine(device: str) -> str:
    import torch

    versions = {each.name.lower().replace("_", "-"): each.version for each in distributions()}
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    hardware = "**A rehearsal on the CPU. No figure here is from a GPU.**" if device == "cpu" else ", ".join(cards)
    packages = ", ".join(f"{name} {versions.get(name, 'not installed')}" for name in PACKAGES)
    return f"# GPU check\n\n{hardware}\n\nPython {platform.python_version()}, {packages}"


def tests(seconds: float) -> tuple[str, bool]:
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-rfEsP", "--durations=5"]
    command.append("--continue-on-collection-errors")
    with subprocess.Popen(command, cwd=speed.CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as pytest:
        try:
            said = pytest.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            pytest.send_signal(signal.SIGINT)  # after which it still reports
            (last_resort := threading.Timer(10, pytest.kill)).start()
            said = pytest.communicate()[0] + f"\nInterrupted after {seconds:.0f} s.".encode()
            last_resort.cancel()
    return f"## pytest -m gpu\n\n```\n{said.decode(errors='replace').strip()}\n```", pytest.returncode == 0


def benchmarks(device: str, deadline: float, folder: Path) -> Iterator[tuple[str, bool]]:
    shape, steps = (FOR_A_REHEARSAL, 2) if device == "cpu" else (synthetic.SMOLLM2_1_7B, 30)
    model = synthetic.write_model(folder / "model", shape, device)
    yield f"## Speed and memory\n\n{steps} steps of 16 rows, once each, on a Llama with random weights: {shape}", True
    for title, rows, assignments, names in BENCHMARKS:
        options = argparse.Namespace(model=str(model), device=device, steps=steps, set=assignments)
        job, results = speed.job_of(options, synthetic.write_rows(folder, rows)), speed.Results()
        for name in names:
            figures = speed.run(job, speed.CONTENDERS[name], seconds=max(0.1, deadline - time.monotonic()))
            results[name] = [figures] if figures else []
        moros = results[names[0]]
        notes = moros[0]["notices"] if moros else []
        if time.monotonic() >= deadline:
            notes.append("The time ran out.")
        yield "\n\n".join([f"### {title}", speed.table(results), *notes]), bool(moros)


def main() -> None:
    began, parser = time.monotonic(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=7.5)
    parser.add_argument("--device", default="cuda:0")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("PyTorch sees no GPU. `moro doctor --gpu` says why. To rehearse, pass --device cpu.")
    parts: list[tuple[str, bool]] = []

    def report(part: tuple[str, bool]) -> None:
        parts.append(part)
        took = f"This took {time.monotonic() - began:.0f} s.\n"
        options.report.write_text("\n\n".join([*(text for text, _ in parts), took]))

    report((machine(options.device), True))
    report(tests(SHARE_FOR_TESTS * 60 * options.minutes))
    with tempfile.TemporaryDirectory() as folder:
        for part in benchmarks(options.device, began + 60 * options.minutes, Path(folder)):
            report(part)
    print(f"The report is in {options.report}")
    raise SystemExit(0 if all(has_passed for _, has_passed in parts) else 1)


if __name__ == "__main__":
    main()
