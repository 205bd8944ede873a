"""Putting a run's trained weights back on their base model."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.tensors import read_tensors
from moro_core.data.examples import Example
from moro_core.data.prompts import Prompter
from moro_core.data.sources import data_files
from moro_core.data.survey import examples_in
from moro_core.device.choice import DTYPES
from moro_core.errors import BadInput
from moro_core.export.steps import ChosenStep
from moro_core.model import quantization
from moro_core.model.adapter import load_adapter, options_of, with_adapter
from moro_core.model.download import use_the_cache_if_offline
from moro_core.model.saving import save_model
from moro_core.model.source import ModelSource, frozen_dtype
from moro_core.model.targets import sharing_weights
from moro_core.run.progress import Progress
from moro_core.text import first_line

_ROWS_LOOKED_AT = 200


def rebuild(chosen: ChosenStep, folder: Path, progress: Progress, *, merge: bool) -> None:
    """Load a run's model on the CPU, which leaves a run on the GPU alone, and save it."""
    source, weights = source_of(chosen), chosen.weights
    base = source.load_base(frozen_dtype(chosen.settings, DTYPES[chosen.precision]), progress, device_map={"": "cpu"})
    refuse_another_base(chosen, source, base)
    if merge and quantization.stored_as(source.config):
        base = base.dequantize()
    module = with_an_untrained_adapter(chosen, source, base)
    try:
        if isinstance(weights, Checkpoint):
            _restore(module, weights)
        else:
            load_adapter(module, str(weights))
        save_model(_merged(module) if merge else module, source, folder)
    except SafetensorError as error:
        raise BadInput(f"Nothing was exported: {first_line(error)}") from None


def source_of(chosen: ChosenStep) -> ModelSource:
    """Open the base model, with the very tokenizer and chat template that the run has trained with."""
    settings, identity = chosen.settings, chosen.identity
    use_the_cache_if_offline(settings.model)
    as_first_released = bool(identity and identity.is_of_the_first_release)
    if not isinstance(chosen.weights, Checkpoint):
        # The saved tokenizer has the template, wherever that has gone since.
        settings = settings.model_copy(update={"model": settings.model.model_copy(update={"chat_template": None})})
        return ModelSource(settings, as_first_released=as_first_released, tokenizer_in=str(chosen.weights))
    source = ModelSource(settings, as_first_released=as_first_released)
    if settings.model.chat_template and identity and identity.tokenizer != source.vocabulary.fingerprint:
        raise BadInput(
            f"model.chat_template: {settings.model.chat_template} has changed since the run began. Undo that."
        )
    return source


def prompter_of(chosen: ChosenStep, source: ModelSource, warn: Callable[[str], None]) -> Prompter:
    """Return what prompts a model as the run has. The first rows of its data show how, if they are still there."""
    dataset, trained = chosen.settings.dataset, list[Example]()
    with suppress(BadInput, OSError):
        trained += islice(examples_in(next(iter(data_files(dataset).weights)), dataset), _ROWS_LOOKED_AT)
    prompter = Prompter(source.tokenizer, trained, dataset.system_prompt)
    if not trained and prompter.depends_on_the_data:
        warn("The run's data is gone, so its rows are taken to have been conversations without reasoning")
    return prompter


def refuse_another_base(chosen: ChosenStep, source: ModelSource, base: Any) -> None:
    if chosen.identity and chosen.identity.model != source.fingerprint(base, chosen.settings):
        name = chosen.settings.model.name
        raise BadInput(f"{name} does not have the weights that the run began with. Name them: --model.")


def with_an_untrained_adapter(chosen: ChosenStep, source: ModelSource, base: Any) -> Any:
    """Give the base model an adapter of the run's shape, if the run has one. It changes no output yet."""
    base, settings = source.prepare(base), chosen.settings
    if settings.adapter.type != "lora":
        return base
    if isinstance(chosen.weights, Checkpoint):
        lora = (chosen.identity and chosen.identity.lora) or source.lora_options(base, settings)
    else:
        lora = options_of(str(chosen.weights))
    return with_adapter(base, settings, lora)


@torch.no_grad()
def _restore(module: Any, checkpoint: Checkpoint) -> None:
    for name, tensor in trained_tensors(checkpoint):
        module.get_parameter(name).copy_(tensor)


def trained_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name.removeprefix("weight/"), tensor) for name, tensor in read_tensors(checkpoint, "weight/"))


def _merged(module: Any) -> Any:
    """Merge the adapter.

    One on the head or the embedding changes only that, so the two can no longer share a matrix.
    """
    base = module.get_base_model()
    head, embedding = base.get_output_embeddings(), base.get_input_embeddings()
    if any(isinstance(each, LoraLayer) for each in (head, embedding)) and head.weight is embedding.weight:
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
    adapted = {name: layer.get_base_layer() for name, layer in base.named_modules() if isinstance(layer, LoraLayer)}
    if shared := sharing_weights({name: layer for name, layer in adapted.items() if hasattr(layer, "weight")}):
        raise BadInput(f"Nothing was exported: {min(shared)} shares its weight with another layer. Leave out --merge.")
    dtype = next((each.dtype for each in base.parameters() if not each.requires_grad), base.dtype)
    merged = module.merge_and_unload().to(dtype)  # what was trained whole is in fp32
    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    if head is not None and not torch.equal(head.weight, embedding.weight):
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged
