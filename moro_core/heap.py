"""Keeping glibc's heap tight, which matters where the tensors live in it, and Python's collector off what stays.

glibc keeps the small leftovers of each aligned allocation in caches that never merge with their neighbours, so the
room of a freed tensor is too small for the next one of its size. Only a new start can switch the caches off.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def restart_with_a_tight_heap() -> None:
    """The same process and command line. A user's own tunables are left alone."""
    if sys.platform != "linux" or "GLIBC_TUNABLES" in os.environ or any(map(os.path.exists, _GPU_DEVICES)):
        return
    with suppress(OSError):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": _TUNABLES})


@contextmanager
def here_to_stay() -> Iterator[None]:
    """For imports. The collector would walk through their objects again and again: a quarter of a start."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if was_enabled:
            gc.enable()
