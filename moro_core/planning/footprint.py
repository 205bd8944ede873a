"""The memory that a model needs for a micro-batch, part by part."""

import logging
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from moro_core.config.settings import Settings
from moro_core.device.budget import MB
from moro_core.device.choice import DTYPES
from moro_core.model import quantization
from moro_core.model.layers import checkpointing_modes, layers_of
from moro_core.model.sizes import count_sizes
from moro_core.model.source import ModelSource
from moro_core.planning.card import Card
from moro_core.planning.memory_plan import Parts
from moro_core.planning.steps import RowSizes
from moro_core.planning.tracing import Tracer, Transient
from moro_core.recipes.sft import planner_for
from moro_core.run.events import CheckpointingMode

# What an allocator holds beyond the tensors of a pass. Only the CPU's share has been measured.
_SLACK = {"cpu": 0.2, "cuda": 0.1, "mps": 0.1}
_COPIES_OF_THE_LOGITS = 4  # in fp32: the logits, their softmax, and a gradient of each


class Footprint:
    def __init__(self, source: ModelSource, settings: Settings, card: Card, process_mb: float) -> None:
        self._source, self._card, self._process_mb = source, card, process_mb
        self.precision = card.precision if settings.training.precision == "auto" else settings.training.precision
        self._dtype, self.quantization = DTYPES[self.precision], source.quantization(settings)
        self.sizes = count_sizes(source, settings, self._dtype)
        modes = checkpointing_modes(source.outline, card.type, always=settings.training.gradient_checkpointing)
        self.modes = [mode for mode in modes if mode != "offload" or card.is_apart_from_ram]
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
        self._tracer: Tracer | None = None
        with suppress(Exception):  # the model's code looks at values, and may then raise anything
            self._tracer = Tracer(source, settings, self._dtype, card.type)
        self.planner = self._tracer.planner if self._tracer else planner_for(None, settings.training, card.type)
        self._transient = cache(self._trace_or_guess)

    @property
    def is_rough(self) -> bool:
        return self._tracer is None

    def tokens(self, rows: RowSizes) -> int:
        return self.planner.tokens([length for length, _ in rows])

    def parts(self, rows: RowSizes, mode: CheckpointingMode) -> Parts:
        sizes, held = self.sizes, self._transient(rows, mode)
        activations_mb = held.activations_mb + self._unpacked_weight_mb
        slack_mb = _SLACK[self._card.type] * (activations_mb + held.logits_mb)
        overhead_mb = slack_mb + (self._process_mb if self._card.type == "cpu" else 0)
        parts = sizes.weights_mb, sizes.gradients_mb, sizes.optimizer_mb, activations_mb, held.logits_mb, overhead_mb
        return Parts(*(round(part, 1) for part in parts))

    def fits(self, rows: RowSizes, mode: CheckpointingMode) -> bool:
        usable_mb = self._card.budget.usable_mb
        return self.sizes.total_mb <= usable_mb and self.parts(rows, mode).total <= usable_mb  # a trace is slow

    def _trace_or_guess(self, rows: RowSizes, mode: CheckpointingMode) -> Transient:
        with suppress(Exception):
            if self._tracer:
                return self._tracer.trace(rows, mode)
        self._tracer = None
        return self._guess(rows, mode)

    def _guess(self, rows: RowSizes, mode: CheckpointingMode) -> Transient:
        """Estimate the memory of a pass without tracing it.

        A layer keeps about the input and the output of each of its matrices.
        """
        layers, tokens = layers_of(self._source.outline), self.tokens(rows)
        experts = getattr(self._source.config.get_text_config(), "num_experts_per_tok", None) or 1
        matrices = [each for each in layers.parameters() if each.ndim > 1]
        values = sum(sum(each.shape[-2:]) * (experts if each.ndim > 2 else 1) for each in matrices)
        if mode != "off":
            values = values / len(layers) + len(layers) * self._source.outline.get_input_embeddings().weight.shape[1]
        logits_bytes = _COPIES_OF_THE_LOGITS * 4 * tokens * self._source.vocabulary_size
        return Transient(values * tokens * self._dtype.itemsize / MB, logits_bytes / MB)

    @cached_property
    def _unpacked_weight_mb(self) -> float:
        """A quantized matrix is unpacked for each product."""
        outline: Any = self._source.outline
        names = quantization.quantizable(outline) if self.quantization != "none" else ()
        return float(
            max((outline.get_parameter(name).numel() for name in names), default=0) * self._dtype.itemsize / MB
        )
