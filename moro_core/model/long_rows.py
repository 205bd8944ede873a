"""Ways to run a decoder layer on a long row in little memory, with the same gradient.

Each is activation checkpointing, so PyTorch restores the random state and the autocast for every part that runs again.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from moro_core.model.attention import IN_ONE_KERNEL, ROW_BY_ROW, KeysAndValues, Layout
from moro_core.model.inputs import add_bounds
from moro_core.model.layers import replaced

Forward = Callable[..., Any]
TILES, CHUNKS = 8, 32  # at most; what more would save is small beside the layer's input and output
FEWEST_TOKENS = {"cpu": 256, "mps": 256, "cuda": 1024}  # in a tile or a chunk; with fewer, the device would idle
_FEED_FORWARD_NAMES = ("mlp", "feed_forward", "block_sparse_moe")


@dataclass
class LongRows:
    """The forward methods that rungs 1 to 3 give to the layers of one model."""

    config: Any  # of its language model
    offload: Callable[[Tensor], Tensor | None]
    check_in: Callable[[], None]
    fewest_tokens: int
    has_one_kernel: bool  # for variable-length attention

    def offloaded(self, forward: Forward, /, *arguments: Any, **keywords: Any) -> Any:
        """Run a layer with activation checkpointing, and keep its input off the device."""
        if torch.is_grad_enabled():
            arguments, keywords = _without_a_cache((arguments, keywords))
        with self._offloading():
            return _checkpointed(partial(forward, **keywords), *arguments)

    def tiled(self, layer: nn.Module, forward: Forward, /, *arguments: Any, **keywords: Any) -> Any:
        """Run a layer as `offloaded` does, with its feed-forward block in tiles of the sequence."""

        def with_tiles(*arguments: Any, **keywords: Any) -> Any:
            if (block := feed_forward_of(layer)) is None:
                return forward(*arguments, **keywords)
            with replaced(block, forward=partial(self._in_tiles, block.forward)):
                return forward(*arguments, **keywords)

        return self.offloaded(with_tiles, *arguments, **keywords)

    def chunked(self, otherwise: Forward, forward: Forward, hidden: Tensor, /, *others: Any, **keywords: Any) -> Any:
        """Run a layer in chunks of the sequence. To each, the earlier ones are a prefix that has been computed."""
        layout, tokens = keywords.get("moro_layout"), hidden.shape[1]
        rest = others, {name: value for name, value in keywords.items() if name != "moro_layout"}
        rest = _without_a_cache(rest) if torch.is_grad_enabled() else rest
        is_one_whole_row = not layout or (len(layout.lengths) == 1 and not layout.prefix and layout.recorded is None)
        size = tokens_in_a_part(tokens, CHUNKS, self.fewest_tokens)
        if not is_one_whole_row or any(_rules_chunks_out(each, tokens, size) for each in tree_leaves(rest)):
            return otherwise(hidden, *others, **keywords)
        if torch.is_grad_enabled() and not hidden.requires_grad:
            hidden = hidden.detach().requires_grad_()  # or the reentrant form would give the weights no gradient
        layer = _LayerInChunks(forward, rest, tokens, self)
        outputs, prefix, start = [], list[Tensor](), 0
        with self._offloading():
            for chunk in hidden.split(size, dim=1):
                # The reentrant form builds no graph until the backward pass. Those of all chunks would take much RAM.
                output, *own = _checkpointed(partial(layer.run, start), chunk, *prefix, is_reentrant=True)
                outputs.append(output)
                prefix, start = prefix + own, start + chunk.shape[1]
        return _as_returned(torch.cat(outputs, dim=1), layer.values_returned)

    def _in_tiles(self, forward: Forward, hidden: Tensor, /, *others: Any, **keywords: Any) -> Any:
        tokens, outputs, start = hidden.shape[1], [], 0
        for tile in hidden.split(tokens_in_a_part(tokens, TILES, self.fewest_tokens), dim=1):
            own_others, own_keywords = _cut_to(start, tile.shape[1], tokens, (others, keywords))
            output, values_returned = _hidden_of(_checkpointed(partial(forward, **own_keywords), tile, *own_others))
            outputs.append(output)
            start += tile.shape[1]
        return _as_returned(torch.cat(outputs, dim=1), values_returned)

    @contextmanager
    def _offloading(self) -> Iterator[None]:
        """Offload what is saved for the backward pass. A tensor that many chunks save is copied once."""
        copies: dict[int, tuple[Tensor, _Saved]] = {}

        def pack(tensor: Tensor) -> _Saved:
            if id(tensor) not in copies:
                away = self.offload(tensor) if tensor.numel() else None
                copies[id(tensor)] = tensor, _Saved(tensor.detach() if away is None else away, tensor.device)
            return copies[id(tensor)][1]

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.on_its_device):
                yield
        finally:
            copies.clear()  # the graph holds `pack`


@dataclass
class _LayerInChunks:
    """One call of a layer. Keys and values pass between its chunks as plain tensors, which checkpointing can follow."""

    forward: Forward
    rest: Any  # its arguments and keywords, but for the hidden state
    tokens: int
    owner: LongRows
    values_returned: int | None = field(default=None, init=False)
    _attention: nn.Module = field(init=False)  # which the first chunk shows

    def run(self, start: int, chunk: Tensor, *prefix: Tensor) -> tuple[Tensor, ...]:
        """Return the output of a chunk, and then its keys and values. `prefix` has those of all earlier chunks."""
        self.owner.check_in()
        own, length = KeysAndValues(), chunk.shape[1]
        earlier = [{self._attention: pair} for pair in zip(prefix[::2], prefix[1::2], strict=True)]
        layout = Layout([length], start, earlier, recorded=own)

        def into_the_layout(argument: Tensor) -> Tensor | None:
            if not _is_a_mask(argument, self.tokens):
                return argument
            layout.mask = argument[:, :, start : start + length, : start + length]
            return None

        others, keywords = _cut_to(start, length, self.tokens, tree_map_only(Tensor, into_the_layout, self.rest))
        if in_one_kernel := self.owner.has_one_kernel and layout.mask is None and len(chunk) == 1:
            add_bounds(layout, chunk.device)
        with attending_with(IN_ONE_KERNEL if in_one_kernel else ROW_BY_ROW, self.owner.config):
            output, self.values_returned = _hidden_of(self.forward(chunk, *others, **keywords, moro_layout=layout))
        [(self._attention, keys_and_values)] = own.items()
        return output, *keys_and_values


@dataclass
class _Saved:
    values: Tensor
    device: torch.device

    @cached_property
    def on_its_device(self) -> Tensor:
        return self.values.to(self.device, non_blocking=True)


def feed_forward_of(layer: nn.Module) -> nn.Module | None:
    return next((block for name, block in layer.named_children() if name in _FEED_FORWARD_NAMES), None)


def tokens_in_a_part(tokens: int, most_parts: int, fewest_tokens: int) -> int:
    return max(fewest_tokens, math.ceil(tokens / most_parts))


@contextmanager
def attending_with(implementation: str, config: Any) -> Iterator[None]:
    before, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = before


def _checkpointed(forward: Forward, *arguments: Any, is_reentrant: bool = False) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments)
    return checkpoint(forward, *arguments, use_reentrant=is_reentrant)


def _is_a_mask(argument: Any, tokens: int) -> bool:
    return isinstance(argument, Tensor) and argument.ndim == 4 and argument.shape[2:] == (tokens, tokens)


def _rules_chunks_out(argument: Any, tokens: int, size: int) -> bool:
    """Return whether an argument is a cache, needs a gradient, or is a mask that lets a chunk see later ones."""
    if isinstance(argument, Tensor) and argument.requires_grad:
        return True
    if not _is_a_mask(argument, tokens):
        return isinstance(argument, transformers.Cache)
    masked = torch.finfo(argument.dtype).min if argument.is_floating_point() else 0
    return any(argument[:, :, end - size : end, end:].amax() > masked for end in range(size, tokens, size))


def _without_a_cache(arguments: Any) -> Any:
    """Drop the cache for generation, to which a layer that runs again would add its keys twice."""
    return tree_map_only(transformers.Cache, lambda _: None, arguments)


def _cut_to(start: int, length: int, tokens: int, arguments: Any) -> Any:
    """Cut what has a value for each token, such as the rotary embeddings. Most have the tokens after the batch."""

    def cut(argument: Tensor) -> Tensor:
        axis = next((axis for axis in (1, 2, 0) if axis < argument.ndim and argument.shape[axis] == tokens), None)
        return argument if axis is None else argument.narrow(axis, start, length)

    return tree_map_only(Tensor, cut, arguments)


def _hidden_of(output: Any) -> tuple[Tensor, int | None]:
    """Return the hidden state in a module's output, and the length of that output if it is a tuple."""
    return (output, None) if isinstance(output, Tensor) else (output[0], len(output))


def _as_returned(hidden: Tensor, values_returned: int | None) -> Any:
    """Return a hidden state in the form of its module's output, without such extras as the attention weights."""
    return hidden if values_returned is None else (hidden, *[None] * (values_returned - 1))
