"""What readings of the hardware call for."""

from collections.abc import Iterator

from moro_core.run.events import Finding, Gpu, Link
from moro_core.text import counted, size

NEEDS_SERVICE = "The GPU needs a reset or service."
_USUAL_SLOWDOWN_C = 92
_BELOW_SLOWDOWN_C, _COOLING_C = 2, 10
_PACKETS_WORTH_A_WORD = 100


def gpu_findings(now: Gpu, before: Gpu | None) -> Iterator[Finding]:
    """Yield what is wrong with a GPU. Errors are counted since `before`, or else since the driver was loaded."""
    name = now.name if now.index is None else f"GPU {now.index} ({now.name})"

    def new(field: str) -> int:
        count, earlier = getattr(now, field), getattr(before, field) if before else 0
        return 0 if count is None or earlier is None else max(0, count - earlier)

    if now.lost:
        yield Finding(
            severity="hardware", kind="lost", message=f"{name} no longer answers. {NEEDS_SERVICE}", pci=now.pci
        )
    if errors := new("ecc_uncorrected"):
        message = f"{name} has had {counted(errors, 'uncorrected memory error')}. {NEEDS_SERVICE}"
        yield Finding(severity="hardware", kind="ecc_uncorrected", message=message, pci=now.pci)
    if errors := new("ecc_corrected"):
        message = f"{name} has corrected {counted(errors, 'memory error')}. A rising count can come before a failure."
        yield Finding(severity="info", kind="ecc_corrected", message=message, pci=now.pci)


def is_too_hot(gpu: Gpu, limit_c: float | None, *, was_too_hot: bool) -> bool:
    """Return whether training has to pause. A hot card must cool by some degrees, or it would stutter at the limit."""
    if "overheated" in (gpu.throttled or ()):
        return True
    limit_c = limit_c or (gpu.slowdown_c or _USUAL_SLOWDOWN_C) - _BELOW_SLOWDOWN_C
    if was_too_hot:
        limit_c -= _COOLING_C
    return gpu.temperature_c is not None and gpu.temperature_c >= limit_c


def disk_finding(free_mb: float | None, needed_mb: float) -> Finding | None:
    if free_mb is None or free_mb >= needed_mb:
        return None
    message = f"The disk has {size(free_mb)} free, and {size(needed_mb)} may be needed. Free some space."
    return Finding(severity="info", kind="disk", message=message)


def ram_finding(available_mb: float) -> Finding | None:
    if available_mb >= 512:
        return None
    message = f"Only {size(available_mb)} of RAM is available, so the kernel may kill a process."
    return Finding(severity="info", kind="ram", message=message)


def link_finding(now: Link | None, before: Link | None) -> Finding | None:
    """Return what is wrong with a network interface, from two readings that are some seconds apart."""
    if now is None or before is None:
        return None
    drops, resent = (now.drops or 0) - (before.drops or 0), (now.retransmits or 0) - (before.retransmits or 0)
    if now.up and max(drops, resent) < _PACKETS_WORTH_A_WORD:
        return None
    trouble = f"has dropped {counted(drops, 'packet')} and sent {resent:,} again" if now.up else "is down"
    return Finding(severity="info", kind="link", message=f"{now.interface} {trouble}. Check its cable and its switch.")
