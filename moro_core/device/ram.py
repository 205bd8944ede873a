"""How much RAM this process could have: the machine's, or less where a control group limits it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from moro_core.device.budget import MB, Reading

# The limit, the usage, and the keys in memory.stat of the file cache, which the kernel gives up under pressure.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = ("memory.max", "memory.current", ("active_file", "inactive_file"))


class Ram:
    def __init__(self, root: Path = Path("/")) -> None:
        self._groups = list(_control_groups(root))

    def read(self, own_mb: float, sharers: int = 1) -> Reading:
        """Read the RAM that is to be had. Each of `sharers` counts on an equal part of what is free."""
        machine = psutil.virtual_memory()
        total, available = min([(machine.total, machine.available), *self._limits()], key=lambda pair: pair[1])
        return Reading(total / MB, max(0.0, (total - available / sharers) / MB - own_mb))

    def _limits(self) -> Iterator[tuple[int, int]]:
        for folder, (limit_file, usage_file, cache_keys) in self._groups:
            with suppress(OSError, ValueError):  # "max" is no number, and means no limit
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                if limit < 2**60:  # how version 1 spells no limit
                    stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                    yield limit, limit - usage + sum(int(stat.get(key, 0)) for key in cache_keys)


def kills_for_memory(root: Path = Path("/")) -> int:
    """Count the kernel's kills for RAM in this process's control group, or without one on the whole machine."""
    group = next((folder for folder, _ in _control_groups(root)), None)
    own = (group / "memory.events", group / "memory.oom_control") if group else ()
    for counters in (*own, root / "proc/vmstat"):
        with suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", counters.read_text(), re.MULTILINE):
                return int(count[1])
    return 0


def _control_groups(root: Path) -> Iterator[tuple[Path, tuple[str, str, tuple[str, str]]]]:
    """Find this process's control group and those above it, since any of them may hold the limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, files = (root / "sys/fs/cgroup/memory", _V1) if controllers else (root / "sys/fs/cgroup", _V2)
        group = Path(path.lstrip("/"))
        yield from ((mount / level, files) for level in (group, *group.parents) if (mount / level / files[0]).exists())
