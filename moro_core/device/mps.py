"""The budget on Apple's GPUs, which share the machine's RAM."""

import psutil
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import MB, Reading
from moro_core.device.errors import classify
from moro_core.device.memory import Memory
from moro_core.run.events import APPLE_GPU

_TORCHS_OWN_FRACTION = 1.7


class MpsMemory(Memory):
    device = torch.device("mps")
    name = APPLE_GPU
    label = "VRAM"

    def __init__(self, settings: MemorySettings) -> None:
        self._total_mb, self._peak_mb = torch.mps.recommended_max_memory() / MB, 0.0
        super().__init__(settings)

    def used_mb(self) -> float:
        return torch.mps.driver_allocated_memory() / MB

    def peak_mb(self) -> float:
        self.check()
        return self._peak_mb

    def spare_ram_mb(self) -> float:
        return (self.budget.usable_mb - self.peak_mb()) / 2

    def reset_peak(self) -> None:
        self._peak_mb = 0.0

    def check(self) -> None:
        """Note the peak, which the allocator does not keep. It does raise by itself."""
        self._peak_mb = max(self._peak_mb, self.used_mb())

    def ran_out(self, error: BaseException) -> bool:
        return classify(error) in {"oom", "host_oom"}

    def answers(self) -> bool:
        return True

    def lift(self) -> None:
        torch.mps.set_per_process_memory_fraction(_TORCHS_OWN_FRACTION)

    def _read(self) -> Reading:
        within_reach_mb = psutil.virtual_memory().available / MB + self.used_mb()
        return Reading(self._total_mb, max(0.0, self._total_mb - within_reach_mb))

    def _cap(self, usable_mb: float) -> None:
        torch.mps.set_per_process_memory_fraction(max(usable_mb, 1.0) / self._total_mb)  # 0 would lift the cap

    def _release_cache(self) -> None:
        torch.mps.empty_cache()
