"""A model as it is published: its config, its tokenizer, its class and its base weights."""

import copy
import hashlib
import os
from contextlib import nullcontext
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from moro_core.config.settings import Settings
from moro_core.errors import BadInput
from moro_core.model import embeddings, quantization
from moro_core.model.adapter import LoraOptions, first_releases_options, lora_options
from moro_core.model.diagnosis import explained
from moro_core.model.download import fetch_weights
from moro_core.model.layers import has_towers, layers_of, text_layers
from moro_core.model.meters import bars_reporting_to
from moro_core.model.offloading import Offloader
from moro_core.model.streaming import offloading_as_it_loads
from moro_core.model.vocabulary import PROCESSORS_TEMPLATE, Vocabulary, file_of
from moro_core.run.progress import Progress

_SIGNS_PER_TENSOR = 4096
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)


class ModelSource:
    """A model that has been opened. Its weights are fetched only by `load_base`."""

    def __init__(self, settings: Settings, *, as_first_released: bool = False, tokenizer_in: str | None = None) -> None:
        """A run that the first release began keeps that release's class of model, and its choice of weights."""
        transformers.logging.set_verbosity_error()
        self._model = model = settings.model
        self.as_first_released = as_first_released
        self._options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
        with explained(model):
            self.config = transformers.AutoConfig.from_pretrained(model.name, **self._options)
            if model.quantization != "none" and quantization.dequantize_options(self.config):
                raise BadInput(
                    f"model.quantization: {model.name} is published in MXFP4 or FP8, and cannot be quantized again. "
                    "Set it to none, or name a copy of the model in bf16."
                )
            if model.quantization != "none" or quantization.stored_as(self.config):
                quantization.import_bitsandbytes()
            self._auto = transformers.AutoModelForCausalLM if as_first_released else _auto_class_for(self.config)
            self.vocabulary = Vocabulary(model, tokenizer_in or settings.adapter.start_from)
            self.tokenizer = self.vocabulary.tokenizer
            with torch.device("meta"):
                self.outline = self.build(torch.float32)
            self.processor_files = self._read_processor_files()
        if self._auto is transformers.AutoModelForImageTextToText and not self.outline.can_generate():
            raise BadInput(
                f"model.name: {model.name} is not a causal language model. Name a model that generates text."
            )

    @property
    def context_length(self) -> int | None:
        length = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        return length if length and length > 0 else None

    @property
    def vocabulary_size(self) -> int:
        return len(self.outline.get_input_embeddings().weight)

    def quantization(self, settings: Settings) -> str:
        return quantization.stored_as(self.config) or settings.model.quantization

    def build(self, dtype: torch.dtype) -> Any:
        """Build the architecture, with new weights."""
        model = self._auto.from_config(
            copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self._model.trust_remote_code
        )
        return self.prepare(model)

    def prepare(self, model: Any) -> Any:
        """Give a base model rows for the added tokens, and freeze its towers, which text never reaches."""
        embeddings.make_room_for(self.vocabulary, model)
        if has_towers(model) and not self.as_first_released:
            reached = {weight for layer in text_layers(model).values() for weight in layer.parameters(recurse=False)}
            for weight in set(model.parameters()) - reached:
                weight.requires_grad_(False)
        return model

    def lora_options(self, model: Any, settings: Settings) -> LoraOptions:
        return (first_releases_options if self.as_first_released else lora_options)(model, settings.adapter)

    def load_base(
        self, dtype: torch.dtype | str, progress: Progress, offloader: Offloader | None = None, **options: Any
    ) -> Any:
        """Fetch and load the base weights. With an `offloader`, each matrix goes to that as soon as it is loaded."""
        name = self._model.name
        with explained(self._model):
            fetch_weights(self._model, progress)
        progress.begin(f"Loading {name}")
        options = quantization.dequantize_options(self.config) | options
        config = file_of(self._model, "config.json") if offloader else None
        offloading = offloading_as_it_loads(config and config.parent, offloader) if offloader else nullcontext()
        with explained(self._model), bars_reporting_to(progress.report), offloading:
            # Kernels from the Hub would be swapped in unchecked, and over the fast paths, at each change of mode.
            module, report = self._auto.from_pretrained(
                name, dtype=dtype, use_kernels=False, output_loading_info=True, **self._options, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise BadInput(
                f"model.name: {name} lacks {len(missing)} of the weights of a causal language model, "
                f"such as {missing[0]}. Name a model that generates text."
            )
        return module

    def load_base_as_stored(self, progress: Progress, offloader: Offloader) -> Any:
        """Load a model for fp32, but leave its layers' weights unconverted in its files, for the caller to convert."""
        config = copy.deepcopy(self.config)
        config.dtype = None  # the files know better
        module = self.load_base("auto", progress, offloader, config=config)
        for weight in set(module.parameters()) - set(layers_of(module).parameters()):
            weight.data = weight.data.to(torch.float32, copy=True)  # rows of these may be written to
            offloader.release_all()
        with init_empty_weights(include_buffers=False):
            unrounded = self.build(torch.float32)
        for name, buffer in unrounded.named_non_persistent_buffers():
            module.get_buffer(name).data = buffer
        for part in module.modules():
            if isinstance(part, transformers.PreTrainedModel):
                part.config.dtype = torch.float32
        return module

    def fingerprint(self, module: nn.Module, settings: Settings, offloader: Offloader | None = None) -> str:
        """Return a checksum of the signs of some weights: quick for any size, and the same in every precision."""
        digest = hashlib.sha256()
        without_signs = quantization.quantizable(self.outline) if self.quantization(settings) != "none" else set()
        for name, weight in module.named_parameters():
            if name not in without_signs:
                values = weight.detach().flatten()
                digest.update(values[:: max(1, len(values) // _SIGNS_PER_TENSOR)].signbit().cpu().numpy().tobytes())
            if offloader:
                offloader.release(weight.data)
        return digest.hexdigest()

    def _read_processor_files(self) -> dict[str, bytes]:
        """Return the files that tell how to prepare images and sound, which an export has to carry."""
        if not has_towers(self.outline) and not os.path.isdir(self._model.name):  # noqa: PTH112 (never raises)
            return {}
        names = (*_PROCESSOR_FILES, PROCESSORS_TEMPLATE) if self.vocabulary.has_own_template else _PROCESSOR_FILES
        return {name: path.read_bytes() for name in names if (path := file_of(self._model, name))}


def _auto_class_for(config: Any) -> Any:
    """Return the class that loads a checkpoint as it was published, with its vision tower if it has one."""
    with_images = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if type(config) not in with_images or config.is_encoder_decoder:
        return transformers.AutoModelForCausalLM
    is_saved_without_its_tower = (config.architectures or [""])[0].endswith("ForCausalLM")
    if is_saved_without_its_tower and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def frozen_dtype(settings: Settings, dtype: torch.dtype) -> torch.dtype:
    return dtype if settings.adapter.type == "lora" else torch.float32
