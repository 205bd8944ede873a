"""Putting a run's trained weights back on their base model."""

from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.identity import Identity
from moro_core.checkpoints.tensors import read_tensors
from moro_core.config.settings import Settings
from moro_core.device.choice import DTYPES
from moro_core.errors import BadInput
from moro_core.model import quantization
from moro_core.model.adapter import load_adapter, options_of, with_adapter
from moro_core.model.saving import save_model
from moro_core.model.source import ModelSource, frozen_dtype
from moro_core.model.targets import sharing_weights
from moro_core.run.progress import Progress
from moro_core.text import first_line


def rebuild(
    settings: Settings,
    precision: str,
    weights: Checkpoint | Path,
    identity: Identity | None,
    folder: Path,
    progress: Progress,
    *,
    merge: bool,
) -> None:
    """Load a run's model on the CPU, which leaves a run on the GPU alone.

    `weights` is a checkpoint or an adapter's folder. The run's `identity` is missing if it has no checkpoint left.
    """
    source = _source(settings, weights, identity)
    base = source.load_base(frozen_dtype(settings, DTYPES[precision]), progress, device_map={"": "cpu"})
    if identity and identity.model != source.fingerprint(base, settings):
        raise BadInput(f"{settings.model.name} does not have the weights that the run began with. Name them: --model.")
    if merge and quantization.stored_as(source.config):
        base = base.dequantize()
    base = source.prepare(base)
    try:
        if isinstance(weights, Checkpoint):
            lora = identity.lora if identity and identity.lora else source.lora_options(base, settings)
            module = _restored(with_adapter(base, settings, lora), weights)
        else:
            load_adapter(module := with_adapter(base, settings, options_of(str(weights))), str(weights))
        save_model(_merged(module) if merge else module, source, folder)
    except SafetensorError as error:
        raise BadInput(f"Nothing was exported: {first_line(error)}") from None


def _source(settings: Settings, weights: Checkpoint | Path, identity: Identity | None) -> ModelSource:
    """Open the base model, with the very tokenizer and chat template that the run has trained with."""
    as_first_released = bool(identity and identity.is_of_the_first_release)
    if not isinstance(weights, Checkpoint):
        # The saved tokenizer has the template, wherever that has gone since.
        settings = settings.model_copy(update={"model": settings.model.model_copy(update={"chat_template": None})})
        return ModelSource(settings, as_first_released=as_first_released, tokenizer_in=str(weights))
    source = ModelSource(settings, as_first_released=as_first_released)
    if settings.model.chat_template and identity and identity.tokenizer != source.vocabulary.fingerprint:
        raise BadInput(
            f"model.chat_template: {settings.model.chat_template} has changed since the run began. Undo that."
        )
    return source


@torch.no_grad()
def _restored(module: Any, checkpoint: Checkpoint) -> Any:
    for name, tensor in read_tensors(checkpoint):
        if name.startswith("weight/"):
            module.get_parameter(name.removeprefix("weight/")).copy_(tensor)
    return module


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
