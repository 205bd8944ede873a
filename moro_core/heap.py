"""Keeping glibc's heap tight, which matters where the tensors live in it.

glibc keeps the small leftovers of each aligned allocation in caches that never merge with their neighbours, so the
room of a freed tensor is too small for the next one of its size. Only a new start can switch the caches off.
"""

import os
import sys
from contextlib import suppress

_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def restart_with_a_tight_heap() -> None:
    """The same process and command line. A user's own tunables are left alone."""
    if sys.platform != "linux" or "GLIBC_TUNABLES" in os.environ or any(map(os.path.exists, _GPU_DEVICES)):
        return
    with suppress(OSError):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": _TUNABLES})
