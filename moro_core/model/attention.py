"""Attention for packed rows: each attends to itself, and to the prefix that all of them follow.

A prefix is a beginning that rows share, or the earlier chunks of one long row.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.util import find_spec
from itertools import zip_longest
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from transformers.integrations.sdpa_attention import sdpa_attention_forward

ROW_BY_ROW, IN_ONE_KERNEL = "moro_row_by_row", "moro_variable_length"
KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]  # by attention layer
_FIRST_WITH_FLASH, _WIDEST_FLASH_HEAD = (8, 0), 256
_CPU_FLASH_TAKES_GROUPED_HEADS = torch.__version__ >= "2.9"
_LONGEST_MASKED_ROW = 512


@dataclass
class Layout:
    """How rows lie in a model's input. It reaches each attention layer as the keyword argument `moro_layout`."""

    lengths: list[int]  # of the rows, without the prefix
    prefix_length: int = 0
    prefix: Sequence[KeysAndValues] = ()  # its parts, in order
    recorded: KeysAndValues | None = None  # gets each layer's for these tokens, if they are part of a later prefix
    read: Tensor | None = None  # the only positions whose output is needed, if that is known
    mask: Tensor | None = None  # for one row, if the model has made its own
    # Without a prefix: how many of the first tokens of the row before it each row begins with, and attends to.
    borrowed: Sequence[int] = ()
    causal_masks: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # by shape; all layers use the same
    # For the variable-length kernel: where each row's queries and keys begin, and the prefix repeated before each row.
    query_bounds: Tensor | None = None
    key_bounds: Tensor | None = None
    key_order: Tensor | None = None


def why_no_variable_length_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """Return why all rows cannot attend in one kernel on a CUDA device, or None if they can."""
    if not {"scale", "window_size"} <= _variable_length_options():
        return "the kernel for that needs PyTorch 2.11"
    if not _has_flash_attention(device, dtype):
        return "the kernel for that needs half precision, and an Ampere card or a later one"
    return None


def keep_sdpa_off_its_quadratic_kernel() -> None:
    """Have transformers' own attention repeat grouped heads wherever no lean kernel takes them."""
    transformers.AttentionInterface.register("sdpa", _sdpa)


