"""`moro doctor --gpu`: short, real training runs that show whether this machine is fit for a night."""

import json
import random
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

import torch

from moro_core.config.resolve import resolve, to_toml
from moro_core.config.settings import Settings
from moro_core.config.sources import from_mapping
from moro_core.demo.tiny_model import write_model
from moro_core.device.builds import why_no_card_is_seen, why_no_kernel_runs
from moro_core.device.choice import DTYPES, choose_precision, open_memory
from moro_core.device.cuda import tune_for_changing_shapes
from moro_core.launch.job import Job
from moro_core.launch.session import run_job
from moro_core.model import fast
from moro_core.model.language_model import LanguageModel
from moro_core.model.loading import load_model
from moro_core.model.source import ModelSource
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.progress import Progress
from moro_core.run.reader import recorded_state
from moro_core.text import first_line

_WORDS = ("plum", "pear", "fig", "quince", "apple", "cherry", "lime", "date")
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_key_value_heads": 1}
_SHARED_WORDS, _LONG_ROW, _ROOM_MB, _SECONDS_FOR_WORKERS = 150, 200, 250, 90
_AS_THE_SAME_LOSS = 0.02
_TO_BUILD_KERNELS = "Triton needs a C compiler and Python's headers: on Debian, gcc and python3-dev."
_TO_REACH_CARDS = "NCCL_DEBUG=INFO shows more. NCCL_P2P_DISABLE=1, or a larger /dev/shm in a container, often helps."


class Trial(NamedTuple):
    """The outcome of one check. After a warning, moro trains correctly but more slowly."""

    name: str
    status: Literal["ok", "warn", "fail"]
    detail: str


class _Failed(Exception):
    """A check has not passed, for the reason given."""


def try_the_gpus() -> Iterator[Trial]:
    """Check PyTorch's build on every card, and then train on the first of them and on all together."""
    tune_for_changing_shapes()
    yield from (build := list(_guarded("Build", _build)))
    if all(trial.status == "ok" for trial in build):
        yield from try_training(torch.device("cuda", 0), workers=torch.cuda.device_count())


def try_training(device: torch.device, workers: int) -> Iterator[Trial]:
    """Train tiny models on a device, in a folder that is removed afterwards."""
    usual = choose_precision("auto", device)
    precisions = [each for each in DTYPES if each != "bf16" or usual != "fp16"]  # older cards only emulate bf16
    variants = {precision: {"training.precision": precision} for precision in precisions}
    if find_spec("bitsandbytes"):
        variants["QLoRA"] = {"training.precision": usual, "model.quantization": "nf4"}
    with TemporaryDirectory(prefix="moro-doctor-") as folder:
        bench = _Bench(Path(folder), device)
        for name, changes in variants.items():
            yield from _guarded(f"Fast paths, {name}", partial(bench.fast_paths, changes))
            yield from _guarded(f"Training, {name}", partial(bench.training, changes))
        yield from _guarded("Out of memory", bench.out_of_memory)
        if workers > 1:
            yield from _guarded("Several workers", partial(bench.several_workers, workers))


def _guarded(name: str, check: Callable[[str], Iterator[Trial]]) -> Iterator[Trial]:
    try:
        yield from check(name)
    except _Failed as failure:
        yield Trial(name, "fail", str(failure))
    except Exception as error:  # finding what breaks here is the point
        yield Trial(name, "fail", f"{type(error).__name__}: {first_line(error)}")


def _build(name: str) -> Iterator[Trial]:
    if not torch.cuda.is_available():
        nothing = "PyTorch sees no GPU. See that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it."
        raise _Failed(why_no_card_is_seen() or nothing)
    for index in range(torch.cuda.device_count()):
        if problem := why_no_kernel_runs(index):
            raise _Failed(problem)
        ones = torch.ones(64, 64, device=f"cuda:{index}")
        if (ones @ ones != 64).any():
            raise _Failed(f"cuda:{index} has computed a wrong product.")
        yield Trial(
            name, "ok", f"PyTorch {torch.__version__} runs on cuda:{index}, {torch.cuda.get_device_name(index)}"
        )


