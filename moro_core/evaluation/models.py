"""A run's base model and its tuned model as one loaded module, in which only the trained weights are exchanged."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from torch import Tensor

from moro_core.checkpoints.folder import Checkpoint
from moro_core.config.settings import Settings
from moro_core.engine.hardware import MemoryGuard
from moro_core.errors import BadInput
from moro_core.evaluation import devices
from moro_core.model import fast
from moro_core.model.adapter import load_adapter
from moro_core.model.generation import Generator
from moro_core.model.language_model import LanguageModel
from moro_core.model.loading import load_base_onto, put_in_place
from moro_core.model.offloading import Offloader
from moro_core.model.quirks import find_quirks
from moro_core.model.rungs import ExactRungs
from moro_core.model.source import ModelSource
from moro_core.model.streaming import LayerStream
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.text import first_line
from moro_core.trained.loading import refuse_another_base, trained_tensors, with_an_untrained_adapter
from moro_core.trained.steps import ChosenStep

Side = Literal["base", "tuned"]
SIDES: tuple[Side, Side] = ("base", "tuned")


class BaseAndTuned:
    """One model that computes as the base or as the tuned model. The other's trained weights wait in RAM."""

    def __init__(
        self,
        model: LanguageModel,
        rungs: ExactRungs,
        source: ModelSource,
        guard: MemoryGuard,
        tuned: dict[str, Tensor],
        *,
        base_is_the_start: bool,
    ) -> None:
        """`model` holds the base weights. They are those of the run's start unless they lack an adapter that it had."""
        self.base_is_the_start = base_is_the_start
        self.model, self.rungs, self.source, self.guard = model, rungs, source, guard
        self.generator = Generator(model, source.vocabulary)
        self.side: Side = "base"
        self._waiting = tuned

    def use(self, side: Side) -> None:
        if side != self.side:
            for name, other in self._waiting.items():
                weight = self.model.module.get_parameter(name)
                self._waiting[name], weight.data = weight.data.cpu(), other.to(weight.device, weight.dtype)
            self.side = side


@contextmanager
def loaded(
    chosen: ChosenStep,
    source: ModelSource,
    journal: Journal,
    progress: Progress,
    *,
    device: str | None,
    with_fast_paths: bool,
) -> Iterator[BaseAndTuned]:
    """Load a run's two models, onto `device` if the user has named one."""
    settings = chosen.settings
    with ExitStack() as held:
        memory = held.enter_context(closing(devices.memory_for(chosen, source, device, journal)))
        guard = MemoryGuard(memory, settings, journal, "raise memory.vram_gb", finish_saves=lambda: None)
        dtype, streamed_layers = devices.form_that_fits(chosen, source, memory)
        offloader = Offloader(journal.warn_once, may_use_ram=memory.is_apart_from_ram)
        try:
            offloader_for_loading = offloader if streamed_layers else None
            base, module, tuned = _base_and_tuned_weights(
                chosen, source, dtype, memory.device, progress, offloader_for_loading
            )
            base_is_the_start = _load_a_preference_runs_start(module, settings, journal)
            (stream := LayerStream(base, memory.device, offloader)).stream(streamed_layers)
            put_in_place(module, memory.device, stream)
            quirks = find_quirks(module, memory.device, dtype, settings.model.name)
            model = LanguageModel(module, memory.device, dtype, guard.between_layers, quirks=quirks)
            if with_fast_paths:
                fast.switch_on(fast.check(model, settings, memory.ran_out).sound, held)
        except (RuntimeError, MemoryError) as error:
            if not memory.ran_out(error):
                raise
            raise devices.does_not_fit("more", memory, settings) from None
        memory.flush()
        guard.refresh()
        may_stream = stream if settings.model.offload else None
        rungs = ExactRungs(model.inner, model.checkpointing, memory, dtype, offloader, guard.between_layers, may_stream)
        models = BaseAndTuned(model, rungs, source, guard, tuned, base_is_the_start=base_is_the_start)
        _refuse_if_it_cannot_generate(models.generator, settings)
        yield models


def _load_a_preference_runs_start(module: Any, settings: Settings, journal: Journal) -> bool:
    """Give the base the adapter that such a run started from. Return whether the base is then the run's start."""
    if not (start := settings.adapter.start_from) or settings.training.objective == "sft":
        return not start
    try:
        load_adapter(module, start)
    except BadInput as problem:
        journal.warn(f"The base lacks the adapter that the run started from, so it gives no rewards. {problem}")
        return False
    return True


def _refuse_if_it_cannot_generate(generator: Generator, settings: Settings) -> None:
    try:
        generator.complete([[11, 12, 13]], 2, lambda _: True)
    except Exception as error:  # a model's own code may raise anything
        raise BadInput(f"{settings.model.name} fails a trial of generating text: {first_line(error)}") from None


def _base_and_tuned_weights(
    chosen: ChosenStep,
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device,
    progress: Progress,
    offloader: Offloader | None,
) -> tuple[Any, Any, dict[str, Tensor]]:
    """Return the base model, the module that can take the trained weights, and those weights by their names."""
    settings, weights = chosen.settings, chosen.weights
    # First, since a live run may remove the checkpoint while the base loads.
    tuned = _tensors_in(weights) if isinstance(weights, Checkpoint) else {}
    base = load_base_onto(source, settings, dtype, device, progress, offloader)
    refuse_another_base(chosen, source, base, offloader)
    module = with_an_untrained_adapter(chosen, source, base)
    if not tuned:
        is_lora = settings.adapter.type == "lora"
        tuned = _adapter_in(str(weights), module) if is_lora else _model_in(str(weights), module, settings, progress)
    return base, module, tuned


def _tensors_in(checkpoint: Checkpoint) -> dict[str, Tensor]:
    try:
        return dict(trained_tensors(checkpoint))
    except (OSError, SafetensorError) as error:
        raise BadInput(f"Cannot read {checkpoint.path}: {first_line(error)}. If it was removed, try again.") from None


def _adapter_in(folder: str, module: Any) -> dict[str, Tensor]:
    """Return a saved adapter's weights under the module's names, and leave the module as it is."""
    trained = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
    untrained = {name: weight.detach().clone() for name, weight in trained.items()}
    load_adapter(module, folder)
    tuned = {name: weight.data.cpu() for name, weight in trained.items()}
    for name, weight in trained.items():
        weight.data = untrained[name]
    return tuned


def _model_in(folder: str, module: Any, settings: Settings, progress: Progress) -> dict[str, Tensor]:
    update = {"name": folder, "revision": None, "chat_template": None}
    saved = ModelSource(settings.model_copy(update={"model": settings.model.model_copy(update=update)}))
    tuned = saved.load_base(torch.float32, progress, device_map={"": "cpu"})
    return {name: tuned.get_parameter(name).data for name, weight in module.named_parameters() if weight.requires_grad}
