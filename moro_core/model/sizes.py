"""What a model holds between steps, counted from its outline."""

from dataclasses import dataclass
from typing import Any

import torch

from moro_core.config.settings import Settings
from moro_core.device.budget import MB
from moro_core.errors import BadInput
from moro_core.model import quantization
from moro_core.model.adapter import with_adapter
from moro_core.model.source import ModelSource

_SMALLEST_IN_8_BITS = 4096  # bitsandbytes keeps the moments of a smaller tensor in fp32


@dataclass(frozen=True)
class Sizes:
    parameters: int
    trained: int
    weights_mb: float
    gradients_mb: float
    optimizer_mb: float

    @property
    def total_mb(self) -> float:
        return self.weights_mb + self.gradients_mb + self.optimizer_mb


def count_sizes(source: ModelSource, settings: Settings, dtype: torch.dtype) -> Sizes:
    with torch.device("meta"):
        base = source.build(torch.float32)
        quantized = {id(base.get_parameter(name)) for name in quantization.quantizable(base)}
        options = source.lora_options(base, settings)
        if source.quantization(settings) != "none":
            _refuse_to_train_quantized(base, options.get("modules_to_save") or [])
        weights = list(with_adapter(base, settings, options).parameters())
    per_quantized = quantization.BYTES_PER_WEIGHT.get(source.quantization(settings), dtype.itemsize)
    frozen_bytes = sum(
        each.numel() * (per_quantized if id(each) in quantized else dtype.itemsize)
        for each in weights
        if not each.requires_grad
    )
    trained = [each.numel() for each in weights if each.requires_grad]
    has_small_moments = settings.training.optimizer != "adamw_torch"
    moments = sum(size * (2.03 if has_small_moments and size >= _SMALLEST_IN_8_BITS else 8) for size in trained)
    return Sizes(
        parameters=sum(each.numel() for each in source.outline.parameters()),
        trained=sum(trained),
        weights_mb=(frozen_bytes + 4 * sum(trained)) / MB,
        gradients_mb=4 * sum(trained) / MB,
        optimizer_mb=moments / MB,
    )


def _refuse_to_train_quantized(base: Any, modules_to_save: list[str]) -> None:
    prefixes = tuple(f"{name}." for name in modules_to_save)
    if weight := min((name for name in quantization.quantizable(base) if name.startswith(prefixes)), default=None):
        raise BadInput(
            f"adapter.modules_to_save: {weight} is quantized, and so cannot be trained. "
            "Remove its layer from the list, or set model.quantization to none."
        )
