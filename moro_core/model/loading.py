"""From a model's name to a module that is ready to train."""

import copy
import hashlib
import json
from typing import Any

import torch
import transformers
from torch import nn

from moro_core.config.settings import ModelSettings, Settings
from moro_core.errors import BadInput, require
from moro_core.model import quantization
from moro_core.model.adapter import check_targets, with_adapter
from moro_core.model.attention import keep_sdpa_off_its_quadratic_kernel
from moro_core.model.diagnosis import explained
from moro_core.model.download import fetch_weights
from moro_core.model.meters import bars_reporting_to
from moro_core.run.progress import Progress

_SIGNS_PER_TENSOR = 4096
_TOKENIZER_PROBE = "Don't  split 12345 naïve ﬁelds:\n\tx = f(y); 你好"


class ModelSource:
    """What can be known of a model before its weights are fetched."""

    def __init__(self, model: ModelSettings) -> None:
        transformers.logging.set_verbosity_error()
        self._model = model
        self._options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
        with explained(model):
            self.config = transformers.AutoConfig.from_pretrained(model.name, **self._options)
            if model.quantization != "none" or quantization.stored_as(self.config):
                quantization.import_bitsandbytes()
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(model.name, **self._options)
            with torch.device("meta"):
                self.outline = self.build(torch.float32)
        if self.tokenizer.vocab_size <= len(self.tokenizer.all_special_ids):  # transformers makes up an empty one
            raise BadInput(f"model.name: {model.name} has no tokenizer. Save one beside its weights.")

    @property
    def tokenizer_fingerprint(self) -> str:
        """A checksum of what the tokenizer does, and not of its files, which each release of its library rewrites."""
        tokenizer = self.tokenizer
        special = {name: str(getattr(tokenizer, f"{name}_token")) for name in ("bos", "eos")}
        parts = (tokenizer.get_vocab(), tokenizer.chat_template, special, tokenizer.encode(_TOKENIZER_PROBE))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    @property
    def context_length(self) -> int | None:
        return getattr(self.config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return len(self.outline.get_input_embeddings().weight)

    def quantization(self, settings: Settings) -> str:
        return quantization.stored_as(self.config) or settings.model.quantization

    def build(self, dtype: torch.dtype) -> Any:
        """Build the architecture, with new weights."""
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(self.config), dtype=dtype, trust_remote_code=self._model.trust_remote_code
        )

    def load(self, settings: Settings, dtype: torch.dtype, device: torch.device, progress: Progress) -> tuple[Any, str]:
        """Return the module with its adapter, and a fingerprint of its weights.

        What is frozen is in `dtype`, or quantized.
        """
        check_targets(self.outline, settings.adapter)
        kind, options = self.quantization(settings), dict[str, Any]()
        if kind != "none":
            require("bitsandbytes", "quantize", self._model.name)
        if kind != "none" or device.type != "cpu":
            options["device_map"] = {"": device}  # RAM may not hold all weights, so each is converted and moved alone
        if kind != "none" and not quantization.stored_as(self.config):
            options["quantization_config"] = quantization.loading_config(kind, dtype)
        if device.type == "cuda":
            keep_sdpa_off_its_quadratic_kernel()
        module = self.load_base(frozen_dtype(settings, dtype), progress, **options)
        fingerprint = self.fingerprint(module, settings)
        torch.manual_seed(settings.project.seed)
        module = with_adapter(module, settings)
        quantization.ready_for_training(module)
        return (module.to(device) if kind == "none" else module), fingerprint

    def load_base(self, dtype: torch.dtype, progress: Progress, **options: Any) -> Any:
        name = self._model.name
        with explained(self._model):
            fetch_weights(self._model, progress)
        progress.begin(f"Loading {name}")
        with explained(self._model), bars_reporting_to(progress.report):
            # Kernels from the Hub would be swapped in unchecked, and over the fast paths, at each change of mode.
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=dtype, use_kernels=False, output_loading_info=True, **self._options, **options
            )
        if missing := sorted(report["missing_keys"]):
            raise BadInput(
                f"model.name: {name} lacks {len(missing)} of the weights of a causal language model, "
                f"such as {missing[0]}. Name a model that generates text."
            )
        return module

    def fingerprint(self, module: nn.Module, settings: Settings) -> str:
        """Return a checksum of the signs of some weights: quick for any size, and the same in every precision."""
        digest = hashlib.sha256()
        without_signs = quantization.quantizable(self.outline) if self.quantization(settings) != "none" else set()
        for name, weight in module.named_parameters():
            if name not in without_signs:
                values = weight.detach().flatten()
                digest.update(values[:: max(1, len(values) // _SIGNS_PER_TENSOR)].signbit().cpu().numpy().tobytes())
        return digest.hexdigest()


def frozen_dtype(settings: Settings, dtype: torch.dtype) -> torch.dtype:
    return dtype if settings.adapter.type == "lora" else torch.float32
