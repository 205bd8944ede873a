"""From a model's name to a module that is ready to train."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import peft
import torch
import transformers
from torch import nn

from moro_core.config.settings import AdapterSettings, Settings
from moro_core.device.budget import MB
from moro_core.device.errors import classify
from moro_core.errors import BadInput
from moro_core.model.download import fetch_weights, meter
from moro_core.run.progress import Progress
from moro_core.text import did_you_mean, first_line

_BYTES_PER_TRAINED_WEIGHT = 16  # itself, its gradient and Adam's two moments, in fp32
_SIGNS_PER_TENSOR = 4096


class ModelSource:
    """What can be known of a model before its weights are fetched."""

    def __init__(self, settings: Settings) -> None:
        transformers.logging.set_verbosity_error()
        self._settings, self._name = settings, settings.model.name
        self._options = {"revision": settings.model.revision, "trust_remote_code": settings.model.trust_remote_code}
        with self._explained():
            self._config = transformers.AutoConfig.from_pretrained(self._name, **self._options)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self._name, **self._options)
            with torch.device("meta"):
                self._outline = transformers.AutoModelForCausalLM.from_config(
                    self._config, trust_remote_code=settings.model.trust_remote_code
                )

    @property
    def context_length(self) -> int | None:
        return getattr(self._config.get_text_config(), "max_position_embeddings", None)

    @property
    def vocabulary_size(self) -> int:
        return len(self._outline.get_input_embeddings().weight)

    def least_mb(self, dtype: torch.dtype) -> float:
        """What training needs before it has seen a single token."""
        each = dtype.itemsize if self._settings.adapter.type == "lora" else _BYTES_PER_TRAINED_WEIGHT
        return float(sum(weight.numel() for weight in self._outline.parameters()) * each / MB)

    def load(self, dtype: torch.dtype, progress: Progress) -> tuple[Any, str]:
        """The module, on the CPU, and a fingerprint of its weights. What is trained is in fp32, the rest in `dtype`."""
        adapter = self._settings.adapter
        _check_targets(self._outline, adapter)
        with self._explained():
            fetch_weights(self._settings.model, progress)
        progress.begin(f"Loading {self._name}")
        torch.manual_seed(self._settings.project.seed)
        with self._explained(), _reporting(progress):
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                self._name,
                dtype=dtype if adapter.type == "lora" else torch.float32,
                output_loading_info=True,
                **self._options,
            )
        if missing := sorted(report["missing_keys"]):
            raise BadInput(
                f"model.name: {self._name} lacks {len(missing)} of the weights of a causal language model, "
                f"such as {missing[0]}. Name a model that generates text."
            )
        fingerprint = _fingerprint(module)
        torch.manual_seed(self._settings.project.seed)
        return (_with_lora(module, self._settings) if adapter.type == "lora" else module), fingerprint

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error).__module__.startswith("moro_core") or classify(error) == "host_oom":
                raise
            fix = (
                "If you trust its authors, set model.trust_remote_code."
                if "trust_remote_code" in str(error)
                else "Check the name, the folder's files and the connection; a gated model needs `hf auth login`."
            )
            raise BadInput(f"model.name: cannot load {self._name}: {first_line(error).rstrip('.')}. {fix}") from None


@contextmanager
def _reporting(progress: Progress) -> Iterator[None]:
    bar = meter(progress.report)
    previous = transformers.logging.set_tqdm_hook(lambda _, arguments, options: bar(*arguments, **options))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous)


def _check_targets(outline: nn.Module, adapter: AdapterSettings) -> None:
    """peft is content if one name of several matches."""
    if adapter.type != "lora" or adapter.target_modules in ("auto", ["all-linear"]):
        return
    layers = dict(outline.named_modules())
    matrices = {name.split(".")[-2] for name, weight in outline.named_parameters() if weight.ndim == 2}
    for target in adapter.target_modules:
        if "," in target:
            raise BadInput(f"adapter.target_modules: write a list in brackets, as [{target}].")
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise BadInput(
                f"adapter.target_modules: the model has no layer {target}.{did_you_mean(target, matrices)} "
                f"It has: {', '.join(sorted(matrices))}."
            )


def _with_lora(module: Any, settings: Settings) -> Any:
    adapter = settings.adapter
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.r,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        target_modules="all-linear" if adapter.target_modules in ("auto", ["all-linear"]) else adapter.target_modules,
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in module.modules()),
    )
    try:
        return peft.get_peft_model(module, config, revision=settings.model.revision)
    except ValueError as error:
        raise BadInput(f"adapter.target_modules: {first_line(error)}") from None


def _fingerprint(module: nn.Module) -> str:
    """From the signs of a spread of weights: quick for any size, and the same in every precision."""
    digest = hashlib.sha256()
    for weight in module.parameters():
        values = weight.detach().flatten()
        digest.update(values[:: max(1, len(values) // _SIGNS_PER_TENSOR)].signbit().numpy().tobytes())
    return digest.hexdigest()
