"""The memory that a model needs for a micro-batch, part by part."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

from moro_core.config.settings import Settings
from moro_core.device.budget import MB
from moro_core.device.choice import DTYPES
from moro_core.model import quantization
from moro_core.model.layers import checkpointing_modes
from moro_core.model.long_rows import CHUNKS, FEWEST_TOKENS, tokens_in_a_part
from moro_core.model.loss import positions_per_chunk
from moro_core.model.rungs import known_objection_to
from moro_core.model.sharding import least_shards
from moro_core.model.sizes import count_sizes, fewest_workers, plan_streaming
from moro_core.model.source import ModelSource
from moro_core.model.streaming import is_supported_on
from moro_core.planning.card import Card
from moro_core.planning.memory_plan import Parts
from moro_core.planning.steps import RowSizes
from moro_core.planning.tracing import Tracer, Transient
from moro_core.recipes.corpus_task import planner_for
from moro_core.run.rungs import EXACT_RUNGS, Mode

# What an allocator holds beyond the tensors of a pass. Only the CPU's share has been measured.
_SLACK = {"cpu": 0.2, "cuda": 0.1, "mps": 0.1}
_MOST_WORKERS = 256
_COPIES_OF_THE_LOGITS = 4  # in fp32: the logits, their softmax, and a gradient of each
_HIDDEN_STATES, _COPIES_OF_THE_KEYS = 5, 4  # of the whole row, gradients included, while a layer runs in chunks


class Footprint:
    def __init__(self, source: ModelSource, settings: Settings, card: Card, process_mb: float) -> None:
        self._source, self._card, self.usable_mb = source, card, card.budget.usable_mb
        self.precision = card.precision if settings.training.precision == "auto" else settings.training.precision
        self._dtype, self.quantization = DTYPES[self.precision], source.quantization(settings)
        self._held_mb = process_mb if card.type == "cpu" else 0.0
        whole, room_mb = count_sizes(source, settings, self._dtype), self.usable_mb - self._held_mb
        self.workers = card.workers
        self.least_shards = least_shards(source, whole, settings, room_mb, card.type, card.workers)
        self.enough_workers = fewest_workers(whole, room_mb, card.type, _MOST_WORKERS) if self.least_shards else None
        self.sizes = whole.on_each_of(card.workers if self.least_shards else 1)
        self.streaming = plan_streaming(self.sizes, settings, room_mb, card.type)
        self.modes = self._modes(settings)
        logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
        self._tracer: Tracer | None = None
        with suppress(Exception):  # the model's code looks at values, and may then raise anything
            self._tracer = Tracer(
                source, settings, self._dtype, card.type, self.streaming, is_sharded=bool(self.least_shards)
            )
        self.planner = self._tracer.planner if self._tracer else planner_for(None, settings.training, card.type)
        if self.least_shards:
            self.planner = replace(self.planner, shares_prefixes=False)
        self._transient = cache(self._trace_or_guess)

    @property
    def is_rough(self) -> bool:
        return self._tracer is None

    def tokens(self, rows: RowSizes) -> int:
        return self.planner.tokens([length for length, _ in rows])

    def parts(self, rows: RowSizes, mode: Mode) -> Parts:
        sizes, held = self.sizes, self._transient(rows, mode)
        activations_mb = held.activations_mb + self._unpacked_weight_mb
        if self._tracer and (longest := max(length for length, _ in rows)) > self._tracer.longest_without_a_mask:
            activations_mb += longest**2 / MB  # the model's own mask, for its sliding window
        slack_mb = _SLACK[self._card.type] * (activations_mb + held.logits_mb)
        overhead_mb = slack_mb + self._held_mb
        parts = (
            sizes.weights_mb + sizes.gathered_mb - self._streamed_mb(mode),
            sizes.gradients_mb,
            sizes.optimizer_mb,
            activations_mb,
            held.logits_mb,
            overhead_mb,
        )
        return Parts(*(round(part, 1) for part in parts))

    def fits(self, rows: RowSizes, mode: Mode) -> bool:
        could_fit = self.sizes.total_mb - self._streamed_mb(mode) <= self.usable_mb
        return could_fit and self.parts(rows, mode).total <= self.usable_mb  # a trace is slow

    def _modes(self, settings: Settings) -> list[Mode]:
        always = settings.training.gradient_checkpointing or bool(self.streaming and self.streaming.checkpoints)
        rungs = [rung for rung in EXACT_RUNGS if not known_objection_to(rung, self._source.outline)]
        can_stream_more = self._streamed_mb("streaming") > self._streamed_mb("off")
        if not (settings.model.offload and is_supported_on(self._card.type) and can_stream_more):
            rungs.remove("streaming")
        if not settings.healing.exact_rungs:
            rungs = ["offload"] if self._card.is_apart_from_ram else []
        return [*checkpointing_modes(self._source.outline, always=always), *rungs]

    def _streamed_mb(self, mode: Mode) -> float:
        if mode == "streaming":
            return self.sizes.freed_by_streaming(self.sizes.streamable_layers)
        return self.streaming.freed_mb if self.streaming else 0.0

    def _in_chunks(self, rows: RowSizes) -> Transient:
        """Scale up the trace of one short chunk, since one of all chunks would be slow."""
        tokens, targets, traced = self.tokens(rows), sum(each for _, each in rows), FEWEST_TOKENS[self._card.type]
        if tokens <= traced:
            return self._transient(rows, "offload")
        chunk, config = self._transient(((traced, traced - 1),), "offload"), self._source.config.get_text_config()
        logits_mb = chunk.logits_mb * tokens / traced
        if self._tracer and self._tracer.has_chunked_loss:
            at_once = positions_per_chunk(self._source.vocabulary_size, self._card.type)
            logits_mb = chunk.logits_mb * min(targets, at_once) / min(traced, at_once)
        heads = config.num_attention_heads
        width = self._source.outline.get_input_embeddings().weight.shape[1]
        head_width = getattr(config, "head_dim", None) or width // heads
        keys_and_values = 2 * (getattr(config, "num_key_value_heads", None) or heads) * head_width
        column_mb = tokens * self._dtype.itemsize / MB
        in_a_layer_mb = column_mb * (_HIDDEN_STATES * width + _COPIES_OF_THE_KEYS * keys_and_values)
        in_a_layer_mb += chunk.activations_mb * tokens_in_a_part(tokens, CHUNKS, traced) / traced
        return Transient(max(in_a_layer_mb - logits_mb, column_mb * _HIDDEN_STATES * width), logits_mb)

    def _trace_or_guess(self, rows: RowSizes, mode: Mode) -> Transient:
        if mode == "streaming":
            return self._transient(rows, self.modes[-2])
        if mode == "chunks":
            return self._in_chunks(rows)
        with suppress(Exception):
            if self._tracer:
                return self._tracer.trace(rows, mode)
        self._tracer = None
        return self._guess(rows, mode)

    def _guess(self, rows: RowSizes, mode: Mode) -> Transient:
        """Estimate the memory of a pass without tracing it."""
        sizes, tokens = self.sizes, self.tokens(rows)
        token_mb = {"off": sizes.token_mb, "on": sizes.checkpointed_token_mb}.get(mode, sizes.token_mb / sizes.layers)
        return Transient(token_mb * tokens, _COPIES_OF_THE_LOGITS * 4 * tokens * self._source.vocabulary_size / MB)

    @cached_property
    def _unpacked_weight_mb(self) -> float:
        """A quantized matrix is unpacked for each product."""
        outline: Any = self._source.outline
        names = quantization.quantizable(outline) if self.quantization != "none" else ()
        return float(
            max((outline.get_parameter(name).numel() for name in names), default=0) * self._dtype.itemsize / MB
        )
