"""Frozen weights in 4 or 8 bits, through bitsandbytes."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
import transformers
from peft.import_utils import is_bnb_4bit_available, is_bnb_available
from torch import nn

from moro_core.heap import here_to_stay

# With their scales: nf4 has a byte for each 64 weights, and int8 four for each row.
BYTES_PER_WEIGHT = {"nf4": 0.516, "int8": 1.002}


def stored_as(config: Any) -> str | None:
    """Return the quantization of a model that was published already quantized."""
    stored = dict(getattr(config, "quantization_config", None) or {})
    return "nf4" if stored.get("load_in_4bit") else "int8" if stored.get("load_in_8bit") else None


def dequantize_options(config: Any) -> dict[str, Any]:
    """Return the options that load a model in full which was published in a format without a backward pass."""
    method = dict(getattr(config, "quantization_config", None) or {}).get("quant_method")
    kinds = {"mxfp4": transformers.Mxfp4Config, "fp8": transformers.FineGrainedFP8Config}
    return {"quantization_config": kinds[method](dequantize=True)} if method in kinds else {}


def quantizable(outline: Any) -> set[str]:
    """Return the weights that bitsandbytes replaces. Embeddings, the head and stacked experts are not among them."""
    head = outline.get_output_embeddings()
    return {
        f"{name}.weight"
        for name, layer in outline.named_modules()
        if (type(layer) is nn.Linear or isinstance(layer, transformers.Conv1D)) and layer is not head
    }


def loading_config(kind: str, dtype: torch.dtype) -> Any:
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def import_bitsandbytes() -> None:
    """Import bitsandbytes quietly, before another library does.

    On some CPUs the import would fetch a kernel from the Hub, for inference. It also reports every cast of its inputs,
    on every call.
    """
    warnings.filterwarnings("ignore", module="bitsandbytes")
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    with _hidden("kernels"), here_to_stay():
        import bitsandbytes  # noqa: F401


@contextmanager
def no_import_by_peft() -> Iterator[None]:
    """Keep peft from importing bitsandbytes wherever it is installed, which takes a fifth of a start."""
    if "bitsandbytes" in sys.modules:
        yield
        return
    _forget_what_peft_found()
    try:
        with _hidden("bitsandbytes"):
            yield
    finally:
        _forget_what_peft_found()


def _forget_what_peft_found() -> None:
    is_bnb_available.cache_clear()
    is_bnb_4bit_available.cache_clear()


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    modules: dict[str, Any] = sys.modules
    real, modules[package] = modules.get(package), None  # None makes its import fail
    try:
        yield
    finally:
        del modules[package]
        modules |= {package: real} if real else {}


def ready_for_training(module: nn.Module) -> None:
    for layer in module.modules():
        if not type(layer).__module__.startswith("bitsandbytes"):
            continue
        # On some CPUs an evaluation would repack the weights into a form that has no backward pass.
        layer.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        if isinstance(layer.bias, nn.Parameter) and layer.bias.requires_grad:
            # The layer converts its bias to the type of its input, in place, and what is trained must stay in fp32.
            layer.register_forward_pre_hook(lambda _, inputs: (inputs[0].float(), *inputs[1:]))