def _sdpa(layer: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    if getattr(layer, "num_key_value_groups", 1) > 1 and not _takes_grouped_heads(value, attention_mask):
        key, value = _ungrouped(query, key, value)
        layer = SimpleNamespace(is_causal=getattr(layer, "is_causal", True))
    return sdpa_attention_forward(layer, query, key, value, attention_mask, **options)


def _takes_grouped_heads(value: Tensor, mask: Tensor | None) -> bool:
    """Return whether SDPA takes grouped heads here without holding a matrix of tokens x tokens."""
    if value.is_cpu:
        return _CPU_FLASH_TAKES_GROUPED_HEADS
    if not value.is_cuda:
        return mask is None
    return mask is None and value.shape[-1] <= _WIDEST_FLASH_HEAD and _has_flash_attention(value.device, value.dtype)


def _ungrouped(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    groups = query.shape[1] // key.shape[1]
    return key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)


def _attend(
    kernel: Callable[..., Tensor],
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    moro_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take tensors of batch x heads x tokens x width, and return one of batch x tokens x heads x width."""
    if attention_mask is not None or options.get("position_bias") is not None:
        raise ValueError("this model makes a mask of its own")  # which may hide nothing on the probe's short rows
    if moro_layout is None:
        raise ValueError("this model does not pass keyword arguments on to its attention")
    layout, key = moro_layout, key.to(value.dtype)
    if layout.recorded is not None:
        layout.recorded[layer] = key, value
    if layout.prefix:
        parts = [*(part[layer] for part in layout.prefix), (key, value)]
        key, value = (torch.cat(each, dim=2) for each in zip(*parts, strict=True))
    attend = partial(kernel, layout, options)
    # Each row gets a copy of the prefix. Copies that outweigh the rows are made again in the backward pass.
    if (len(layout.lengths) - 1) * layout.prefix_length > sum(layout.lengths) and torch.is_grad_enabled():
        has_dropout = bool(options.get("dropout"))
        return checkpoint(attend, query, key, value, use_reentrant=False, preserve_rng_state=has_dropout), None
    return attend(query, key, value), None


def _row_by_row(layout: Layout, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if len(layout.lengths) == 1:
        return _attend_from_the_end(layout, options, query, key, value).contiguous()
    keys, values = (_rows_after_the_prefix(each, layout) for each in (key, value))
    rows = zip(query.split(layout.lengths, dim=2), keys, values, strict=True)
    return torch.cat([_attend_from_the_end(layout, options, *row) for row in rows], dim=1)


def _rows_after_the_prefix(packed: Tensor, layout: Layout) -> list[Tensor]:
    prefix, *rows = packed.split([layout.prefix_length, *layout.lengths], dim=2)
    for place, tokens in enumerate(layout.borrowed):
        if tokens:
            rows[place] = torch.cat([rows[place - 1][:, :, :tokens], rows[place]], dim=2)
    return [torch.cat([prefix, row], dim=2) for row in rows] if layout.prefix else rows


def _attend_from_the_end(layout: Layout, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend causally with queries for only the last of the tokens. SDPA's causal flag takes them for the first."""
    queries, keys, mask = query.shape[2], key.shape[2], layout.mask
    # A mask takes queries x keys in time, and on a GPU in memory. Padding the queries takes the time of the whole row,
    # and no memory. That is keys x keys / 2, or twice as much for a short row on a CPU.
    is_short, is_a_small_part = queries <= _LONGEST_MASKED_ROW, 2 * queries < keys
    is_reversed = mask is None and query.is_cpu and queries < keys and (is_short or is_a_small_part)
    if is_reversed:
        query, mask = query.flip(2), _causal_mask_for_reversed_queries(queries, keys, value)
    elif mask is None and is_short and is_a_small_part:
        if (shape := (queries, keys)) not in layout.causal_masks:
            layout.causal_masks[shape] = value.new_full(shape, -torch.inf).triu_(keys - queries + 1)
        mask = layout.causal_masks[shape]
    elif mask is None and queries < keys:
        query = pad(query, (0, 0, keys - queries, 0))
    if key.shape[1] != query.shape[1] and not _takes_grouped_heads(value, mask):
        key, value = _ungrouped(query, key, value)
    attended = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, options.get("dropout", 0.0),
        is_causal=mask is None, scale=options.get("scaling"), enable_gqa=key.shape[1] != query.shape[1],
    ).transpose(1, 2)  # fmt: skip
    if is_reversed:
        return attended.flip(1)
    return attended[:, -queries:] if attended.shape[1] > queries else attended


def _causal_mask_for_reversed_queries(queries: int, keys: int, like: Tensor) -> Tensor:
    """Return a mask that takes no memory: with the last query first, each row is the one above it shifted by one."""
    line = like.new_zeros(keys + queries - 1)
    line[keys:] = -torch.inf
    return line.as_strided((queries, keys), (1, 1))


def _in_one_kernel(layout: Layout, options: dict[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Flash attention aligns a row's queries with the end of its keys, as a prefix needs."""
    from torch.nn.attention import varlen

    if options.get("dropout"):  # which the kernel lacks
        return _row_by_row(layout, options, query, key, value)
    query, key, value = (each.squeeze(0).transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if layout.key_order is not None:
        key, value = (_Repeat.apply(each, layout.key_order) for each in (key, value))  # type: ignore[no-untyped-call]
    arguments = {"scale": options.get("scaling"), "window_size": (-1, 0)}
    if "enable_gqa" in _variable_length_options():  # PyTorch 2.11 takes grouped heads without being told
        arguments["enable_gqa"] = query.shape[1] != key.shape[1]
    longest, kernel = max(layout.lengths), varlen.varlen_attn
    most_keys = layout.prefix_length + max(map(sum, zip_longest(layout.lengths, layout.borrowed, fillvalue=0)))
    bounds: Any = layout.query_bounds, layout.key_bounds, longest, most_keys
    attended: Any = kernel(query, key, value, *bounds, **arguments)  # type: ignore[arg-type]
    return attended.unsqueeze(0)  # type: ignore[no-any-return]


class _Repeat(torch.autograd.Function):
    """Selects rows, some of them many times, and sums their gradients in fp32, where small terms are not lost."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor) -> Tensor:
        context.order, context.shape = order, rows.shape
        return rows.index_select(0, order)

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor, None]:
        sums = upstream[0].new_zeros(context.shape, dtype=torch.float32)
        return sums.index_add_(0, context.order, upstream[0].float()).to(upstream[0].dtype), None


@cache
def _variable_length_options() -> frozenset[str]:
    if not find_spec("torch.nn.attention.varlen"):
        return frozenset()
    from torch.nn.attention import varlen

    return frozenset(inspect.signature(varlen.varlen_attn).parameters)


def _has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and torch.cuda.get_device_capability(device) >= _FIRST_WITH_FLASH


transformers.AttentionInterface.register(ROW_BY_ROW, partial(_attend, _row_by_row))
transformers.AttentionInterface.register(IN_ONE_KERNEL, partial(_attend, _in_one_kernel))
