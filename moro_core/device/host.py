"""The budget on a CPU: the resident memory of this process."""

import ctypes
import os
import re
import resource
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import MB, Reading
from moro_core.device.errors import OverBudget, classify
from moro_core.device.memory import Memory
from moro_core.device.ram import Ram
from moro_core.heap import keep_holes_out_of_a_mapping_limit

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / MB


def trim_heap() -> None:
    if _malloc_trim:
        _malloc_trim(0)


def limit_the_caches_of_onednn() -> None:
    """Keep oneDNN's kernels for a few shapes only. Call it before the first product on a CPU.

    Each micro-batch has another shape. By default, oneDNN and PyTorch each keep 1,024 kernels, which come to 500 MB
    that no flush frees.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "32")


class HostMemory(Memory):
    device = torch.device("cpu")
    name = "CPU"
    label = "RAM"

    def __init__(self, settings: MemorySettings, sharers: int = 1) -> None:
        self._ram, self._process, self._sharers = Ram(), psutil.Process(), sharers
        self._limit_mb = self._peak_mb = self._trimmed_mb = self._flushed_mb = 0.0
        self._kernel_tracks_peak = False
        super().__init__(settings)

    def used_mb(self) -> float:
        return self._process.memory_info().rss / MB

    def room_mb(self) -> float:
        """Return the room for a step.

        Holes in the heap count as room, since `check` gives them back, unless they alone are over the budget.
        """
        used_mb = self.used_mb()
        return self.budget.usable_mb - (used_mb if used_mb > self._limit_mb else min(used_mb, self._flushed_mb))

    def alone_mb(self) -> float:
        """Return this worker's part of that budget: the run's other workers on this machine do not go away."""
        return min(self.budget.allowed_mb, self.budget.reading.total_mb / self._sharers - self.budget.margin_mb)

    def flush(self) -> float:
        freed_mb = super().flush()
        self._flushed_mb = self.used_mb()
        return freed_mb

    def peak_mb(self) -> float:
        self._peak_mb = max(self._peak_mb, self._recent_peak_mb())
        return self._peak_mb

    def spare_ram_mb(self) -> float:
        return (self.budget.usable_mb - self.peak_mb()) / 2  # the next step may need more than the last

    def reset_peak(self) -> None:
        self._peak_mb = 0.0
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
            self._kernel_tracks_peak = True

    def check(self) -> None:
        most_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # cheap to read, and never too low
        if max(most_mb, self._peak_mb) <= min(self._limit_mb, (self._trimmed_mb + self._limit_mb) / 2):
            return
        if self.peak_mb() > self._limit_mb:
            raise OverBudget(f"Resident memory reached {self._peak_mb:,.0f} MB of a budget of {self._limit_mb:,.0f} MB")
        # Like CUDA's allocator, give the cache back before failing. Holes in the heap can triple what a step holds.
        if self.used_mb() > (self._trimmed_mb + self._limit_mb) / 2:
            self._release_cache()

    def ran_out(self, error: BaseException) -> bool:
        return classify(error) in {"host_oom", "oom"}

    def answers(self) -> bool:
        return True

    def lift(self) -> None:
        self._limit_mb = float("inf")

    def _recent_peak_mb(self) -> float:
        """Return the kernel's high-water mark, which also sees what a layer took and gave back between two checks."""
        if self._kernel_tracks_peak and (mark := re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())):
            return int(mark[1]) / 1024
        return self.used_mb()

    def _read(self) -> Reading:
        return self._ram.read(self.used_mb(), self._sharers)

    def _cap(self, usable_mb: float) -> None:
        self._limit_mb = usable_mb
        keep_holes_out_of_a_mapping_limit()

    def _release_cache(self) -> None:
        trim_heap()
        self._trimmed_mb = self.used_mb()
