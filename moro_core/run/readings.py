"""Readings of the hardware in words, each with a label."""

from moro_core.run import events
from moro_core.text import size


def describe_gpu(gpu: events.Gpu) -> list[tuple[str, str]]:
    memory = "unknown" if gpu.used_mb is None or not gpu.total_mb else f"{size(gpu.used_mb)} of {size(gpu.total_mb)}"
    processes = [f"pid {pid}: {'unknown' if mb is None else size(mb)}" for pid, mb in (gpu.processes or {}).items()]
    throttled = "unknown" if gpu.throttled is None else ", ".join(gpu.throttled).replace("_", " ") or "no"
    return [
        ("GPU" if gpu.index is None else f"GPU {gpu.index}", gpu.name + (f" at {gpu.pci}" if gpu.pci else "")),
        ("  Memory", memory + (f" ({', '.join(processes)})" if processes else "")),
        ("  Use", _known(gpu.use_percent, "%")),
        ("  Power", f"{_known(gpu.power_w, ' W')}, limit {_known(gpu.power_limit_w, ' W')}"),
        ("  Heat", f"{_known(gpu.temperature_c, '°C')}, slows down at {_known(gpu.slowdown_c, '°C')}"),
        ("  Throttle", throttled),
        ("  ECC", f"corrected {_known(gpu.ecc_corrected)}, uncorrected {_known(gpu.ecc_uncorrected)}"),
    ]


def describe_host(health: events.Health) -> list[tuple[str, str]]:
    return [
        ("RAM", f"{size(health.ram_available_mb)} available of {size(health.ram_total_mb)}"),
        ("Disk", "unknown" if health.disk_free_mb is None else f"{size(health.disk_free_mb)} free"),
    ]


def _known(value: int | None, unit: str = "") -> str:
    return "unknown" if value is None else f"{value:,}{unit}"
