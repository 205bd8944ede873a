"""The budget on a GPU: a cap on what PyTorch's allocator reserves."""

from contextlib import ExitStack, suppress

import pynvml
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import MB, Reading
from moro_core.device.errors import classify
from moro_core.device.memory import Memory
from moro_core.device.ram import Ram
from moro_core.device.sensors import find_card, nvml

_USUAL_CONTEXT_MB, _LARGEST_CONTEXT_MB = 300, 1024


class CudaMemory(Memory):
    label = "VRAM"

    def __init__(self, index: int, settings: MemorySettings) -> None:
        self.device = torch.device("cuda", index)
        properties = torch.cuda.get_device_properties(index)
        self.name, self._allocator_total_mb = properties.name, properties.total_memory / MB
        self.uuid, self._cleanup = card_uuid(index), ExitStack()
        self._card = find_card(self.uuid) if self._cleanup.enter_context(nvml()) else None

        # The margin pays for this process's context, so the context must not count as a neighbour too. It is
        # measured as it comes into being, because inside a container NVML's process ids are not ours.
        before = self._in_use()
        torch.cuda.set_device(index)
        self.answers()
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
        ram = Ram().read(own_mb=0)
        return (ram.total_mb - ram.others_mb) / 2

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

    def _in_use(self) -> Reading:
        """Return what is on the GPU beside what our allocator holds. The driver's reserve is left out of the total."""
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