class _Bench:
    """Two tiny models and their data. The rows share a beginning, so that training takes every fast path."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device, self._runs = folder, device, count()
        chance = random.Random(0)
        beginning = chance.choices(_WORDS, k=_SHARED_WORDS)
        short = [" ".join(beginning + chance.choices(_WORDS, k=chance.randint(4, 24))) for _ in range(64)]
        long = [" ".join(chance.choices(_WORDS, k=_LONG_ROW)) for _ in range(16)]
        for name, texts, shape in (("small", short, _SMALL), ("wide", long, {})):
            write_model(folder / name, texts, **shape)
            (folder / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

    def fast_paths(self, changes: dict[str, Any], name: str) -> Iterator[Trial]:
        settings = self._settings("small", changes)
        dtype, is_quantized = DTYPES[settings.training.precision], settings.model.quantization != "none"
        module = load_model(ModelSource(settings), settings, dtype, self._device, Progress(lambda _: None)).module
        model = LanguageModel(module, self._device, dtype, lambda: None)
        paths = fast.check(model, settings, lambda _: False)
        if sound := ", ".join(path.name for path in paths.sound):
            yield Trial(name, "ok", f"These agree with the model's own code: {sound}")
        for notice in paths.failed:
            yield Trial(name, "warn", f"{notice}. {_TO_BUILD_KERNELS}" if "fused kernel" in notice else notice)
        if settings.training.precision == choose_precision("auto", self._device) and not is_quantized:
            yield from (Trial(name, "warn", notice) for notice in paths.unavailable)

    def training(self, changes: dict[str, Any], name: str) -> Iterator[Trial]:
        losses = _losses(self._train("small", changes))
        _require_the_same(losses, _losses(self._train("small", changes | {"training.fast_paths": False})))
        if not losses[-1] < losses[0]:
            raise _Failed(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f}, and should have fallen.")
        yield Trial(name, "ok", f"The loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, as without the fast paths")

    def out_of_memory(self, name: str) -> Iterator[Trial]:
        """One micro-batch of the wide model's step needs about twice the room that it gets."""
        changes = {"adapter.type": "none", "training.precision": "fp32", "training.learning_rate": 1e-3}
        changes |= {"training.micro_batch_tokens": 8192, "training.max_steps": 2, "memory.safety_margin_mb": 0}
        unlimited = _losses(self._train("wide", changes))
        with closing(open_memory(self._device, self._settings("wide", {}).memory)) as memory:
            memory.flush()
            budget = {"memory.vram_gb": (memory.used_mb() + _ROOM_MB) / 1024}
        limited = self._train("wide", changes | budget)
        if not (ooms := [event for event in limited if isinstance(event, events.Oom)]):
            raise _Failed("The allocator went over its budget without an error, so a real shortage may not heal.")
        _require_the_same(_losses(limited), unlimited)
        yield Trial(name, "ok", f"Healed, with the same losses as without a limit: {ooms[0].message.split('. ')[0]}")

    def several_workers(self, workers: int, name: str) -> Iterator[Trial]:
        config, run = self._folder / "workers.toml", RunDirectory(self._folder / "workers")
        config.write_bytes(to_toml(self._settings("small", {})))
        launch = ["launch", "--config", str(config), "--run-dir", str(run.path), "--nproc-per-node", str(workers)]
        command = [sys.executable, "-m", "moro_core", *launch, "--set", "cluster.max_restarts=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as node:
            try:
                said = node.communicate(timeout=_SECONDS_FOR_WORKERS)[0].strip().rpartition("\n")[2]
            except subprocess.TimeoutExpired:
                node.kill()
                said = f"No end after {_SECONDS_FOR_WORKERS} s."
        state = recorded_state(run)
        if not (state.completed and state.last_step and state.last_step.world_size == workers):
            raise _Failed(f"{workers} workers could not train together. {said} {_TO_REACH_CARDS}")
        alone = _losses(self._train("small", {}))
        _require_the_same([state.last_step.loss or 0.0], alone[-1:])
        yield Trial(name, "ok", f"{workers} workers reached each other, and trained as one does")

    def _settings(self, size: str, changes: dict[str, Any]) -> Settings:
        usual = {
            "model.name": str(self._folder / size),
            "dataset.source": str(self._folder / f"{size}.jsonl"),
            "dataset.validation_ratio": 0,
            "training.device": str(self._device),
            "training.learning_rate": 2e-3,
            "training.max_steps": 4,
        }
        return resolve(from_mapping(usual | changes, "moro doctor"))

    def _train(self, size: str, changes: dict[str, Any]) -> list[events.Event]:
        heard: list[events.Event] = []
        run = RunDirectory(self._folder / f"run-{next(self._runs)}")
        if run_job(Job(self._settings(size, changes), run), lambda event, _: heard.append(event)):
            ending = next(event for event in heard if isinstance(event, events.Finished))
            raise _Failed(ending.message.partition(" (the traceback")[0])
        return heard


def _losses(heard: list[events.Event]) -> list[float]:
    return [event.loss or 0.0 for event in heard if isinstance(event, events.Step)]


def _require_the_same(losses: list[float], expected: list[float]) -> None:
    if len(losses) != len(expected):
        raise _Failed(f"It took {len(losses)} steps, where a plain run takes {len(expected)}.")
    for loss, other in zip(losses, expected, strict=True):
        if not abs(loss - other) <= _AS_THE_SAME_LOSS:
            raise _Failed(f"A step's loss was {loss:.3f}, where that of a plain run is {other:.3f}.")
