"""Which device trains, and in what precision."""

import torch

from moro_core.config.settings import Settings
from moro_core.device.cuda import CudaMemory
from moro_core.device.host import HostMemory
from moro_core.device.memory import Memory
from moro_core.errors import BadInput
from moro_core.text import counted

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def open_device(settings: Settings) -> Memory:
    wanted, cards = settings.training.device, torch.cuda.device_count() if torch.cuda.is_available() else 0
    if wanted == "cpu" or (wanted == "auto" and not cards):
        return HostMemory(settings.memory)
    index = int(wanted.partition(":")[2] or 0)
    if index >= cards:
        reason = (
            f"PyTorch sees {counted(cards, 'GPU')}" if torch.version.cuda else "this PyTorch was built without CUDA"
        )
        raise BadInput(f"training.device is {wanted}, but {reason}. Pass --device {'cuda:0' if cards else 'cpu'}.")
    return CudaMemory(index, settings.memory)


def choose_precision(wanted: str, device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32" if wanted == "auto" else wanted  # few processors are faster in 16 bits, and most much slower
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "auto":
        return "bf16" if has_bf16 else "fp16"
    return wanted
