"""Level 3 for a causal language model from transformers: activation checkpointing, and the exact rungs above it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from moro_core.device.memory import Memory
from moro_core.model.attention import IN_ONE_KERNEL, ROW_BY_ROW, why_no_variable_length_kernel
from moro_core.model.layers import decoder_of, layers_of, mixes_tokens_outside_attention, replaced
from moro_core.model.long_rows import FEWEST_TOKENS, LongRows, attending_with, feed_forward_of
from moro_core.model.offloading import Offloader
from moro_core.model.probe import Probe, objection_or_error
from moro_core.model.streaming import LAYERS_AT_A_TIME, LayerStream, frozen_matrices, is_supported_on
from moro_core.run.rungs import EXACT_RUNGS, Mode

_TOKENS_IN_A_PART_OF_THE_PROBE = 3


class PlainCheckpointing(Protocol):
    """The switch for the modes `off` and `on`."""

    @property
    def modes(self) -> Sequence[Mode]: ...

    @property
    def layers(self) -> int: ...

    def switch(self, mode: Mode, layers: int) -> None: ...


class ExactRungs:
    """Switches a model between all the modes of level 3. Each rung includes those below it that suit the model."""

    def __init__(
        self,
        model: Any,
        plain: PlainCheckpointing,
        memory: Memory,
        dtype: torch.dtype,
        offloader: Offloader,
        check_in: Callable[[], None],
        stream: LayerStream | None,
        *,
        in_a_script: bool = False,
    ) -> None:
        """The layers that `stream` streams now are streamed in every mode. Without it, none ever is."""
        self._in_a_script = in_a_script
        self._model, self._plain, self._memory, self._dtype, self._stream = model, plain, memory, dtype, stream
        self._config, self._patches, device = model.config.get_text_config(), ExitStack(), memory.device
        self.streamed_layers = stream.count if stream else 0
        has_one_kernel = device.type == "cuda" and not why_no_variable_length_kernel(device, dtype)
        has_one_kernel = has_one_kernel and not torch.are_deterministic_algorithms_enabled()
        self._long_rows = LongRows(
            self._config, offloader.offload, check_in, FEWEST_TOKENS[device.type], has_one_kernel
        )
        can_stream_more = stream and stream.count < stream.most and can_stream(model, device.type)
        self.modes: list[Mode] = [*plain.modes, *(EXACT_RUNGS if can_stream_more else EXACT_RUNGS[:-1])]
        self.mode: Mode = "off"
        self.layers, self._objections = plain.layers, dict[Mode, str | None]()

    def switch(self, mode: Mode, layers: int) -> None:
        if mode != self.mode:
            self._patches.close()
            self.mode = "off"
        if self._stream:
            self._stream.stream(self._stream.most if mode == "streaming" else self.streamed_layers)
        if mode not in EXACT_RUNGS:
            self._plain.switch(mode, layers)
        elif mode != self.mode:
            self._plain.switch("off", 0)
            self._patch_the_layers(EXACT_RUNGS[: EXACT_RUNGS.index(mode) + 1])
        self.mode = mode

    def objection_to(self, mode: Mode) -> str | None:
        """Return why a mode would change this model's gradient, or None. The first call runs a few tokens to see."""
        if mode in EXACT_RUNGS and mode not in self._objections:
            why = known_objection_to(mode, self._model, in_a_script=self._in_a_script)
            self._objections[mode] = why or objection_or_error(partial(self._probe, mode), self._memory.ran_out)
        return self._objections.get(mode)

    def check_all(self) -> None:
        """Check each rung now, and not when it is first needed."""
        for mode in self.modes:
            self.objection_to(mode)
        self.switch("off", 0)

    def _patch_the_layers(self, rungs: Sequence[Mode]) -> None:
        sound, long_rows = [rung for rung in rungs if not self._objections.get(rung)], self._long_rows
        self._patches.enter_context(
            decoder_of(self._model).register_forward_pre_hook(_no_cache_unasked, with_kwargs=True)
        )
        for layer in layers_of(self._model):
            forward: Callable[..., Any] = layer.forward
            if "tiles" in sound:
                forward = partial(long_rows.tiled, layer, layer.forward)
            elif "offload" in sound:
                forward = partial(long_rows.offloaded, layer.forward)
            if "chunks" in sound:
                forward = partial(long_rows.chunked, forward, layer.forward)
            self._patches.enter_context(replaced(layer, forward=forward, gradient_checkpointing=False))

    def _probe(self, mode: Mode) -> str | None:
        attention = self._config._attn_implementation
        with (
            torch.inference_mode(False),
            attending_with("sdpa" if attention in (ROW_BY_ROW, IN_ONE_KERNEL) else attention, self._config),
            replaced(self._long_rows, fewest_tokens=_TOKENS_IN_A_PART_OF_THE_PROBE),
            Probe(self._model, self._run_one_row, self._dtype) as probe,
        ):
            self.switch("off", 0)
            probe.record_the_models_own_pass()
            self.switch(mode, self.layers)
            return probe.objection()

    def _run_one_row(self, tokens: NDArray[np.int32]) -> Tensor:
        ids = torch.tensor(tokens, dtype=torch.int64, device=self._memory.device)
        with torch.autocast(ids.device.type, self._dtype, enabled=self._dtype != torch.float32, cache_enabled=False):
            logits = self._model(input_ids=ids[None], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0, :-1].float(), ids[1:], reduction="sum")
        loss.backward()
        return loss


def known_objection_to(mode: Mode, model: Any, *, in_a_script: bool = False) -> str | None:
    """Return what rules a rung out that a few tokens might not show, or None."""
    config = model.config.get_text_config()
    # TRL asks for that loss in each call, wherever it has a weight.
    may_be_asked_to = in_a_script and hasattr(config, "output_router_logits")
    balances = getattr(config, "output_router_logits", False) or (
        may_be_asked_to and getattr(config, "router_aux_loss_coef", 0)
    )
    if mode in ("tiles", "chunks") and balances:
        return "its balancing loss is taken over all the tokens of a batch"
    if mode == "tiles" and not any(map(feed_forward_of, layers_of(model))):
        return "its layers have no separate feed-forward block"
    if mode != "chunks":
        return None
    if mixes_tokens_outside_attention(model):
        return "its convolutions or recurrent layers would start anew in each chunk"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the chunk"
    if getattr(config, "hidden_size_per_layer_input", 0) or getattr(config, "num_kv_shared_layers", 0):
        return "its layers are handed more than the hidden state"
    if config._attn_implementation not in ("sdpa", ROW_BY_ROW, IN_ONE_KERNEL) or not model._supports_attention_backend:
        return "its attention is not transformers' sdpa"
    return None


def _no_cache_unasked(_decoder: nn.Module, _arguments: Any, keywords: dict[str, Any]) -> None:
    """Keep a script's evaluation from filling a cache for generation, with the keys and values of every layer."""
    if keywords.get("use_cache") is None:
        keywords["use_cache"] = False


def can_stream(model: Any, device_type: str) -> bool:
    """Return whether streaming a model's frozen layers would free memory here."""
    layers = frozen_matrices(layers_of(model))[:-1]
    return is_supported_on(device_type) and sum(map(bool, layers)) > LAYERS_AT_A_TIME
