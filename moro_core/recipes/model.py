"""What every recipe does with its language model: load it within the budget, and give it an optimizer."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace

from moro_core.checkpoints.identity import Identity
from moro_core.config.settings import Settings
from moro_core.data.tokens import AddedTokens
from moro_core.device.choice import DTYPES, choose_precision
from moro_core.device.memory import Memory
from moro_core.distributed.voting import ShardedGroup
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.state import TrainState
from moro_core.errors import BadInput
from moro_core.model import fast
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import layers_of
from moro_core.model.loading import Loaded, load_model
from moro_core.model.offloading import Offloader
from moro_core.model.quirks import find_quirks
from moro_core.model.rungs import ExactRungs
from moro_core.model.saving import Parts
from moro_core.model.sharding import ShardedModel
from moro_core.model.sizes import Sizes, Streaming, count_sizes, streaming_within
from moro_core.model.source import ModelSource
from moro_core.model.starting_weights import StartingWeights
from moro_core.recipes.adamw import AdamW8bitState, AdamWState
from moro_core.recipes.sharded_state import ShardedState
from moro_core.run import events
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.text import size


class NoRoomToLoad(BadInput):
    """The model does not fit in the budget even before its first step."""


class OpenedModel(NamedTuple):
    """All that is known of a model before its weights are fetched."""

    source: ModelSource
    precision: str
    sizes: Sizes


class Sharding(NamedTuple):
    """The workers that share out a model, and where each of them saves its shard."""

    group: ShardedGroup
    checkpoint_folder: Path


class ReadyToTrain(NamedTuple):
    model: LanguageModel
    rungs: ExactRungs
    state: TrainState
    keep_the_starting_weights: Callable[[], Callable[[], AbstractContextManager[None]]]  # returns their `in_place`
    parts: Parts | None  # of a sharded model
    identity: Identity  # completed by the model and its adapter


def open_model(settings: Settings, identity: Identity, device: torch.device, progress: Progress) -> OpenedModel:
    progress.begin(f"Opening {settings.model.name}")
    source = ModelSource(settings, as_first_released=identity.is_of_the_first_release)
    precision = choose_precision(settings.training.precision, device)
    return OpenedModel(source, precision, count_sizes(source, settings, DTYPES[precision]))


def require_room_for(sizes: Sizes, workers: int, settings: Settings, memory: Memory) -> None:
    """Refuse a model that cannot fit even if it is streamed, or sharded among `workers`, before it is fetched."""
    memory.flush()
    sizes = sizes.on_each_of(workers)
    streaming = streaming_within(memory, sizes, settings)
    _require_room(
        sizes.total_mb + sizes.gathered_mb - (streaming.freed_mb if streaming else 0), workers, memory, settings
    )


@contextmanager
def loaded(
    opened: OpenedModel,
    sharding: Sharding | None,
    settings: Settings,
    identity: Identity,
    used_tokens: AddedTokens,
    guard: MemoryGuard,
    journal: Journal,
    progress: Progress,
) -> Iterator[ReadyToTrain]:
    """Load a model, or this worker's shard of it, with its adapter and fast paths."""
    memory, dtype, training = guard.memory, DTYPES[opened.precision], settings.training
    memory.flush()
    workers = sharding.group.size if sharding else 1
    streaming = streaming_within(memory, opened.sizes.on_each_of(workers), settings)
    offloader = Offloader(journal.warn_once, may_use_ram=memory.is_apart_from_ram)
    with ExitStack() as undo:
        with _refusing_what_does_not_fit(workers, memory, settings):
            ready = load_model(
                opened.source, settings, dtype, memory.device, progress, used_tokens=used_tokens, lora=identity.lora,
                # Each of a machine's workers would pin all the weights of a sharded model.
                offloader=Offloader(journal.warn_once, may_use_ram=False) if sharding else offloader,
                streamed_layers=streaming.layers if streaming else 0, shard_group=sharding.group if sharding else None,
            )  # fmt: skip
            model = _language_model(ready, dtype, streaming, identity, guard, settings)
            paths = fast.check(model, settings, memory.ran_out) if training.fast_paths else fast.Checked([], [], [])
            fast.switch_on(paths.sound, undo)
            stream = ready.stream if settings.model.offload else None
            rungs = ExactRungs(model.inner, model.checkpointing, memory, dtype, offloader, guard.between_layers, stream)
            if sharding and settings.adapter.type != "lora" and settings.healing.exact_rungs:
                rungs.check_all()  # later, the gradient of a check would lie beside the optimizer and the step's own
            state = _new_state(model, ready.sharded, sharding, settings)
        memory.flush()
        guard.refresh()
        _require_room(memory.used_mb(), workers, memory, settings)
        for notice in ready.notices + paths.unavailable + paths.failed:
            journal.inform(notice)
        for warning in ready.warnings:
            journal.warn(warning)
        if training.gradient_checkpointing and model.checkpointing.modes == ["off"]:
            journal.warn("This model has no activation checkpointing, so it trains without")
        _tell_of_streaming(model, settings, journal)

        def keep_the_starting_weights() -> Callable[[], AbstractContextManager[None]]:
            if ready.sharded and state.shards > 1:
                ready.sharded.keep_the_starting_weights(offloader)
                return ready.sharded.with_the_starting_weights
            return StartingWeights(model, offloader).in_place

        gc.freeze()  # what is loaded stays, so the collection in each flush need not walk through it
        undo.callback(gc.unfreeze)
        identity = replace(identity, model=ready.fingerprint, lora=ready.lora)
        parts = ready.sharded.whole_units if ready.sharded else None
        yield ReadyToTrain(model, rungs, state, keep_the_starting_weights, parts, identity)


