"""Where a run's model is loaded to be evaluated or talked to. A live trainer keeps all the memory that it needs."""

import torch

from moro_core.config.settings import MemorySettings, Settings
from moro_core.device.choice import device_here
from moro_core.device.cuda import card_uuid
from moro_core.device.sensors import GpuSensor, find_card, nvml
from moro_core.errors import BadInput
from moro_core.run.state import RunState

_TO_WORK_IN_MB = 1024
_HEADROOM = 1.1  # a later step may need more than any so far


def device_for(settings: Settings, live: RunState | None, weights_mb: float) -> tuple[torch.device, MemorySettings]:
    """Return the device to use, and the budget there. `live` is the run's state if it is being trained."""
    try:
        device = device_here(settings.training.device)
    except BadInput:  # the run comes from another machine
        device = device_here("auto")
    if not live or device.type == "cpu":
        return device, settings.memory
    margin_mb = settings.memory.safety_margin_mb
    rooms = [room_beside(live, index) for index in range(torch.cuda.device_count())]
    if rooms and max(rooms) >= weights_mb + _TO_WORK_IN_MB + margin_mb:
        budget = MemorySettings(vram_gb=max(rooms) / 1024, safety_margin_mb=margin_mb)
        return torch.device("cuda", rooms.index(max(rooms))), budget
    return torch.device("cpu"), MemorySettings()


def room_beside(live: RunState, index: int) -> float:
    """Return the MB on a card that stay free when the trainer is at its peak. NVML tells without starting CUDA."""
    uuid = card_uuid(index)
    with nvml() as is_there:
        gpu = GpuSensor(card).read() if is_there and (card := find_card(uuid)) else None
    budget = live.budget
    if not gpu or gpu.total_mb is None or gpu.used_mb is None or not budget or not live.last_step:
        return 0.0
    free_mb = gpu.total_mb - gpu.used_mb
    if uuid != budget.gpu and not live.workers:
        return free_mb
    peak_mb = _HEADROOM * max([live.peak_mb, *(worker.memory_mb for worker in live.workers)])
    return min(free_mb, budget.total_mb - budget.others_mb - budget.margin_mb - peak_mb)
