"""Keeping glibc's heap tight, which matters where the tensors live in it, and Python's collector off what stays.

glibc keeps the small leftovers of each aligned allocation in caches that never merge with their neighbours, so the
room of a freed tensor is too small for the next one of its size. Only a new start can switch the caches off.
"""

import atexit
import ctypes
import gc
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TUNABLES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_M_MMAP_THRESHOLD = -3


def restart_with_a_tight_heap() -> None:
    """Start this process again with glibc's small caches off. A user's own tunables are left alone."""
    if sys.platform != "linux" or "GLIBC_TUNABLES" in os.environ or any(map(os.path.exists, _GPU_DEVICES)):
        return
    with suppress(OSError):
        os.execve(sys.executable, sys.orig_argv, os.environ | {"GLIBC_TUNABLES": _TUNABLES})


def keep_holes_out_of_a_mapping_limit() -> None:
    """Avoid holes in the heap under `ulimit -d` or `-v`, which count them. They can triple what a step needs.

    So without a tight heap each tensor gets a mapping of its own from here on, at the cost of more page faults.
    """
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS))
    is_limited = any(limit != resource.RLIM_INFINITY for limit in limits)
    if is_limited and "GLIBC_TUNABLES" not in os.environ:
        give_each_tensor_its_own_mapping()


def give_each_tensor_its_own_mapping() -> None:
    """Make glibc map each large allocation on its own, so that freeing it leaves no hole in the heap."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)


def spare_the_last_collections() -> None:
    """Call this at exit, where Python's collections would take a second. Triton needs them, as below."""
    if "triton" not in sys.modules:
        gc.freeze()


@contextmanager
def here_to_stay() -> Iterator[None]:
    """Hide what is imported inside from the collector, whose walks through it would take a quarter of a start."""
    was_enabled, modules = gc.isenabled(), len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
            if "triton" in sys.modules:  # which reports what the last collections miss as leaks
                atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()
