"""What every recipe does with its language model: load it within the budget, and give it an optimizer."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from moro_core.checkpoints.identity import Identity
from moro_core.config.settings import Settings, TrainingSettings
from moro_core.data.tokens import AddedTokens
from moro_core.device.choice import DTYPES
from moro_core.device.memory import Memory
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.state import TrainState
from moro_core.errors import BadInput
from moro_core.model import fast
from moro_core.model.embeddings import learning_rate_factor
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import layers_of
from moro_core.model.loading import load_model
from moro_core.model.offloading import Offloader
from moro_core.model.quantization import import_bitsandbytes
from moro_core.model.quirks import find_quirks
from moro_core.model.rungs import ExactRungs
from moro_core.model.sizes import Sizes, count_sizes, streaming_within
from moro_core.model.source import ModelSource
from moro_core.run import events
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.text import size

_CONSTANT_TABLES = ("qmap1", "qmap2")  # in the state of bitsandbytes' optimizers


class ReadyToTrain(NamedTuple):
    model: LanguageModel
    rungs: ExactRungs
    state: TrainState
    offloader: Offloader
    identity: Identity  # completed by the model and its adapter


def require_room_for(source: ModelSource, settings: Settings, precision: str, memory: Memory) -> Sizes:
    """Refuse a model whose weights, gradients and optimizer cannot fit even if streamed, before any is fetched."""
    sizes = count_sizes(source, settings, DTYPES[precision])
    streaming = streaming_within(memory, sizes, settings)
    _require_room(sizes.total_mb - (streaming.freed_mb if streaming else 0), memory, settings)
    return sizes


@contextmanager
def loaded(
    source: ModelSource,
    sizes: Sizes,
    settings: Settings,
    identity: Identity,
    used_tokens: AddedTokens,
    precision: str,
    guard: MemoryGuard,
    journal: Journal,
    progress: Progress,
) -> Iterator[ReadyToTrain]:
    """Load a model with its adapter and fast paths."""
    memory, dtype, training = guard.memory, DTYPES[precision], settings.training
    memory.flush()
    streaming = streaming_within(memory, sizes, settings)
    offloader = Offloader(journal.warn_once, may_use_ram=memory.is_apart_from_ram)
    try:
        ready = load_model(
            source, settings, dtype, memory.device, progress, used_tokens=used_tokens, lora=identity.lora,
            offloader=offloader, streamed_layers=streaming.layers if streaming else 0,
        )  # fmt: skip
        always = training.gradient_checkpointing
        quirks = find_quirks(ready.module, memory.device, dtype, settings.model.name)
        if quirks.sees_later_tokens and not identity.is_of_the_first_release:
            raise BadInput(
                f"model.name: {settings.model.name} lets each token see the later ones, so it cannot learn to predict "
                "them. Name a model that generates text."
            )
        model = LanguageModel(
            ready.module, memory.device, dtype, guard.between_layers,
            always_checkpoints=always, quirks=quirks, streaming=streaming,
        )  # fmt: skip
        paths = fast.check(model, settings, memory.ran_out) if training.fast_paths else fast.Checked([], [], [])
        kind = AdamWState if training.optimizer == "adamw_torch" else AdamW8bitState
        state = kind(model.trainable(), training, scales_loss=dtype == torch.float16)
    except (RuntimeError, MemoryError) as error:
        if not memory.ran_out(error):
            raise
        raise _does_not_fit("more", memory, settings) from None
    memory.flush()
    guard.refresh()
    _require_room(memory.used_mb(), memory, settings)
    for notice in ready.notices + paths.unavailable + paths.failed:
        journal.inform(notice)
    for warning in ready.warnings:
        journal.warn(warning)
    if always and model.checkpointing.modes == ["off"]:
        journal.warn("This model has no activation checkpointing, so it trains without")
    _tell_of_streaming(model, settings, journal)
    stream = ready.stream if settings.model.offload else None
    rungs = ExactRungs(model.inner, model.checkpointing, memory, dtype, offloader, guard.between_layers, stream)
    gc.freeze()  # what is loaded stays, so the collection in each flush need not walk through it
    with ExitStack() as undo:
        undo.callback(gc.unfreeze)
        fast.switch_on(paths.sound, undo)
        identity = replace(identity, model=ready.fingerprint, lora=ready.lora)
        yield ReadyToTrain(model, rungs, state, offloader, identity)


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


class AdamWState(TrainState):
    """A `TrainState` with AdamW, whose moments are allocated at once.

    Adam would allocate them in its first update, where running out of memory leaves half a step applied.
    """

    def __init__(self, weights: dict[str, nn.Parameter], settings: TrainingSettings, *, scales_loss: bool) -> None:
        scaler = torch.amp.GradScaler(next(iter(weights.values())).device.type, enabled=scales_loss)
        super().__init__(weights, scaler, settings.max_grad_norm)
        alike = defaultdict[tuple[float, float], list[nn.Parameter]](list)
        for name, weight in weights.items():
            decay = settings.weight_decay if weight.ndim > 1 else 0.0
            alike[decay, learning_rate_factor(name, weight)].append(weight)
        groups = [{"params": each, "weight_decay": decay, "factor": factor} for (decay, factor), each in alike.items()]
        self._optimizer = self._new_optimizer(groups, settings)

    def gradient_norm(self) -> float:
        if not (gradients := self.gradients()):
            return 0.0
        self._scaler.unscale_(self._optimizer)
        self._scaler.update()
        return float(nn.utils.get_total_norm(gradients))

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        self._clip(gradient_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self.mark_dirty()
        self._step()
        self.mark_clean()

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        tensors = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        if with_moments:
            for name, weight in self.weights.items():
                tensors |= {f"{part}/{name}": tensor for part, tensor in self._moments_of(weight).items()}
        return tensors

    def _load_tensors(self, tensors: Iterable[tuple[str, Tensor]], outline: Any) -> None:
        """Copy saved tensors into the live ones. Moments that were not saved are zero, as they are at the start."""
        live = self.tensors()
        for name, tensor in tensors:
            live.pop(name).copy_(tensor)
        for name, tensor in live.items():
            if name.startswith("weight/"):
                raise KeyError(f"the checkpoint lacks {name}")
            tensor.zero_()

    def _new_optimizer(self, groups: list[dict[str, Any]], settings: TrainingSettings) -> Any:
        optimizer = torch.optim.AdamW(groups, fused=True)
        for weight in self.weights.values():
            optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        return optimizer

    def _step(self) -> None:
        self._optimizer.step()

    def _moments_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        return dict(self._optimizer.state[weight])


class AdamW8bitState(AdamWState):
    """An `AdamWState` with the 8-bit moments of bitsandbytes, whose step counts are kept as tensors to be saved."""

    def _new_optimizer(self, groups: list[dict[str, Any]], settings: TrainingSettings) -> Any:
        import_bitsandbytes()
        from bitsandbytes import optim

        optimizer = (optim.PagedAdamW8bit if settings.optimizer == "paged_adamw_8bit" else optim.AdamW8bit)(groups)
        for group_number, group in enumerate(optimizer.param_groups):
            for number, weight in enumerate(group["params"]):
                optimizer.init_state(group, weight, group_number, number)
        self._steps = {weight: torch.zeros((), dtype=torch.int64) for weight in self.weights.values()}
        return optimizer

    def _step(self) -> None:
        for weight, steps in self._steps.items():
            self._optimizer.state[weight]["step"] = int(steps)
        super()._step()
        for weight, steps in self._steps.items():
            steps.fill_(self._optimizer.state[weight]["step"])

    def _moments_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        changing = {name: each for name, each in super()._moments_of(weight).items() if name not in _CONSTANT_TABLES}
        return changing | {"step": self._steps[weight]}


def _require_room(needed_mb: float, memory: Memory, settings: Settings) -> None:
    if needed_mb >= memory.budget.usable_mb:
        raise _does_not_fit(f"at least {size(needed_mb)}", memory, settings)


def _does_not_fit(need: str, memory: Memory, settings: Settings) -> BadInput:
    has = f"{memory.name} has {memory.budget.explain()}"
    if not memory.budget.usable_mb:
        return BadInput(f"{has}. Raise --vram, or lower --vram-safety-margin.")
    fixes = ["Raise --vram", "lower --vram-safety-margin"]
    if not settings.model.offload:
        fixes.append("set model.offload to auto")
    if settings.adapter.type != "lora":
        fixes.append("set adapter.type to lora")
    elif settings.model.quantization != "nf4":
        fixes.append("set model.quantization to nf4")
    return BadInput(
        f"{has}, and {settings.model.name} needs {need} before its first step. "
        f"{', '.join(fixes)}, or choose a smaller model. `moro plan` shows what fits."
    )
