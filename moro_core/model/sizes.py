"""What a model holds between steps, counted from its outline, and how much of that has to be streamed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moro_core.config.settings import Settings
from moro_core.device.budget import MB
from moro_core.device.memory import Memory
from moro_core.errors import BadInput
from moro_core.model import quantization
from moro_core.model.adapter import with_adapter
from moro_core.model.layers import layers_of
from moro_core.model.loss import logits_mb
from moro_core.model.source import ModelSource, frozen_dtype
from moro_core.model.streaming import LAYERS_AT_A_TIME, frozen_matrices, is_supported_on

KERNELS_MB = 50  # the code and the buffers that a first pass brings into RAM
_SMALLEST_IN_8_BITS = 4096  # bitsandbytes keeps the moments of a smaller tensor in fp32
# By device. Streaming begins only where the weights leave no room even for a share of these checkpointed tokens.
_TOKENS_TO_LEAVE_ROOM_FOR, _LEAST_SHARE_OF_THAT_ROOM = {"cpu": 1024, "cuda": 8192}, 1 / 8
_TOKENS_WORTH_A_LOAD = {"cpu": 256, "cuda": 4096}  # the GPU's is a guess


@dataclass(frozen=True)
class Sizes:
    parameters: int
    trained: int
    weights_mb: float
    gradients_mb: float
    optimizer_mb: float
    layers: int
    streamable_layers: int
    layer_mb: float  # of the frozen weights that streaming takes from one
    # Rough guesses at a token's activations. A layer keeps about the input and the output of each of its matrices.
    token_mb: float
    checkpointed_token_mb: float
    adapter_mb: float  # which is never sharded
    gathered_mb: float  # the most that a pass over a sharded model holds of other workers' weights and gradients

    @property
    def total_mb(self) -> float:
        return self.weights_mb + self.gradients_mb + self.optimizer_mb

    def on_each_of(self, workers: int) -> "Sizes":
        """Return what one worker holds between steps if the model is sharded among several."""
        if workers == 1:
            return replace(self, gathered_mb=0.0)
        shards = 1 if self.adapter_mb else workers  # of what is trained
        return replace(
            self,
            weights_mb=self.adapter_mb + (self.weights_mb - self.adapter_mb) / workers,
            gradients_mb=self.gradients_mb / shards,
            optimizer_mb=self.optimizer_mb / shards,
            streamable_layers=0,
        )

    def freed_by_streaming(self, layers: int) -> float:
        """Return the MB that streaming so many layers frees."""
        return max(0, layers - LAYERS_AT_A_TIME) * self.layer_mb


class Streaming(NamedTuple):
    """How a run streams frozen layers from its start."""

    layers: int
    freed_mb: float
    checkpoints: bool  # in every micro-batch, since they would otherwise be too small to be worth a load
    micro_batch_tokens: int  # as many as fit


def count_sizes(source: ModelSource, settings: Settings, dtype: torch.dtype) -> Sizes:
    with torch.device("meta"):
        base = source.build(torch.float32)
        quantized = {id(base.get_parameter(name)) for name in quantization.quantizable(base)}
        options = source.lora_options(base, settings)
        if source.quantization(settings) != "none":
            _refuse_to_train_quantized(base, options.get("modules_to_save") or [])
        layers, values, checkpointed_values = layers_of(base), *_values_of_a_token(base)
        layer_values = [sum(weight.numel() for weight in layer.parameters()) for layer in layers]
        outer_values = sum(weight.numel() for weight in base.parameters()) - sum(layer_values)
        weights = list(with_adapter(base, settings, options).parameters())
    per_quantized = quantization.BYTES_PER_WEIGHT.get(source.quantization(settings), dtype.itemsize)

    def bytes_of(frozen: Iterable[Tensor]) -> float:
        return sum(each.numel() * (per_quantized if id(each) in quantized else dtype.itemsize) for each in frozen)

    frozen_bytes = bytes_of(each for each in weights if not each.requires_grad)
    streamable = frozen_matrices(layers)[:-1] if source.quantization(settings) != "int8" else []
    trained = [each.numel() for each in weights if each.requires_grad]
    has_small_moments = settings.training.optimizer != "adamw_torch"
    moments = sum(size * (2.03 if has_small_moments and size >= _SMALLEST_IN_8_BITS else 8) for size in trained)
    is_lora = settings.adapter.type == "lora"
    gathered = _gathered_values(outer_values, max(layer_values, default=0), has_gradients=not is_lora)
    return Sizes(
        parameters=sum(each.numel() for each in source.outline.parameters()),
        trained=sum(trained),
        weights_mb=(frozen_bytes + 4 * sum(trained)) / MB,
        gradients_mb=4 * sum(trained) / MB,
        optimizer_mb=moments / MB,
        layers=max(1, len(layers)),
        streamable_layers=len(streamable) if any(streamable) else 0,
        layer_mb=bytes_of(chain(*streamable)) / max(1, len(streamable)) / MB,
        token_mb=values * dtype.itemsize / MB,
        checkpointed_token_mb=checkpointed_values * dtype.itemsize / MB,
        adapter_mb=4 * sum(trained) / MB if is_lora else 0.0,
        gathered_mb=gathered * frozen_dtype(settings, dtype).itemsize / MB,
    )


def room_for_a_model_mb(memory: Memory) -> float:
    """Return what is left of the budget of a device that has yet to load its model."""
    return memory.budget.usable_mb - memory.used_mb() - (KERNELS_MB if memory.device.type == "cpu" else 0)


def fewest_workers(sizes: Sizes, room_mb: float, device_type: str, most: int) -> int | None:
    """Return how few workers can hold a model between them and still run short rows, or None if `most` cannot."""
    spare_mb = room_mb - logits_mb(device_type) - _working_mb(sizes, device_type) * _LEAST_SHARE_OF_THAT_ROOM
    shares = ((workers, sizes.on_each_of(workers)) for workers in range(1, most + 1))
    return next((workers for workers, each in shares if each.total_mb + each.gathered_mb <= spare_mb), None)


def streaming_within(memory: Memory, sizes: Sizes, settings: Settings) -> Streaming | None:
    """Return the streaming that a model needs on a device that has yet to load it."""
    return plan_streaming(sizes, settings, room_for_a_model_mb(memory), memory.device.type)


def plan_streaming(sizes: Sizes, settings: Settings, room_mb: float, device_type: str) -> Streaming | None:
    """Return how few layers a run streams in every step so that it fits in `room_mb`, or None if it needs none."""
    wanted, most = settings.model.offload, sizes.streamable_layers
    if not (wanted and is_supported_on(device_type) and most > LAYERS_AT_A_TIME):
        return None
    if device_type == "cuda" and settings.adapter.use_dora and settings.model.quantization != "none":
        return None  # peft would unpack each matrix where it lies, to take its norm
    spare_mb = room_mb - sizes.total_mb - logits_mb(device_type)
    layers, working_mb = most, _working_mb(sizes, device_type)
    if wanted == "auto":
        if spare_mb >= working_mb * _LEAST_SHARE_OF_THAT_ROOM or not settings.healing.exact_rungs:
            return None
        layers = min(most, LAYERS_AT_A_TIME + math.ceil((working_mb - spare_mb) / sizes.layer_mb))
    freed_mb = sizes.freed_by_streaming(layers)
    checkpoints = settings.training.gradient_checkpointing
    checkpoints |= spare_mb + freed_mb < _TOKENS_WORTH_A_LOAD[device_type] * sizes.token_mb
    fitting = (spare_mb + freed_mb) / (sizes.checkpointed_token_mb if checkpoints else sizes.token_mb)
    return Streaming(layers, freed_mb, checkpoints, max(1, int(min(fitting, 2**31))))


def _working_mb(sizes: Sizes, device_type: str) -> float:
    return _TOKENS_TO_LEAVE_ROOM_FOR[device_type] * sizes.checkpointed_token_mb


def _gathered_values(outside_the_layers: int, in_a_layer: int, *, has_gradients: bool) -> int:
    """Count what FSDP holds: the outer weights for the whole pass, two layers, and a copy of whatever travels."""
    if has_gradients:
        return 2 * outside_the_layers + max(outside_the_layers, 5 * in_a_layer)
    return outside_the_layers + max(outside_the_layers, 3 * in_a_layer)


def _values_of_a_token(model: Any) -> tuple[float, float]:
    layers, experts = layers_of(model), getattr(model.config.get_text_config(), "num_experts_per_tok", None) or 1
    matrices = [each for each in layers.parameters() if each.ndim > 1]
    values = sum(sum(each.shape[-2:]) * (experts if each.ndim > 2 else 1) for each in matrices)
    return values, values / max(1, len(layers)) + len(layers) * model.get_input_embeddings().weight.shape[1]


def _refuse_to_train_quantized(base: Any, modules_to_save: list[str]) -> None:
    prefixes = tuple(f"{name}." for name in modules_to_save)
    if weight := min((name for name in quantization.quantizable(base) if name.startswith(prefixes)), default=None):
        raise BadInput(
            f"adapter.modules_to_save: {weight} is quantized, and so cannot be trained. "
            "Remove its layer from the list, or set model.quantization to none."
        )
