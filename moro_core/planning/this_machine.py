"""The device that a run here would get, and how it compares with a declared one."""

from contextlib import closing
from dataclasses import replace

from moro_core.config.settings import MemorySettings
from moro_core.device.choice import choose_precision, device_here, open_memory
from moro_core.planning.card import Card, declared_card


def card_for(wanted: str, memory: MemorySettings) -> Card:
    if not (declared := declared_card(wanted, memory)):
        return _here(wanted, memory)
    here = _here("cpu" if declared.type == "cpu" else "auto", memory)
    if here.type != declared.type:
        return replace(declared, notes=("This machine has no such GPU. To plan for its RAM, add --device cpu.",))
    if wanted.startswith("cuda:") and wanted != "cuda:0":
        return replace(declared, precision=here.precision)
    is_smaller = here.budget.usable_mb < declared.budget.usable_mb
    notes = (f"Here and now, {here.name} has {here.budget.explain()}.",) if is_smaller else ()
    return replace(declared, precision=here.precision, notes=notes)


def _here(wanted: str, settings: MemorySettings) -> Card:
    device = device_here(wanted)
    with closing(open_memory(device, settings)) as memory:
        return Card(memory.name, device.type, memory.budget, choose_precision("auto", device), memory.is_apart_from_ram)
