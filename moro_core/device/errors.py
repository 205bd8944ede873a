"""What an exception from a device means. Out of memory has many spellings, and some fatal errors look like it."""

import re
from typing import Literal

ErrorClass = Literal["oom", "host_oom", "maybe_oom", "restart", "hardware", "disk", "corrupt_checkpoint", "bug"]
OF_A_BROKEN_DEVICE = {"restart", "hardware", "maybe_oom"}


class OverBudget(MemoryError):
    """The process has passed its budget of RAM. Raised between layers, before the kernel would kill it."""


# The first match decides.
_SPELLINGS: tuple[tuple[ErrorClass, str], ...] = (
    ("hardware", r"uncorrectable (ECC|NVLink) error|fallen off the bus"),
    ("bug", r"device-side assert triggered|out of resource: shared memory|failed to extend /dev/shm"),
    ("disk", r"No space left on device|[Qq]uota exceeded|File too large|PytorchStreamWriter failed"),
    ("corrupt_checkpoint", r"PytorchStreamReader failed"),
    ("restart", r"NCCL|Error out of memory at line|DEVICE_LOST"),
    ("oom", r"(CUDA|HIP|XPU|MPS backend) out of memory|Invalid buffer size"),
    ("host_oom", r"DefaultCPUAllocator|std::bad_alloc|Cannot allocate memory|could not create a primitive$"),
    ("host_oom", r"can't start new thread"),  # there is no room for its stack
    ("host_oom", r"error return without exception set|returned NULL without setting"),  # Python has none for a frame
    (
        "maybe_oom",
        r"out of memory|OUT_OF_DEVICE_MEMORY|_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)"
        r"|Unable to find a valid cuDNN algorithm|NVML_SUCCESS == r INTERNAL ASSERT",
    ),
    ("restart", r"(CUDA|HIP|cuDNN) error"),
)


def is_a_failed_write(error: BaseException) -> bool:
    """Return whether an error comes from the disk. safetensors and tokenizers have no type of their own for that."""
    return isinstance(error, OSError) or classify(error) == "disk" or "I/O" in str(error)


def classify(error: BaseException) -> ErrorClass:
    if isinstance(error, MemoryError):
        return "host_oom"
    if type(error).__name__ == "OutOfMemoryError":  # torch's own, whatever its text
        return "oom"
    return next((name for name, pattern in _SPELLINGS if re.search(pattern, str(error))), "bug")
