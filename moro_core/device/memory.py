"""A device's memory, as the trainer sees it."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Literal

import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import Budget, Reading
from moro_core.device.neighbours import held_in_ram


class Memory(ABC):
    device: torch.device
    name: str
    label: Literal["VRAM", "RAM"]
    budget: Budget
    uuid: str | None = None  # of a GPU
    is_apart_from_ram = False  # so that a tensor which moves to RAM makes room

    def __init__(self, settings: MemorySettings) -> None:
        self._settings = settings
        self.enforce()

    def enforce(self) -> None:
        """Look again at the settings and at other processes, and hold the run to the budget that results."""
        self.budget = Budget.of(self._read(), self._settings)
        self._cap(self.budget.usable_mb)

    def flush(self) -> float:
        """Give back what nothing uses, and return how many MB that was."""
        before = self.used_mb()
        gc.collect()
        self._release_cache()
        return max(0.0, before - self.used_mb())

    def close(self) -> None:
        self.lift()

    def cache_mb(self) -> float:
        """Return the part of the peak that held no tensor, where the allocator tells."""
        return 0.0

    def room_mb(self) -> float:
        """Return what a step could take. A flush is worth a retry only if it makes this grow."""
        return self.budget.usable_mb - self.used_mb()

    def alone_mb(self) -> float:
        """Return the budget that there would be without other people's processes."""
        return self.budget.allowed_mb

    def holders(self) -> Mapping[int, int | None]:
        """Return the MB that each process holds of this memory, by its id, as far as that is known."""
        return held_in_ram()

    @abstractmethod
    def used_mb(self) -> float:
        """Return what counts against the budget now."""

    @abstractmethod
    def peak_mb(self) -> float:
        """Return the most that was used since `reset_peak`."""

    @abstractmethod
    def spare_ram_mb(self) -> float:
        """Return how much RAM could be taken beside a step like the last one."""

    @abstractmethod
    def reset_peak(self) -> None: ...

    @abstractmethod
    def check(self) -> None:
        """Raise if the run is over its budget. For a device whose allocator does not do so itself."""

    @abstractmethod
    def ran_out(self, error: BaseException) -> bool:
        """Return whether `error` may be this device running out of memory."""

    @abstractmethod
    def answers(self) -> bool:
        """Return whether the device still computes."""

    @abstractmethod
    def lift(self) -> None:
        """Lift the budget, until the next `enforce`."""

    @abstractmethod
    def _read(self) -> Reading: ...

    @abstractmethod
    def _cap(self, usable_mb: float) -> None: ...

    @abstractmethod
    def _release_cache(self) -> None: ...
