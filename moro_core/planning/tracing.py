"""Counting what a pass holds in memory, by running the trainer's own code on tensors that have shapes but no values."""

import math
import weakref
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from moro_core.config.settings import Settings
from moro_core.data.samples import Sample
from moro_core.device.budget import MB
from moro_core.model.adapter import with_adapter
from moro_core.model.fast import switch_on
from moro_core.model.fast.paths import candidates
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import layers_of, replaced
from moro_core.model.long_rows import FEWEST_TOKENS, LongRows
from moro_core.model.sizes import Streaming
from moro_core.model.source import ModelSource, frozen_dtype
from moro_core.planning.steps import RowSizes
from moro_core.recipes.corpus_task import planner_for
from moro_core.run.rungs import EXACT_RUNGS, Mode

# The first layer keeps less than the others. A model with several kinds of layer needs one of each.
_LAYERS_TRACED, _MIXED_LAYERS_TRACED = 3, 5
_MOST_OPERATIONS = 100_000
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Transient:
    activations_mb: float
    logits_mb: float


class Tracer:
    """A few layers are run, and what the others would keep is added."""

    def __init__(
        self,
        source: ModelSource,
        settings: Settings,
        dtype: torch.dtype,
        device_type: str,
        streaming: Streaming | None,
        *,
        is_sharded: bool,
    ) -> None:
        self._fake, self._tally = FakeTensorMode(allow_non_fake_inputs=True), _Tally()
        is_mixed = len(set(getattr(source.config.get_text_config(), "layer_types", None) or ())) > 1
        with torch.device("meta"):
            base = source.build(frozen_dtype(settings, dtype))
            layers = layers_of(base)
            depth = len(layers)
            del layers[_MIXED_LAYERS_TRACED if is_mixed else _LAYERS_TRACED :]
            module, self._untraced = with_adapter(base, settings), depth - len(layers)
        if device_type == "cuda":
            _without_attention_dropout(base)
        with self._fake, self._tally:
            _move_to_the_cpu(module)
            self._model = LanguageModel(module, _CPU, dtype, lambda: None, streaming=streaming, is_sharded=is_sharded)
            if settings.training.fast_paths:
                switch_on(candidates(self._model, settings, device_type)[0], ExitStack())
        self.planner = planner_for(self._model, settings.training, device_type)
        self.has_chunked_loss, self.longest_without_a_mask = self._model.has_chunked_loss, math.inf
        self._long_rows = LongRows(base.config, lambda _: None, lambda: None, FEWEST_TOKENS[device_type], False)
        if packer := self._model.packer:  # a window's mask cannot be made without values, and is counted apart
            self.longest_without_a_mask, packer.longest_row = packer.longest_row, math.inf
        else:
            _build_no_mask(base)
        for layer in layers:
            layer.register_forward_hook(self._after_layer)
        self._after_layers: list[int] = []
        self._peak_of_the_head = 0

    def trace(self, rows: RowSizes, mode: Mode) -> Transient:
        """Return what a pass holds, in a mode up to `tiles`."""
        samples = [
            Sample(0, np.zeros(length, np.int32), np.arange(length) >= length - targets) for length, targets in rows
        ]
        checkpointing = self._model.checkpointing
        checkpointing.switch(*(("on", checkpointing.layers) if mode in ("on", "offload") else ("off", 0)))
        self._after_layers, self._peak_of_the_head, self._tally = [], 0, _Tally()
        with self._fake, self._tally, ExitStack() as patches:
            for layer in layers_of(self._model.inner) if mode == "tiles" else ():
                patches.enter_context(replaced(layer, forward=partial(self._long_rows.tiled, layer, layer.forward)))
            loss, _ = self._model.losses(samples)
            kept = self._after_layers.copy()  # the backward pass may run the layers again
            loss.backward()
        per_layer = (kept[-1] - kept[0]) / max(1, len(kept) - 1)
        more_layers = 1 - len(kept) if mode in EXACT_RUNGS else self._untraced  # no other layer's input stays
        logits = max(0, self._peak_of_the_head - kept[-1])
        return Transient((self._tally.peak + more_layers * per_layer - logits) / MB, logits / MB)

    def _after_layer(self, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        self._after_layers.append(self._tally.held)
        hidden = output[0] if isinstance(output, tuple) else output
        if hidden.requires_grad:
            hidden.register_hook(self._before_a_layers_backward)
        self._tally.recent_peak = 0

    def _before_a_layers_backward(self, _gradient: Tensor) -> None:
        self._peak_of_the_head = self._peak_of_the_head or self._tally.recent_peak


class _Tally(TorchDispatchMode):
    """The bytes that operations have allocated and that are still alive."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.held = self.peak = self.recent_peak = self._operations = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            raise TimeoutError("the model goes through its input in small parts")
        if operation is torch.ops.aten._grouped_mm.default:  # its shape rule knows only bf16
            result = operation(*(each.bfloat16() for each in args[:2]), *args[2:], **kwargs or {}).to(args[0].dtype)
        else:
            result = operation(*args, **kwargs or {})
        if made := _storages(result):
            for key in made.keys() - _storages((args, kwargs)).keys():
                self.held += (size := made[key].nbytes())
                weakref.finalize(made[key], self._release, size)
            self.peak, self.recent_peak = max(self.peak, self.held), max(self.recent_peak, self.held)
        return result

    def _release(self, size: int) -> None:
        self.held -= size


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (each.untyped_storage() for each in tree_leaves(values) if isinstance(each, Tensor))
    return {id(storage): storage for storage in storages}


def _move_to_the_cpu(module: nn.Module) -> None:
    """Give a module fake weights, which `Module.to` cannot, and the gradients of an earlier micro-batch."""
    moved: dict[Tensor, nn.Parameter] = {}
    for weight in module.parameters():
        moved[weight] = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype), weight.requires_grad)
        moved[weight].grad = torch.empty(weight.shape, dtype=weight.dtype) if weight.requires_grad else None
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, moved[weight])
        for name, buffer in list(layer.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(layer, name, torch.empty(buffer.shape, dtype=buffer.dtype))


def _without_attention_dropout(model: nn.Module) -> None:
    """Switch off dropout in attention. With it, a CPU keeps every attention weight, and a GPU does not."""
    for layer in model.modules():
        if isinstance(getattr(layer, "attention_dropout", None), float):
            layer.attention_dropout = 0.0  # type: ignore[assignment]
        if isinstance(dropout := getattr(layer, "attn_dropout", None), nn.Dropout):
            dropout.p = 0.0


def _build_no_mask(model: Any) -> None:
    """Rename the attention, so that transformers builds no mask. It could rule one out only by looking at values."""
    if model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register("moro_traced", sdpa_attention_forward)
        model.set_attn_implementation("moro_traced")