def _language_model(
    ready: Loaded,
    dtype: torch.dtype,
    streaming: Streaming | None,
    identity: Identity,
    guard: MemoryGuard,
    settings: Settings,
) -> LanguageModel:
    device = guard.memory.device
    quirks = find_quirks(ready.module, device, dtype, settings.model.name)
    if quirks.sees_later_tokens and not identity.is_of_the_first_release:
        raise BadInput(
            f"model.name: {settings.model.name} lets each token see the later ones, so it cannot learn to predict "
            "them. Name a model that generates text."
        )
    return LanguageModel(
        ready.module, device, dtype, guard.between_layers, always_checkpoints=settings.training.gradient_checkpointing,
        quirks=quirks, streaming=streaming, is_sharded=ready.sharded is not None,
    )  # fmt: skip


def _new_state(
    model: LanguageModel, sharded: ShardedModel | None, sharding: Sharding | None, settings: Settings
) -> TrainState:
    training, scales_loss = settings.training, model.dtype == torch.float16
    if sharded:
        sharded.reset()
    if sharded and sharding and settings.adapter.type != "lora":
        return ShardedState(sharded, *sharding, training, scales_loss=scales_loss)
    kind = AdamWState if training.optimizer == "adamw_torch" else AdamW8bitState
    return kind(model.trainable(), training, scales_loss=scales_loss)


def _tell_of_streaming(model: LanguageModel, settings: Settings, journal: Journal) -> None:
    if streaming := model.streaming:
        message = (
            f"{streaming.layers} of {len(layers_of(model.inner))} frozen layers are streamed in as they are needed"
        )
        message += f", which frees {size(streaming.freed_mb)}"
        journal.emit(
            events.Heal(step=0, level=3, message=message, foreseen=True, rung="streaming", layers=streaming.layers)
        )
    elif settings.model.offload is True:
        journal.warn("model.offload has no effect. It needs Linux, LoRA, four layers or more, and no int8 or MPS")


@contextmanager
def _refusing_what_does_not_fit(workers: int, memory: Memory, settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not memory.ran_out(error):
            raise
        raise _does_not_fit("more", workers, memory, settings) from None


def _require_room(needed_mb: float, workers: int, memory: Memory, settings: Settings) -> None:
    if needed_mb >= memory.budget.usable_mb:
        raise _does_not_fit(f"at least {size(needed_mb)}", workers, memory, settings)


def _does_not_fit(need: str, workers: int, memory: Memory, settings: Settings) -> NoRoomToLoad:
    has = f"{memory.name} has {memory.budget.explain()}"
    if not memory.budget.usable_mb:
        return NoRoomToLoad(f"{has}. Raise --vram, or lower --vram-safety-margin.")
    fixes = ["Raise --vram", "lower --vram-safety-margin"]
    if workers > 1:
        need += f" on each of {workers:,} workers"
        fixes.append("add workers")
    elif not settings.model.offload:
        fixes.append("set model.offload to auto")
    if settings.adapter.type != "lora":
        fixes.append("set adapter.type to lora")
    elif settings.model.quantization != "nf4":
        fixes.append("set model.quantization to nf4")
    return NoRoomToLoad(
        f"{has}, and {settings.model.name} needs {need} before its first step. "
        f"{', '.join(fixes)}, or choose a smaller model. `moro plan` shows what fits."
    )
