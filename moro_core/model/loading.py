"""From a model's source to a module that is ready to train."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from moro_core.config.adapters import warnings_on_its_base
from moro_core.config.settings import Settings
from moro_core.data.tokens import AddedTokens
from moro_core.errors import require
from moro_core.model import embeddings, quantization
from moro_core.model.adapter import LoraOptions, load_adapter, notices_on, with_adapter
from moro_core.model.attention import keep_sdpa_off_its_quadratic_kernel
from moro_core.model.offloading import Offloader
from moro_core.model.sharding import ShardedModel, ShardGroup
from moro_core.model.source import ModelSource, frozen_dtype
from moro_core.model.streaming import LayerStream, releasing_what_is_read
from moro_core.model.token_rows import avoid_copies_of_the_embedding
from moro_core.run.progress import Progress


class Loaded(NamedTuple):
    """A model that is ready to train."""

    module: Any  # with its adapter
    stream: LayerStream | None
    sharded: ShardedModel | None
    fingerprint: str  # of its base weights
    lora: LoraOptions
    notices: list[str]
    warnings: list[str]


def load_model(
    source: ModelSource,
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
    *,
    used_tokens: AddedTokens | None = None,
    lora: LoraOptions | None = None,
    offloader: Offloader | None = None,
    streamed_layers: int = 0,
    shard_group: ShardGroup | None = None,
) -> Loaded:
    """Load the model and give it its adapter. What is frozen is in `dtype`, or quantized.

    `used_tokens` are those that the data has. `lora` is that of a run which goes on. `streamed_layers` need an
    `offloader`, and are never in memory together. With a `shard_group` it is sharded, which needs one too.
    """
    adapter, vocabulary = settings.adapter, source.vocabulary
    offloader_for_loading = offloader if streamed_layers or shard_group else None
    base = load_base_onto(source, settings, dtype, device, progress, offloader_for_loading)
    fingerprint = source.fingerprint(base, settings, offloader_for_loading)
    torch.manual_seed(settings.project.seed)
    base = source.prepare(base)
    untrained = embeddings.untrained_tokens(base, vocabulary, used_tokens or AddedTokens())
    if lora is None:
        lora = source.lora_options(base, settings)
        if lora and not adapter.start_from and not source.as_first_released:
            lora = embeddings.with_token_rows(lora, base, untrained.to_train)

    with (
        releasing_what_is_read(offloader_for_loading)
        if offloader_for_loading and lora.get("use_dora")
        else nullcontext()
    ):  # DoRA takes norms
        module = with_adapter(base, settings, lora)
    embeddings.initialize_rows(base, vocabulary, untrained)
    if adapter.start_from:
        load_adapter(module, adapter.start_from)
    notices, warnings = embeddings.report_on(untrained, base, vocabulary)
    stream, sharded = None, None
    if shard_group and offloader:
        sharded = ShardedModel(module, device, shard_group, offloader)
        avoid_copies_of_the_embedding(module)
    else:
        if stream := LayerStream(base, device, offloader) if offloader else None:
            stream.stream(streamed_layers)
        put_in_place(module, device, stream)
    warnings += warnings_on_its_base(settings)
    notices = [*notices_on(module, adapter), *notices] if lora else notices
    return Loaded(module, stream, sharded, fingerprint, lora, notices, warnings)


def put_in_place(module: Any, device: torch.device, stream: LayerStream | None) -> None:
    """Move all that is not streamed to the device, and make it ready to compute."""
    quantization.ready_for_training(module)
    if stream and stream.count:
        for tensor in {*module.parameters(), *module.buffers()} - stream.weights:
            tensor.data = tensor.data.to(device)
    elif not getattr(module, "is_quantized", False):
        module.to(device)
    avoid_copies_of_the_embedding(module)


def load_base_onto(
    source: ModelSource,
    settings: Settings,
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
    offloader: Offloader | None = None,
) -> Any:
    """Load the base weights as the run trains with them, which may be quantized, or hand them to `offloader`."""
    kind, options = source.quantization(settings), dict[str, Any]()
    if kind != "none":
        require("bitsandbytes", "quantize", settings.model.name)
    if kind != "none" or (device.type != "cpu" and not offloader):
        options["device_map"] = {"": device}  # RAM may not hold all weights, so each is converted and moved alone
    if kind != "none" and not quantization.stored_as(source.config):
        options["quantization_config"] = quantization.loading_config(kind, dtype)
    if device.type == "cuda":
        keep_sdpa_off_its_quadratic_kernel()
    if offloader and settings.adapter.type != "lora":
        return source.load_base_as_stored(progress, offloader)
    return source.load_base(frozen_dtype(settings, dtype), progress, offloader, **options)
