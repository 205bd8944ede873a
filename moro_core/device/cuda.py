"""The budget on a GPU: a cap on what PyTorch's allocator reserves."""

import os
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

import pynvml
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import MB, Reading
from moro_core.device.builds import why_no_kernel_runs
from moro_core.device.errors import classify
from moro_core.device.memory import Memory
from moro_core.device.ram import Ram
from moro_core.device.sensors import GpuSensor, find_card, nvml
from moro_core.errors import BadInput

_USUAL_CONTEXT_MB, _LARGEST_CONTEXT_MB = 300, 1024
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
_WSL_GPU = Path("/dev/dxg")


def tune_for_changing_shapes() -> None:
    """Set CUDA up for micro-batches that each have another size. Call it before CUDA starts, and never in a script."""
    # cuDNN's attention, which PyTorch prefers on an H100, builds a plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Segments of a fixed size fragment, and the budget counts the fragments. WSL's driver cannot grow a segment.
    if torch.version.cuda and not _WSL_GPU.exists() and not any(name in os.environ for name in _ALLOCATOR_SETTINGS):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


class CudaMemory(Memory):
    label = "VRAM"

    def __init__(self, index: int, settings: MemorySettings) -> None:
        if problem := why_no_kernel_runs(index):
            raise BadInput(problem)
        self.device, self._ram = torch.device("cuda", index), Ram()
        properties = torch.cuda.get_device_properties(index)
        self.name, self._allocator_total_mb = properties.name, properties.total_memory / MB
        self.is_apart_from_ram = not properties.is_integrated
        self.uuid, self._cleanup = card_uuid(index), ExitStack()
        self._card = find_card(self.uuid) if self._cleanup.enter_context(nvml()) else None

        # The margin pays for this process's context, so the context must not count as a neighbour too. It is
        # measured as it comes into being, because inside a container NVML's process ids are not ours.
        before = self._in_use()
        torch.cuda.set_device(index)
        self._start()
        after = self._in_use()
        grown = after.others_mb - before.others_mb
        self._context_mb = min(max(0.0, grown), _LARGEST_CONTEXT_MB)
        if self._card is None:  # without NVML, the first reading has itself created the context
            self._context_mb = _USUAL_CONTEXT_MB
        super().__init__(settings)

    def used_mb(self) -> float:
        return torch.cuda.memory_reserved(self.device) / MB

    def peak_mb(self) -> float:
        return torch.cuda.max_memory_reserved(self.device) / MB

    def cache_mb(self) -> float:
        return self.peak_mb() - torch.cuda.max_memory_allocated(self.device) / MB

    def spare_ram_mb(self) -> float:
        if not self.is_apart_from_ram:
            return (self.budget.usable_mb - self.peak_mb()) / 2
        ram = self._ram.read(own_mb=0)
        return (ram.total_mb - ram.others_mb) / 2

    def holders(self) -> Mapping[int, int | None]:
        if not self.is_apart_from_ram:
            return super().holders()
        return (GpuSensor(self._card).read().processes or {}) if self._card else {}

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.device)

    def check(self) -> None:
        """Do nothing, since the allocator raises by itself."""

    def ran_out(self, error: BaseException) -> bool:
        return classify(error) in {"oom", "maybe_oom"}

    def answers(self) -> bool:
        try:
            return (torch.ones(1, device=self.device) + 1).item() == 2
        except RuntimeError as error:
            return classify(error) == "oom"  # only a working allocator can say that

    def lift(self) -> None:
        with suppress(RuntimeError):
            self._cap(self._allocator_total_mb)

    def close(self) -> None:
        self.lift()
        self._cleanup.close()

    def _start(self) -> None:
        """Run a first kernel, so that a card which cannot compute fails here. A full one fails the budget later."""
        try:
            torch.ones(1, device=self.device).item()
        except RuntimeError as error:
            if not self.ran_out(error):
                raise

    def _in_use(self) -> Reading:
        """Return what is on the GPU beside what our allocator holds. The driver's reserve is left out of the total."""
        if not self.is_apart_from_ram:  # CUDA would count the page cache, with the model's own files, as used
            return self._ram.read(own_mb=self.used_mb())
        free, total = self._free_and_total()
        return Reading(total / MB, (total - free) / MB - self.used_mb())

    def _free_and_total(self) -> tuple[int, int]:
        if self._card is not None:
            with suppress(pynvml.NVMLError):  # unsupported on some devices, and containers lose NVML mid-run
                info = pynvml.nvmlDeviceGetMemoryInfo(self._card, version=pynvml.nvmlMemory_v2)
                return info.free, info.total - info.reserved
        return torch.cuda.mem_get_info(self.device)

    def _read(self) -> Reading:
        in_use = self._in_use()
        return Reading(in_use.total_mb, max(0.0, in_use.others_mb - self._context_mb))

    def _cap(self, usable_mb: float) -> None:
        torch.cuda.set_per_process_memory_fraction(min(1.0, usable_mb / self._allocator_total_mb), self.device)
        if self.used_mb() > usable_mb:  # the cap stops only new reservations
            self._release_cache()

    def _release_cache(self) -> None:
        torch.cuda.empty_cache()


def card_uuid(index: int) -> str:
    """Return a GPU's UUID as NVML spells it."""
    uuid = str(torch.cuda.get_device_properties(index).uuid)
    return uuid if uuid.startswith(("GPU-", "MIG-")) else f"GPU-{uuid}"
