"""Training under a real memory limit, in a process of its own so that its memory is known."""

import gc
import os
import resource

import psutil
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.host import HostMemory, resident_mb, trim_heap
from moro_core.heap import give_each_tensor_its_own_mapping
from moro_core.run.events import Step
from tests.support.models import write_model
from tests.support.warm import forks


def train_within(shop, room_mb, settings=None, name="limited"):
    """With a budget of `room_mb` over what the process holds at rest."""
    return _in_a_process(_with_budget, shop, room_mb, settings or {}, name)


def train_without_heap_holes(shop, room_mb, settings=None):
    """As `train_within`, for a test of predictions: holes in the heap add tens of MB to a peak, at random."""
    return _in_a_process(_with_a_mapping_per_tensor, shop, room_mb, settings or {}, "limited")


def train_under_rlimit(shop, room_mb, name="limited"):
    """With no budget, and an allocator that fails `room_mb` over what the first step left mapped."""
    return _in_a_process(_with_rlimit, shop, room_mb, {}, name)


def train_beside_the_process(shop, room_mb):
    """With a budget of `room_mb` over a process that holds no model. Also returns how far its peak was over that."""
    run = _in_a_process(_without_a_model, shop, room_mb, {}, "limited")
    return run, float((run.path / "growth").read_text())


def _in_a_process(work, shop, room_mb, settings, name):
    process = forks.Process(
        target=_with_this_cache, args=(os.environ["XDG_CACHE_HOME"], work, shop, room_mb, settings, name)
    )
    process.start()
    process.join()
    assert process.exitcode == 0
    return shop.record(name)


def _with_this_cache(folder, work, *arguments):
    os.environ["XDG_CACHE_HOME"] = folder
    work(*arguments)


def _with_budget(shop, room_mb, settings, name):
    shop.train({"training.max_steps": 1, "dataset.max_seq_length": 32, "healing.clamp": "truncate"}, f"{name}-warm-up")
    gc.collect()
    trim_heap()
    if shop.settings["training.device"] == "cpu":
        resting_mb = resident_mb()
    else:
        torch.cuda.empty_cache()
        resting_mb = torch.cuda.memory_reserved() / 2**20
    shop.train({"memory.vram_gb": (resting_mb + room_mb + 1024) / 1024} | settings, name)


def _without_a_model(shop, room_mb, _settings, name):
    give_each_tensor_its_own_mapping()
    shop.train({"model.name": str(write_model(shop.folder / "small")), "training.max_steps": 1}, f"{name}-warm-up")
    memory, peaks = HostMemory(MemorySettings()), []
    memory.flush()
    memory.reset_peak()
    resting_mb = memory.used_mb()
    budget = {"memory.vram_gb": (resting_mb + room_mb + 1024) / 1024}
    run = shop.train(budget, name, on_event=lambda _: peaks.append(memory.peak_mb()))
    (run.path / "growth").write_text(str(max(peaks) - resting_mb))


def _with_a_mapping_per_tensor(*arguments):
    give_each_tensor_its_own_mapping()
    _with_budget(*arguments)


def _with_rlimit(shop, room_mb, settings, name):
    def limit(event):
        if isinstance(event, Step) and event.step == 1:
            mapped = psutil.Process().memory_info().data
            resource.setrlimit(resource.RLIMIT_DATA, (mapped + room_mb * 2**20, resource.RLIM_INFINITY))

    shop.train(settings, name, on_event=limit)
