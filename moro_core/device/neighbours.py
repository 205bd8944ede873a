"""The other processes that hold a device's memory."""

from collections.abc import Mapping
from contextlib import suppress

import psutil

from moro_core.device.budget import MB
from moro_core.text import listed, size

_MOST_NAMED, _LEAST_NAMED_MB = 3, 64


def held_in_ram() -> dict[int, int | None]:
    """Return the resident MB of each process that this one may look at, by its id."""
    processes = psutil.process_iter(["memory_info"])
    return {each.pid: info.rss // MB for each in processes if (info := each.info["memory_info"])}


def largest_holders(held_mb: Mapping[int, int | None]) -> str:
    """Name the other processes that hold the most, as in "python (pid 7, ada) holds 2.0 GB", or return nothing."""
    own = psutil.Process().pid
    others = [(mb, pid) for pid, mb in held_mb.items() if pid != own and mb and mb >= _LEAST_NAMED_MB]
    largest = sorted(others, reverse=True)[:_MOST_NAMED]
    return listed([f"{_named(pid)} holds {size(mb)}" for mb, pid in largest]) if largest else ""


def _named(pid: int) -> str:
    with suppress(psutil.Error):  # it has ended, or is outside this container
        process = psutil.Process(pid)
        return f"{process.name()} (pid {pid}, {process.username()})"
    return f"pid {pid}"
