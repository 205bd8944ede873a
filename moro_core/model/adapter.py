"""LoRA, through peft."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from safetensors import SafetensorError
from torch import nn

from moro_core.config.adapters import config_of, refuse_another_shape
from moro_core.config.settings import AdapterSettings, Settings
from moro_core.errors import BadInput
from moro_core.model.layers import decoder_of, has_towers
from moro_core.model.quantization import no_import_by_peft
from moro_core.model.targets import EVERY_LINEAR_LAYER, lora_targets, modules_to_save, named_in_full, stacked_experts
from moro_core.text import first_line

LoraOptions = dict[str, Any]
"""The arguments of `peft.LoraConfig` that decide what is trained, as JSON. Each checkpoint holds them."""

_OF_ANOTHER_RUN = ("base_model_name_or_path", "revision", "inference_mode", "task_type", "lora_dropout", "auto_mapping")


def lora_options(model: Any, adapter: AdapterSettings) -> LoraOptions:
    """Return what the settings ask of peft for this model, which needs no weights yet."""
    if adapter.type == "none":
        return {}
    if adapter.start_from:
        refuse_another_shape(adapter)
        return _with_full_names(options_of(adapter.start_from), model)
    options = _shape(model, adapter) | lora_targets(model, adapter)
    options |= {"use_dora": adapter.use_dora, "use_rslora": adapter.use_rslora}
    if saved := modules_to_save(model, adapter):
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = head is not None and head.weight is embedding.weight
        keeps_tied = is_tied and any(model.get_submodule(name) in (embedding, head) for name in saved)
        options |= {"modules_to_save": saved, "ensure_weight_tying": keeps_tied}
    return options


def first_releases_options(model: Any, adapter: AdapterSettings) -> LoraOptions:
    """Return the options of a run that the first release began, which left the choice of layers to peft."""
    targets = "all-linear" if adapter.target_modules in EVERY_LINEAR_LAYER else adapter.target_modules
    return _shape(model, adapter) | {"target_modules": targets} if adapter.type == "lora" else {}


def options_of(saved_adapter: str) -> LoraOptions:
    known = peft.LoraConfig.__dataclass_fields__.keys() - set(_OF_ANOTHER_RUN) - {"peft_version"}
    return {key: value for key, value in config_of(saved_adapter).items() if key in known}


def with_adapter(module: Any, settings: Settings, options: LoraOptions | None = None) -> Any:
    """Return the model with its adapter, if it has one. What is trained comes out in fp32."""
    if settings.adapter.type == "none":
        return module
    options = lora_options(module, settings.adapter) if options is None else options
    try:
        with no_import_by_peft(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")  # of options that moro has chosen, not the user
            config = peft.LoraConfig(task_type="CAUSAL_LM", **copy.deepcopy(options))
            adapted = peft.get_peft_model(module, config, revision=settings.model.revision)
    except (ValueError, TypeError) as error:
        key = "adapter.start_from" if settings.adapter.start_from else "adapter.target_modules"
        raise BadInput(f"{key}: peft cannot adapt this model so: {' '.join(str(error).split())[:300]}") from None
    _add_dropout(adapted, settings.adapter.dropout if settings.training.objective == "sft" else 0.0)
    for weight in adapted.parameters():
        if weight.requires_grad and weight.itemsize < 4:
            weight.data = weight.data.float()
    return adapted


def load_adapter(module: Any, saved_adapter: str) -> None:
    """Load a saved adapter's weights, and refuse them unless they are exactly those of `module`'s adapter."""
    try:
        with no_import_by_peft():
            saved = _for_the_published_class(peft.load_peft_weights(saved_adapter, device="cpu"), module)
            for name in [name for name in saved if _is_a_copy_of_the_base(module, name, saved[name])]:
                del saved[name]
            report = peft.set_peft_model_state_dict(module, saved)
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:300] or first_line(error)
        raise BadInput(f"The adapter {saved_adapter} cannot be loaded into this model: {reason}") from None
    missing = [name for name in report.missing_keys if "lora_" in name]
    if odd := next(iter([*report.unexpected_keys, *missing]), None):
        raise BadInput(f"The adapter {saved_adapter} was not made for this model: only one of them has {odd}.")


def notices_on(module: Any, adapter: AdapterSettings) -> Iterator[str]:
    """Yield what a user would not expect of the adapter that a model has been given."""
    experts = sorted({layer.parameter_name for layer in module.modules() if isinstance(layer, ParamWrapper)})
    if experts and adapter.dropout:
        yield f"The adapters of the experts ({', '.join(experts)}) go without dropout, which peft lacks for them"
    if adapter.use_dora and adapter.target_modules in EVERY_LINEAR_LAYER and stacked_experts(module.get_base_model()):
        yield "The experts are not adapted, since peft has no DoRA for them"


def _with_full_names(options: LoraOptions, model: Any) -> LoraOptions:
    """Name the layers in full if there is a tower. In the class without it, short names match, and no weight does."""
    if not has_towers(model) or not isinstance(names := options.get("target_modules"), list):
        return options
    return options | {"target_modules": named_in_full(names, model)}


def _shape(model: nn.Module, adapter: AdapterSettings) -> LoraOptions:
    is_transposed = any(isinstance(layer, transformers.Conv1D) for layer in model.modules())
    return {"r": adapter.r, "lora_alpha": adapter.alpha, "bias": adapter.bias, "fan_in_fan_out": is_transposed}


def _add_dropout(adapted: Any, dropout: float) -> None:
    """Add dropout where it is possible. With it in its config, peft refuses a model whose experts are adapted."""
    layers = [layer for layer in adapted.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        if dropout and not isinstance(layer, ParamWrapper):
            layer.lora_dropout[adapted.active_adapter] = nn.Dropout(dropout).train(layer.training)
    if not any(isinstance(layer, ParamWrapper) for layer in layers):
        adapted.active_peft_config.lora_dropout = dropout


def _for_the_published_class(saved: dict[str, torch.Tensor], module: Any) -> dict[str, torch.Tensor]:
    """Rename the weights of an adapter that was trained on a language model without its tower."""
    if not has_towers(base := module.get_base_model()):
        return saved
    decoder = decoder_of(base)
    prefix = next(f"{name}." for name, layer in module.named_modules() if layer is decoder)
    if any(name.startswith(prefix) for name in saved):
        return saved
    return {name.replace("base_model.model.model.", prefix, 1): weight for name, weight in saved.items()}


def _is_a_copy_of_the_base(module: Any, name: str, saved: torch.Tensor) -> bool:
    """Return whether a saved tensor is a frozen weight, as peft saves some embeddings. It must not have changed."""
    try:
        own = module.get_parameter(name)
    except AttributeError:
        return False
    if own.requires_grad:
        return False
    if own.shape != saved.shape or not torch.allclose(own.cpu().float(), saved.float(), rtol=0.01, atol=1e-4):
        raise ValueError(f"it replaces {name}, which it does not train. Merge it with peft, and name the result.")
    return True
