"""Putting a run's trained weights back on their base model."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.tensors import read_tensors
from moro_core.config.settings import Settings
from moro_core.device.choice import DTYPES
from moro_core.errors import BadInput
from moro_core.model import quantization
from moro_core.model.adapter import with_adapter
from moro_core.model.loading import ModelSource, frozen_dtype
from moro_core.model.saving import save_model
from moro_core.run.progress import Progress
from moro_core.text import first_line


def rebuild(
    settings: Settings,
    precision: str,
    weights: Checkpoint | Path,
    fingerprint: str | None,
    folder: Path,
    progress: Progress,
    *,
    merge: bool,
) -> None:
    """Load a run's model on the CPU, which leaves a run on the GPU alone.

    `weights` is a checkpoint or an adapter's folder.
    """
    source = ModelSource(settings.model)
    warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it; quantizing had turned the layers round
    base = source.load_base(frozen_dtype(settings, DTYPES[precision]), progress, device_map={"": "cpu"})
    if fingerprint not in (None, source.fingerprint(base, settings)):
        raise BadInput(f"{settings.model.name} does not have the weights that the run began with. Name them: --model.")
    if merge and quantization.stored_as(source.config):
        base = base.dequantize()
    try:
        if isinstance(weights, Checkpoint):
            module = _restored(with_adapter(base, settings), weights)
        else:
            with quantization.no_import_by_peft():
                module = peft.PeftModel.from_pretrained(base, weights, torch_device="cpu")
            module.active_peft_config.base_model_name_or_path = settings.model.name
        save_model(_merged(module) if merge else module, source.tokenizer, folder)
    except SafetensorError as error:
        raise BadInput(f"Nothing was exported: {first_line(error)}") from None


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
    if head.weight is embedding.weight and any(hasattr(each, "base_layer") for each in (head, embedding)):
        getattr(head, "base_layer", head).weight = torch.nn.Parameter(head.weight.detach().clone())
        base.config.tie_word_embeddings = False
    dtype = base.dtype
    return module.merge_and_unload().to(dtype)  # trained biases are in fp32
