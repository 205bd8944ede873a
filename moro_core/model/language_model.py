"""A loaded model, and the few things that training asks of it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.data.samples import Sample
from moro_core.model.attention import KeysAndValues, Layout
from moro_core.model.inputs import Inputs, Packer, padded_inputs
from moro_core.model.layers import LayerCheckpointing, check_in_after, layers_of
from moro_core.model.loss import ChunkedLoss, OwnLoss, losses_of
from moro_core.model.quirks import Quirks
from moro_core.model.sharding import without_saved_casts
from moro_core.model.sizes import Streaming

_NO_QUIRKS = Quirks()


class ComputedPrefix:
    """The first tokens of several rows, which have gone through the model once for all of them.

    The rows use copies of its keys, values and loss that are cut off from its graph, and their gradients add up there.
    """

    def __init__(self, length: int, layout: Layout, own: KeysAndValues, loss: Tensor, packer: Packer) -> None:
        """`layout` is the one that it was computed in, which has any shorter prefix before it."""
        self.length, self._packer = length, packer
        self._cuts: list[tuple[Tensor, Tensor]] = []
        self.keys_and_values = [*layout.prefix, {layer: (self._cut(k), self._cut(v)) for layer, (k, v) in own.items()}]
        self.loss = self._cut(loss)  # summed over its own targets

    def followed_by(self, row: Sample) -> "Continuation":
        """Return `row`, which must begin with this prefix, in a form that does not compute the prefix again."""
        return Continuation(row.index, row.ids, row.targets, self)

    def backward(self) -> None:
        """Carry what the rows have added up back through the prefix. Call it once, after the last of them."""
        if used := [(output, copy.grad) for output, copy in self._cuts if copy.grad is not None]:
            self._packer.enter()  # with activation checkpointing, the layers run again
            torch.autograd.backward([output for output, _ in used], [gradient for _, gradient in used])

    def _cut(self, output: Tensor) -> Tensor:
        self._cuts.append((output, copy := output.detach().requires_grad_(output.requires_grad)))
        return copy


@dataclass(frozen=True, eq=False)
class Continuation(Sample):
    """A whole row, whose first tokens have been computed."""

    prefix: ComputedPrefix


class LanguageModel:
    """A causal language model that gives the loss of tokenized rows.

    The rows of one call are either all plain, or all continuations of the same prefix.
    """

    def __init__(
        self,
        module: Any,
        device: torch.device,
        dtype: torch.dtype,
        check_in: Callable[[], None],
        *,
        always_checkpoints: bool = False,
        quirks: Quirks = _NO_QUIRKS,
        streaming: Streaming | None = None,
        is_sharded: bool = False,
    ) -> None:
        """`check_in` is called between layers, and may raise."""
        self.module, self.inner = module, module.get_base_model() if hasattr(module, "peft_config") else module
        self.device, self.dtype, self.check_in = device, dtype, check_in
        self.streaming, always = streaming, always_checkpoints or bool(streaming and streaming.checkpoints)
        self.checkpointing = LayerCheckpointing(self.inner, always=always)
        check_in_after(layers_of(self.inner), check_in)
        self.is_sharded, self._takes_a_mask = is_sharded, not quirks.misreads_masks
        # The fast paths change these.
        self.criterion: OwnLoss | ChunkedLoss = OwnLoss(self.inner, shifts_labels=not quirks.has_unshifted_labels)
        self.packer: Packer | None = None
        self.shares_prefixes = False

    @property
    def has_chunked_loss(self) -> bool:
        """Whether the loss depends on nothing but the last layer's output at the positions that predict a target."""
        return isinstance(self.criterion, ChunkedLoss)

    def trainable(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.module.named_parameters() if weight.requires_grad}

    def use_dropout(self, is_on: bool) -> None:
        """Put the model into training or evaluation mode."""
        if self.inner.training != is_on:
            self.module.train(is_on)

    def losses(self, rows: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """Return some rows' loss with dropout, summed over their target tokens, and each row's part, detached."""
        self.use_dropout(True)
        return self.losses_in_this_mode(rows)

    def losses_in_this_mode(self, rows: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        with self.autocast():
            loss, by_target = self.criterion.summed(self._inputs(rows))
        by_row = _summed_by_row(by_target, rows)
        if prefix := _prefix_of(rows):
            return loss + len(rows) * prefix.loss, by_row + prefix.loss.detach()
        return loss, by_row

    def log_probabilities(self, rows: Sequence[Sample]) -> Tensor:
        """Return the log-probability of each row's target tokens, with a gradient unless that is switched off."""
        if not torch.is_grad_enabled():
            return -self.row_losses(rows)
        self.use_dropout(True)
        with self.autocast():
            return -_summed_by_row(self.criterion.by_target(self._inputs(rows)), rows)

    def row_losses(self, rows: Sequence[Sample]) -> Tensor:
        """Return the cross-entropy of each row, summed over its target tokens, without dropout."""
        sums = self.sums_by_row(rows, losses_of)
        return sums + prefix.loss if (prefix := _prefix_of(rows)) else sums

    @torch.no_grad()
    def sums_by_row(self, rows: Sequence[Sample], score: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return each row's sum of `score(logits, targets)`, over the targets after its prefix, without dropout."""
        self.use_dropout(False)
        with self.autocast():
            scores = torch.cat(list(starmap(score, self.criterion.logits_of_targets(self._inputs(rows)))))
        return _summed_by_row(scores, rows)

    def compute_prefix(self, row: Sample, length: int) -> ComputedPrefix:
        """Run the first `length` tokens of a row, which may itself continue a shorter prefix, in the current mode."""
        assert self.packer and isinstance(self.criterion, ChunkedLoss)
        inputs, keys_and_values = self._inputs([row], end=length), KeysAndValues()
        layout = inputs.arguments["moro_layout"]
        layout.recorded = keys_and_values
        try:
            with self.autocast():
                loss = self.criterion.summed_if_any(inputs)
        finally:
            layout.recorded = None  # the graph holds the layout, and would otherwise hold itself
        if parent := _prefix_of([row]):
            loss = loss + parent.loss
        return ComputedPrefix(length, layout, keys_and_values, loss, self.packer)

    def _inputs(self, rows: Sequence[Sample], end: int | None = None) -> Inputs:
        """Return the inputs, and choose the attention for them. The choice lasts, since layers may run again."""
        if not self.packer or max(map(len, rows)) > self.packer.longest_row:
            if self.packer:
                self.packer.leave()
            return padded_inputs(rows, self.device, with_mask=self._takes_a_mask and not self.has_chunked_loss)
        self.packer.enter()
        prefix = _prefix_of(rows)
        ends = [end or (row.needed_tokens if self.has_chunked_loss else len(row)) for row in rows]
        inputs = self.packer.inputs(rows, prefix.length if prefix else 0, ends, self.device)
        layout = inputs.arguments["moro_layout"]
        if prefix:
            layout.prefix = prefix.keys_and_values
        if self.has_chunked_loss:
            layout.read = inputs.positions
        return inputs

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """Have the model compute in its precision."""
        casts = self.dtype != torch.float32
        # Its cache would keep a second copy of every trained weight, even with activation checkpointing.
        with (
            torch.autocast(self.device.type, self.dtype, enabled=casts, cache_enabled=False),
            without_saved_casts() if casts and self.is_sharded else nullcontext(),
        ):
            yield


def _summed_by_row(by_target: Tensor, rows: Sequence[Sample]) -> Tensor:
    start = prefix.length if (prefix := _prefix_of(rows)) else 0
    return torch.stack([row.sum(0) for row in by_target.split([int(row.targets[start + 1 :].sum()) for row in rows])])


def _prefix_of(rows: Sequence[Sample]) -> ComputedPrefix | None:
    return rows[0].prefix if isinstance(rows[0], Continuation) else None
