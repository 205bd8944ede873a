"""Putting a run's trained weights back on their base model, and merging them."""

from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError

from moro_core.checkpoints.folder import Checkpoint
from moro_core.device.choice import DTYPES
from moro_core.errors import BadInput
from moro_core.model import quantization
from moro_core.model.adapter import load_adapter
from moro_core.model.saving import save_model
from moro_core.model.source import frozen_dtype
from moro_core.model.targets import sharing_weights
from moro_core.run.progress import Progress
from moro_core.text import first_line
from moro_core.trained.loading import refuse_another_base, source_of, trained_tensors, with_an_untrained_adapter
from moro_core.trained.steps import ChosenStep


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


@torch.no_grad()
def _restore(module: Any, checkpoint: Checkpoint) -> None:
    for name, tensor in trained_tensors(checkpoint):
        module.get_parameter(name).copy_(tensor)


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
