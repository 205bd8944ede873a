"""Which layers of a model get an adapter, in the form that peft takes."""

import re
from collections import Counter
from typing import Any

import peft
import torch
import transformers
from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from torch import nn

from moro_core.config.settings import AdapterSettings
from moro_core.errors import BadInput
from moro_core.model.layers import has_towers, text_layers
from moro_core.text import did_you_mean

EVERY_LINEAR_LAYER = ("auto", ["all-linear"])
# Mamba's kernels read these weights and never call their layers, so an adapter on them would be passed by.
_READ_BY_MAMBAS_KERNELS = ("out_proj", "conv1d", "dt_proj", "x_proj")
_STACKED_TOGETHER = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}


def lora_targets(model: Any, adapter: AdapterSettings) -> dict[str, Any]:
    """Return `target_modules` and `target_parameters`. The experts of a mixture are parameters, and not layers."""
    layers, experts = text_layers(model), [] if adapter.use_dora else stacked_experts(model)
    if adapter.target_modules in EVERY_LINEAR_LAYER:
        head, saved = model.get_output_embeddings(), tuple(f"{name}." for name in modules_to_save(model, adapter))
        linear = (name for name, layer in layers.items() if _is_linear(layer) and layer is not head)
        chosen = [
            name
            for name in linear
            if not (_is_bypassed_by_mamba(name, model) or _is_a_router(name, model) or f"{name}.".startswith(saved))
        ]
        unfit = _lost_on_loading(chosen, model) | sharing_weights({name: layers[name] for name in chosen})
        if chosen and unfit.issuperset(chosen):
            raise BadInput("adapter.type: peft could not load an adapter of this model again. Set it to none.")
        chosen = [name for name in chosen if name not in unfit]
    else:
        stacked = [_STACKED_TOGETHER.get(target, target) for target in adapter.target_modules]
        experts = [name for name in experts if any(_is_named(name, target) for target in stacked)]
        chosen = [name for name in layers if any(_is_named(name, target) for target in adapter.target_modules)]
        for target, as_stacked in zip(adapter.target_modules, stacked, strict=True):
            if not any(_is_named(name, as_stacked) for name in experts):
                _require("adapter.target_modules", target, layers)
        if passed_by := next((name for name in chosen if _is_bypassed_by_mamba(name, model)), None):
            layer = passed_by.rpartition(".")[2]
            raise BadInput(f"adapter.target_modules: Mamba's kernels would pass by an adapter on {layer}. Remove it.")
        if lost := _lost_on_loading(chosen, model):
            raise BadInput(
                f"adapter.target_modules: peft could not load an adapter on {min(lost)} again. Set it to auto."
            )
    if not chosen and not experts:
        raise BadInput("adapter.target_modules: the model has no linear layer. Name layers, or set adapter.type: none.")
    parameters = sorted({".".join(name.split(".")[-2:]) for name in experts})
    return {"target_modules": _as_peft_matches_them(chosen, model), "target_parameters": parameters or None}


def modules_to_save(model: Any, adapter: AdapterSettings) -> list[str]:
    """Return the full names of the layers that `adapter.modules_to_save` names."""
    layers = text_layers(model)
    for target in adapter.modules_to_save:
        _require("adapter.modules_to_save", target, layers)
    return [name for name in layers if any(_is_named(name, target) for target in adapter.modules_to_save)]


def named_in_full(targets: list[str], model: Any) -> list[str] | str:
    """Return `target_modules` for the layers that some short names match, in a tower too."""
    matched = [name for name, _ in model.named_modules() if any(_is_named(name, target) for target in targets)]
    return _as_peft_matches_them(matched, model) or targets


def stacked_experts(model: Any) -> list[str]:
    """Return the parameters that hold one matrix for each expert of a mixture."""
    return [
        f"{name}.{kind}"
        for name, layer in text_layers(model).items()
        if "Experts" in type(layer).__name__
        for kind, weight in layer.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def sharing_weights(layers: dict[str, Any]) -> set[str]:
    """Return the layers that have one weight between them, as in Zamba. Their adapters cannot all be merged into it."""
    uses = Counter(layer.weight for layer in layers.values())
    return {name for name, layer in layers.items() if uses[layer.weight] > 1}


def _require(key: str, target: str, layers: dict[str, nn.Module]) -> None:
    """Refuse a name that matches no layer. peft is content if one name of several matches."""
    if "," in target:
        raise BadInput(f"{key}: write a list in brackets, as [{target}].")
    if not any(_is_named(name, target) for name in layers):
        with_weights = (
            name for name, layer in layers.items() if any(each.ndim == 2 for each in layer.parameters(False))
        )
        known = sorted({name.rpartition(".")[2] for name in with_weights})
        raise BadInput(
            f"{key}: the model has no layer {target}.{did_you_mean(target, known)} It has: {', '.join(known)}."
        )


def _is_named(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")


def _is_linear(layer: nn.Module) -> bool:
    """Return whether a layer is one product. DeepSeek V4's grouped ones subclass `Linear`, and are several."""
    return isinstance(layer, nn.Linear | transformers.Conv1D) and not hasattr(layer, "n_groups")


def _is_bypassed_by_mamba(name: str, model: nn.Module) -> bool:
    parent, _, last = name.rpartition(".")
    is_in_a_mamba_layer = all(hasattr(model.get_submodule(parent), weight) for weight in ("A_log", "D"))
    return is_in_a_mamba_layer and last in _READ_BY_MAMBAS_KERNELS


def _lost_on_loading(names: list[str], model: nn.Module) -> set[str]:
    """Return the layers whose saved adapter peft would drop, since it mistakes their names for an old format's."""
    keys = {f"base_model.model.{name}.lora_A.weight": name for name in names}
    saved = dict.fromkeys(keys, torch.empty(0))
    loaded = convert_peft_adapter_state_dict_for_transformers(model, peft.LoraConfig(), saved)
    return {name for key, name in keys.items() if key not in loaded}


def _is_a_router(name: str, model: nn.Module) -> bool:
    """Return whether a layer chooses experts. A small change to it sends tokens to ones that never learned them."""
    parent, _, last = name.rpartition(".")
    return "router" in name or (last == "gate" and hasattr(model.get_submodule(parent), "experts"))


def _as_peft_matches_them(chosen: list[str], model: nn.Module) -> list[str] | str:
    """Return the shortest of peft's forms that means just these layers: last names, a pattern, or full names."""
    every, last_names = [name for name, _ in model.named_modules()], {name.rpartition(".")[2] for name in chosen}
    if not chosen or (
        not has_towers(model) and [name for name in every if name.rpartition(".")[2] in last_names] == chosen
    ):
        return sorted(last_names)
    pattern = "|".join(dict.fromkeys(re.sub(r"(?<=\.)\d+\b", r"\\d+", re.escape(name)) for name in chosen))
    return pattern if list(filter(re.compile(pattern).fullmatch, every)) == chosen else chosen
