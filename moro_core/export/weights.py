"""Putting a run's trained weights back on their base model, and merging them."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from torch import Tensor

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.tensors import read_tensors
from moro_core.device.choice import DTYPES
from moro_core.errors import BadInput
from moro_core.model import quantization
from moro_core.model.adapter import load_adapter
from moro_core.model.layers import layers_of, names_by_layer, replaced
from moro_core.model.offloading import Offloader
from moro_core.model.saving import Parts, save_model
from moro_core.model.source import frozen_dtype
from moro_core.model.streaming import is_supported_on
from moro_core.model.targets import sharing_weights
from moro_core.run.progress import Progress
from moro_core.text import first_line
from moro_core.trained.loading import refuse_another_base, source_of, trained_tensors, with_an_untrained_adapter
from moro_core.trained.steps import ChosenStep


def rebuild(chosen: ChosenStep, folder: Path, progress: Progress, *, merge: bool) -> None:
    """Load a run's model on the CPU, which leaves a run on the GPU alone, and save it.

    A model that was sharded may be too large for RAM, so it stays in its files and is written a layer at a time.
    """
    source, weights, settings = source_of(chosen), chosen.weights, chosen.settings
    was_sharded = chosen.state.ready is not None and chosen.state.ready.shards > 1 and is_supported_on("cpu")
    offloader = Offloader(lambda _: None, may_use_ram=False) if was_sharded else None
    if offloader and settings.adapter.type != "lora":
        base = source.load_base_as_stored(progress, offloader)
    else:
        base = source.load_base(
            frozen_dtype(settings, DTYPES[chosen.precision]), progress, offloader, device_map={"": "cpu"}
        )
    refuse_another_base(chosen, source, base, offloader)
    if merge and quantization.stored_as(source.config):
        base = base.dequantize()
    module = with_an_untrained_adapter(chosen, source, base)
    parts: Parts | None = None
    try:
        if not isinstance(weights, Checkpoint):
            load_adapter(module, str(weights))
        elif offloader and settings.adapter.type != "lora":
            parts = partial(_restored_layers, module, weights, offloader)
        else:
            _restore(module, weights)
        if merge and offloader:
            module, parts = _merged_as_it_is_saved(module, offloader)
        elif merge:
            module = _merged(module)
        save_model(module, source, folder, parts)
    except SafetensorError as error:
        raise BadInput(f"Nothing was exported: {first_line(error)}") from None


@torch.no_grad()
def _restore(module: Any, checkpoint: Checkpoint) -> None:
    for name, tensor in trained_tensors(checkpoint):
        module.get_parameter(name).copy_(tensor)


def _restored_layers(model: Any, checkpoint: Checkpoint, offloader: Offloader) -> Iterator[dict[str, Tensor]]:
    first_names = {weight: name for name, weight in model.named_parameters()}  # a tied weight is saved once
    for _, names in names_by_layer(model):
        tensors = {name: model.get_parameter_or_buffer(name) for name in names}
        trained = {f"weight/{first_names[each]}": each for each in tensors.values() if each.requires_grad}
        rows = {key: range(len(weight)) for key, weight in trained.items()}
        saved = {trained[key]: values for key, values in read_tensors(checkpoint, rows=rows)}
        yield {name: saved.get(each, each.detach()) for name, each in tensors.items()}
        offloader.release_all()


def _merged_as_it_is_saved(module: Any, offloader: Offloader) -> tuple[Any, Parts]:
    """Take the adapter off the model, and return parts that merge it into one layer at a time."""
    layers = layers_of(module.get_base_model())
    adapters = {layer: [each for each in layer.modules() if isinstance(each, LoraLayer)] for layer in layers}
    for weight in set(module.parameters()) - set(layers.parameters()):
        weight.data = weight.data.clone()  # what is written to a mapping goes when that is released
    with ExitStack() as put_off:
        for adapter in chain(*adapters.values()):
            put_off.enter_context(replaced(adapter, merge=lambda *_, **__: None))
        model = _merged(module)

    def parts() -> Iterator[dict[str, Tensor]]:
        for layer, names in names_by_layer(model):
            tensors = {name: model.get_parameter_or_buffer(name) for name in names}
            for tensor in tensors.values() if layer in adapters else ():
                tensor.data = tensor.data.clone()
            for adapter in adapters.get(layer, ()):
                adapter.merge()
            yield {name: tensor.detach() for name, tensor in tensors.items()}
            for tensor in tensors.values():
                tensor.data = tensor.data.new_empty(()).expand(tensor.shape)
            offloader.release_all()

    return model, parts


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
