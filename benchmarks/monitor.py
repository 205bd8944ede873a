"""The monitor's figures, on a real pseudo-terminal. From the repository's root:

python -m benchmarks.monitor [start] [attach] [idle] [keys] [speed]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil

from moro_core.config.resolve import resolve
from moro_core.config.sources import from_mapping
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from tests.support.pty import MORO_TUI, Pty

# True colour takes the most bytes, and an installed package has its bytecode.
SETTING = {"COLORTERM": "truecolor", "PYTHONDONTWRITEBYTECODE": ""}
DEMO = ("--demo", "--vram-auto", "--set", "training.max_steps=38", "--resume-from-checkpoint", "never")


def synthetic_journal(total: int) -> Iterator[events.Event]:
    """No training: events in the numbers and the mix that a run at one step a second writes."""
    settings = resolve(from_mapping({"model.name": "a/model", "dataset.source": "data.jsonl"}, "benchmark")).flat()
    yield events.Started(version="0", pid=0, host="", settings=settings, steered={})
    counts = dict.fromkeys(
        ("steps_per_epoch", "samples", "validation_samples", "clamp_length", "trainable_parameters"), 1
    )
    yield events.Ready(
        step=0, total_steps=total, precision="bf16", resting_mb=1, lr_scale=1, certified=[], fingerprints={}, **counts
    )
    yield events.Budget(
        device="GPU",
        label="VRAM",
        total_mb=16000,
        others_mb=0,
        declared_mb=None,
        margin_mb=1024,
        usable_mb=14976,
        used_mb=1,
    )
    for step in range(1, total + 1):
        ema, noise = 1 + 2 * step**-0.3, step * 0.618034 % 1
        yield events.Step(
            step=step,
            loss=ema + noise / 3,
            ema=ema,
            lr=1e-4 * ema,
            grad_norm=noise,
            tokens=4000 + step % 900,
            target_tokens=900,
            seconds=1.0,
            memory_mb=round(8000 + 3000 * noise, 1),
            micro_batch=4,
        )
        if step % 10 == 0:
            yield events.Health(gpus=[], ram_total_mb=64000, ram_available_mb=50000, disk_free_mb=1e6)
        if step % 100 == 0:
            yield events.Validation(step=step, loss=ema)
            yield events.Checkpoint(step=step, status="saved")
            yield events.Checkpoint(step=step - 100, status="certified")
            yield events.Checkpoint(step=step - 300, status="removed")


def seconds_until(text: str, *arguments: str) -> tuple[float, float]:
    """And the most memory that it took, in MB."""
    began = time.monotonic()
    with closing(Pty(*arguments, cold=True, **SETTING)) as tui:
        tui.until(lambda: text.encode() in tui.output)
        seconds, process = time.monotonic() - began, Path(f"/proc/{tui.process.pid}")
        assert "attach" not in arguments or "libtorch" not in (process / "maps").read_text()
        return seconds, int((process / "status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def start() -> None:
    seconds = [seconds_until("Ladder", "--demo")[0] for _ in range(5)]
    print(f"Launch to first frame: {statistics.median(seconds):.2f} s")


def attach() -> None:
    with RunDirectory(Path("long")).locked(), Path("long/events.jsonl").open("wb") as journal:
        journal.writelines(map(events.encode, synthetic_journal(1_000_000)))
    seconds = [seconds_until("ema ", "attach", "long")[0] for _ in range(5)]
    whole, memory = zip(*(seconds_until("goodput", "attach", "long") for _ in range(5)), strict=True)
    figures = f"{statistics.median(seconds):.2f} s, and {statistics.median(whole):.2f} s until every step is charted"
    print(f"Attach to 1,000,000 steps: {figures}, {max(memory):.0f} MB")


def idle() -> None:
    run, source = RunDirectory(Path("live")), synthetic_journal(1200)
    with run.locked(), run.events.open("wb", buffering=0) as journal:

        def write_up_to(step: int) -> None:
            for event in source:
                journal.write(events.encode(event))
                if isinstance(event, events.Step) and event.step == step:
                    return

        write_up_to(380)
        with closing(Pty("attach", "live", cold=True, **SETTING)) as tui:
            tui.until(lambda: b"ema " in tui.output)
            process, settled_at = psutil.Process(tui.process.pid), time.monotonic() + 2
            tui.until(lambda: time.monotonic() > settled_at)
            began, sent, spent = time.monotonic(), len(tui.output), sum(process.cpu_times()[:2])
            for second in range(1, 31):
                write_up_to(380 + second)
                while time.monotonic() < began + second:
                    tui.read()
            share, rate = (sum(process.cpu_times()[:2]) - spent) / 30, (len(tui.output) - sent) / 30 / 1024
    print(f"Attached at one step a second, 120x40: {share:.1%} of a core, {rate:.1f} KB/s")


def keys() -> None:
    titles, delays = [b"Learning rate", b"Gradient norm", b"Tokens/s", b"Memory, MB", b"Loss "], []
    with closing(Pty("--demo", "--run-dir", "keys", cold=True, **SETTING)) as tui:
        tui.until(lambda: b"ema " in tui.output)
        for title in titles * 20:
            began, sent = time.monotonic(), len(tui.output)
            tui.press("m")
            tui.until(lambda title=title, sent=sent: title in tui.output[sent:])
            delays.append(1000 * (time.monotonic() - began))
            while time.monotonic() < began + 0.2:
                tui.read()
    median, p95 = statistics.median(delays), statistics.quantiles(delays, n=20)[-1]
    print(f"Key press to redraw: median {median:.0f} ms, p95 {p95:.0f} ms")


def speed() -> None:
    def seconds_of_steps() -> float:
        steps = [event for event in map(json.loads, Path("runs/demo/events.jsonl").open()) if event["type"] == "step"]  # noqa: SIM115
        return steps[-1]["time"] - steps[2]["time"]

    def screen_seconds(tui: Pty) -> float:
        return sum(psutil.Process(tui.process.pid).threads()[0][1:])

    headless, on_screen, shares = [], [], []
    for _ in range(4):
        subprocess.run([MORO_TUI, *DEMO], capture_output=True, check=True)
        headless.append(seconds_of_steps())
        with closing(Pty(*DEMO, cold=True, **SETTING)) as tui:
            tui.until(lambda: b"ema " in tui.output)
            began, spent = time.monotonic(), screen_seconds(tui)
            while b"To use it" not in tui.output:
                tui.read(1)
            shares.append((screen_seconds(tui) - spent) / (time.monotonic() - began))
        on_screen.append(seconds_of_steps())
    ratio = statistics.median(headless) / statistics.median(on_screen)
    print(
        f"Speed with the screen up: {ratio:.1%} (seconds: {_listed(headless)} headless, {_listed(on_screen)} on screen)"
    )
    print(f"The screen's thread meanwhile: {statistics.median(shares):.1%} of a core")


def _listed(values: list[float]) -> str:
    return " ".join(f"{value:.1f}" for value in values)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for measure in (start, attach, idle, keys, speed):
            if measure.__name__ in sys.argv[1:] or not sys.argv[1:]:
                measure()
