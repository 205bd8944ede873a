"""Whether the installed build of PyTorch can use this machine's NVIDIA cards, and which build could."""

import re
from contextlib import suppress
from typing import NamedTuple

import pynvml
import torch

from moro_core.device.sensors import nvml

Version = tuple[int, int]
_TURING, _BLACKWELL = (7, 5), (10, 0)  # builds for CUDA 13 begin at the first, and those for 12.6 end before the second


class _Driver(NamedTuple):
    cuda: Version  # the newest that it runs
    card: str
    capability: Version


def why_no_card_is_seen() -> str | None:
    """Return why PyTorch sees none of the driver's cards, and the fix. None if its build is not the cause."""
    if torch.version.hip or not (driver := _ask_the_driver()):
        return None
    fix = _what_to_install(driver.capability, driver.cuda)
    if not torch.version.cuda:
        return f"This machine has a GPU ({driver.card}), but PyTorch {torch.__version__} is built without CUDA. {fix}"
    if int(torch.version.cuda.partition(".")[0]) > driver.cuda[0]:  # any driver of the same major version will do
        return (
            f"PyTorch {torch.__version__} is built for CUDA {torch.version.cuda}, but the driver of the {driver.card} "
            f"runs only CUDA {_dotted(driver.cuda)}. {fix}"
        )
    return None


def why_no_kernel_runs(index: int) -> str | None:
    """Return why PyTorch has no kernels for a card that it sees, and the fix. None if it has."""
    if not torch.version.cuda:
        return None
    capability, built = torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()
    if not built or any(_runs_on(architecture, capability) for architecture in built):
        return None
    driver = _ask_the_driver()
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} "
        f"(compute capability {_dotted(capability)}). {_what_to_install(capability, driver.cuda if driver else None)}"
    )


def _runs_on(architecture: str, capability: Version) -> bool:
    """Machine code (`sm_86`) runs on later cards of its generation, and PTX (`compute_86`) on all later cards."""
    built_for = divmod(int(re.sub(r"\D", "", architecture)), 10)
    return built_for <= capability and (architecture.startswith("compute_") or built_for[0] == capability[0])


def _what_to_install(capability: Version, drivers_cuda: Version | None) -> str:
    if capability < _TURING or (drivers_cuda and drivers_cuda < (13, 0) and capability < _BLACKWELL):
        needed = (12, 6)
    else:
        needed = (13, 0)
    build = f"PyTorch's build for CUDA {_dotted(needed)}, as pytorch.org/get-started shows"
    if drivers_cuda and drivers_cuda[0] < needed[0]:
        return f"Update the NVIDIA driver, and install {build}."
    return f"Install {build}."


def _ask_the_driver() -> _Driver | None:
    with nvml() as works, suppress(pynvml.NVMLError):
        if works and pynvml.nvmlDeviceGetCount():
            card, version = pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlSystemGetCudaDriverVersion_v2()
            cuda = version // 1000, version % 1000 // 10
            return _Driver(cuda, pynvml.nvmlDeviceGetName(card), pynvml.nvmlDeviceGetCudaComputeCapability(card))
    return None


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
