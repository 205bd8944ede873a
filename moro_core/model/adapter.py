"""LoRA, through peft."""

from typing import Any

import peft
import transformers
from torch import nn

from moro_core.config.settings import AdapterSettings, Settings
from moro_core.errors import BadInput
from moro_core.model.quantization import no_import_by_peft
from moro_core.text import did_you_mean, first_line

_EVERY_LINEAR_LAYER = ("auto", ["all-linear"])


def check_targets(outline: nn.Module, adapter: AdapterSettings) -> None:
    """Refuse a target that matches no layer. peft is content if one name of several matches."""
    if adapter.type != "lora" or adapter.target_modules in _EVERY_LINEAR_LAYER:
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


def with_adapter(module: Any, settings: Settings) -> Any:
    """Return the model with its adapter, if it has one. What is trained comes out in fp32."""
    adapter = settings.adapter
    if adapter.type == "none":
        return module
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=adapter.r,
        lora_alpha=adapter.alpha,
        lora_dropout=adapter.dropout,
        bias=adapter.bias,
        target_modules="all-linear" if adapter.target_modules in _EVERY_LINEAR_LAYER else adapter.target_modules,
        fan_in_fan_out=any(isinstance(layer, transformers.Conv1D) for layer in module.modules()),
    )
    try:
        with no_import_by_peft():
            adapted = peft.get_peft_model(module, config, revision=settings.model.revision)
    except ValueError as error:
        raise BadInput(f"adapter.target_modules: {first_line(error)}") from None
    for weight in adapted.parameters():
        if weight.requires_grad and weight.itemsize < 4:
            weight.data = weight.data.float()
    return adapted
