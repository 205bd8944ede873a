"""Where a run's model is loaded to be evaluated or talked to. A live trainer keeps all the memory that it needs."""

import torch

from moro_core.config.settings import MemorySettings, Settings
from moro_core.device.choice import DTYPES, choose_precision, device_here, open_memory
from moro_core.device.cuda import card_uuid, tune_for_changing_shapes
from moro_core.device.host import limit_the_caches_of_onednn
from moro_core.device.memory import Memory
from moro_core.device.sensors import GpuSensor, find_card, nvml
from moro_core.errors import BadInput
from moro_core.model.sizes import count_sizes, streaming_within
from moro_core.model.source import ModelSource
from moro_core.run.journal import Journal
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.text import size
from moro_core.trained.steps import ChosenStep

_TO_WORK_IN_MB, _LEAST_TO_WORK_IN_MB = 1024, 200
_HEADROOM = 1.1  # a later step may need more than any so far


def memory_for(chosen: ChosenStep, source: ModelSource, named: str | None, journal: Journal) -> Memory:
    """Open the device that the user has `named`, or else one that suits, with its budget."""
    limit_the_caches_of_onednn()
    settings, live = chosen.settings, RunReader(chosen.run).catch_up() if chosen.run.has_trainer() else None
    if named:
        device, budget = device_here(named), settings.memory
    else:
        device, budget = device_for(settings, live, count_sizes(source, settings, DTYPES[chosen.precision]).weights_mb)
    if device.type != "cpu":
        tune_for_changing_shapes()
    elif _is_trained_on_a_gpu(chosen.state):
        if live and not named:
            journal.inform("The GPU has no room beyond the trainer's peak, so this runs on the CPU")
        if budget.vram_gb == chosen.state.settings.get("memory.vram_gb"):  # and so was meant for the GPU
            budget = MemorySettings()
    elif live and live.ready:
        growth_mb = max(0.0, _HEADROOM * live.peak_mb - live.ready.resting_mb) * max(1, len(live.workers))
        declared = budget.vram_gb if budget.vram_gb == "auto" else budget.vram_gb + growth_mb / 1024
        budget = MemorySettings(vram_gb=declared, safety_margin_mb=budget.safety_margin_mb + round(growth_mb))
    return open_memory(device, budget)


def form_that_fits(chosen: ChosenStep, source: ModelSource, memory: Memory) -> tuple[torch.dtype, int]:
    """Return the precision to load a model in, and how many of its layers then have to be streamed.

    It is the run's own precision on its own kind of device. A CPU in place of a GPU gets fp32, or else bf16.
    """
    is_on_the_cpu, precisions = memory.device.type == "cpu", [chosen.precision]
    if _is_trained_on_a_gpu(chosen.state) == is_on_the_cpu:
        precisions = ["fp32", "bf16"] if is_on_the_cpu else [choose_precision("auto", memory.device)]
    room_mb = memory.budget.usable_mb - memory.used_mb()
    for precision in precisions:
        sizes = count_sizes(source, chosen.settings, DTYPES[precision])
        needed_mb = sizes.weights_mb + (sizes.gradients_mb if is_on_the_cpu else 0)  # the other model's trained weights
        if needed_mb + _LEAST_TO_WORK_IN_MB < room_mb:
            return DTYPES[precision], 0
    streaming = streaming_within(memory, sizes, chosen.settings)
    if needed_mb - (streaming.freed_mb if streaming else 0) < room_mb:
        return DTYPES[precision], streaming.layers if streaming else 0
    raise does_not_fit(f"at least {size(memory.used_mb() + needed_mb)}", memory, chosen.settings)


def does_not_fit(need: str, memory: Memory, settings: Settings) -> BadInput:
    has = f"{memory.name} has {memory.budget.explain()}"
    return BadInput(
        f"{has}, and {settings.model.name} needs {need}. Free some memory, or raise memory.vram_gb with --set."
    )


def device_for(settings: Settings, live: RunState | None, weights_mb: float) -> tuple[torch.device, MemorySettings]:
    """Return the device to use, and the budget there. `live` is the run's state if it is being trained."""
    try:
        device = device_here(settings.training.device)
    except BadInput:  # the run comes from another machine
        device = device_here("auto")
    if not live or device.type == "cpu":
        return device, settings.memory
    margin_mb = settings.memory.safety_margin_mb
    rooms = [_room_beside(live, index) for index in range(torch.cuda.device_count())]
    if rooms and max(rooms) >= weights_mb + _TO_WORK_IN_MB + margin_mb:
        budget = MemorySettings(vram_gb=max(rooms) / 1024, safety_margin_mb=margin_mb)
        return torch.device("cuda", rooms.index(max(rooms))), budget
    return torch.device("cpu"), MemorySettings()


def _room_beside(live: RunState, index: int) -> float:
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


def _is_trained_on_a_gpu(state: RunState) -> bool:
    return state.budget is not None and state.budget.label == "VRAM"
