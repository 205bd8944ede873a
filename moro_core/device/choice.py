"""Which device trains, and in what precision."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch

from moro_core.config.layout import Place
from moro_core.config.settings import MemorySettings, Settings
from moro_core.device.builds import why_no_card_is_seen
from moro_core.device.cuda import CudaMemory, card_uuid, tune_for_changing_shapes
from moro_core.device.host import HostMemory, limit_the_caches_of_onednn
from moro_core.device.memory import Memory
from moro_core.device.mps import MpsMemory
from moro_core.device.sensors import GpuSensor, find_card, nvml
from moro_core.errors import BadInput
from moro_core.run.faults import GaveUp
from moro_core.run.journal import Journal
from moro_core.text import counted

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_IDLE_MB = 1024  # a desktop or an idle context


def device_here(wanted: str) -> torch.device:
    """Return the device that a setting means on this machine. ROCm's cards are `cuda` to PyTorch."""
    cards, has_mps = _cards(), torch.backends.mps.is_available()
    if wanted == "mps" and not has_mps:
        raise BadInput("training.device is mps, but this PyTorch sees no Apple GPU. Pass --device auto.")
    if wanted in {"cpu", "mps"} or (wanted == "auto" and not cards):
        return torch.device("mps" if has_mps and wanted != "cpu" else "cpu")
    if (index := int(wanted.partition(":")[2] or 0)) >= cards:
        if not cards and (problem := why_no_card_is_seen()):
            raise BadInput(problem)
        is_gpu_build = torch.version.cuda or torch.version.hip
        reason = f"PyTorch sees {counted(cards, 'GPU')}" if is_gpu_build else "this PyTorch has no CUDA"
        raise BadInput(f"training.device is {wanted}, but {reason}. Pass --device {'cuda:0' if cards else 'cpu'}.")
    return torch.device("cuda", index)


def open_memory(device: torch.device, settings: MemorySettings) -> Memory:
    if device.type == "cuda":
        return CudaMemory(device.index, settings)
    return MpsMemory(settings) if device.type == "mps" else HostMemory(settings)


def open_device(settings: Settings, journal: Journal, *, restarted: bool, place: Place | None = None) -> Memory:
    """Open a run's device, and keep away from a GPU that has failed it."""
    limit_the_caches_of_onednn()
    if settings.training.device != "cpu":
        tune_for_changing_shapes()
    if settings.training.device == "auto" and not _cards() and (problem := why_no_card_is_seen()):
        if torch.version.cuda:  # whoever installed this build meant to use the card
            raise BadInput(f"{problem} To train on the CPU, pass --device cpu.")
        journal.warn(f"{problem} This run is on the CPU")
    if place:
        return _open_among_others(settings, place)
    cards, retired, last = _cards(), journal.state.retired_gpus, journal.state.budget
    if restarted and last and last.gpu and int(settings.training.device.partition(":")[2] or 0) >= cards:
        raise GaveUp("The run's GPU is gone. Check it with `moro doctor`, and then run the same command again.")
    if (device := device_here(settings.training.device)).type != "cuda":
        return open_memory(device, settings.memory)
    index = device.index
    if why := retired.get(card_uuid(index)):
        if (free := _free_card(cards, retired)) is not None:
            journal.warn(f"cuda:{index} was taken out, so the run moves to cuda:{free}")
            index = free
        elif restarted:
            raise GaveUp(f"{why} No other GPU is free.")
        else:  # whoever starts the run again may have reset the card
            journal.warn(f"No other GPU is free, so cuda:{index} is used again, although it was taken out: {why}")
    return CudaMemory(index, settings.memory)


def _open_among_others(settings: Settings, place: Place) -> Memory:
    """Open the device of one of several workers. Each has a GPU to itself, counted from `training.device` on."""
    device = device_here(settings.training.device)
    if device.type == "cpu":
        return HostMemory(settings.memory, sharers=place.among)
    if device.type == "mps":
        raise BadInput("An Apple GPU takes one worker. Leave out --nproc-per-node, or pass --device cpu.")
    if device.index + place.among > _cards():
        raise BadInput(
            f"{counted(place.among, 'worker')}, spares included, need a GPU each from {device} on, and PyTorch sees "
            f"{counted(_cards(), 'GPU')}. Lower --nproc-per-node or --spares."
        )
    return CudaMemory(device.index + place.slot, settings.memory)


def _cards() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _free_card(cards: int, retired: Mapping[str, str]) -> int | None:
    with nvml():
        for index in range(cards):
            if (uuid := card_uuid(index)) in retired or (card := find_card(uuid)) is None:
                continue
            gpu = GpuSensor(card).read()
            if gpu.used_mb is not None and gpu.used_mb < _IDLE_MB and not gpu.ecc_uncorrected and not gpu.lost:
                return index
    return None


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Have torch compute the same bits each time. Enter it before CUDA starts."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def choose_precision(wanted: str, device: torch.device) -> str:
    if wanted != "auto":
        return wanted
    if device.type != "cuda":
        return "fp32"  # few processors are faster in 16 bits, and most much slower
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
