"""Splitting a batch whose loss couples its samples, as DPO's, KTO's and a contrastive loss do.

The loss runs once, on the whole batch. Only the model runs in parts: first without a graph, and in the backward pass
again, each part with its slice of the gradient and its own random state. That is gradient caching (Gao et al., 2021).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten
from torch.utils.checkpoint import checkpoint

from moro_core.model.layers import replaced

Forward = Callable[..., Any]
_PLAIN = (str, int, float, type(None), torch.dtype, torch.device)


class CannotRunInParts(Exception):
    """Why a call of a model has to run whole."""


class _OfTheWholeBatch:
    """Stands in for an output that has no rows, such as a model's own mean loss. Any use of it raises an error."""


class ModelCall:
    """The arguments of a call whose tensors all have one row for each sequence."""

    def __init__(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.leaves, self._structure = tree_flatten((arguments, keywords))
        with_rows = [each for each in self.leaves if _has_rows(each)]
        self.rows = len(with_rows[0]) if with_rows else 0
        self.length: int = with_rows[0][:1].numel() if with_rows else 0
        self.is_divisible = all(len(each) == self.rows for each in with_rows)

    def part(self, rows: slice) -> list[Any]:
        """Return the leaves of the same call on some of its rows."""
        if rows == slice(0, self.rows):  # also if it is not divisible
            return self.leaves
        return [each[rows] if _has_rows(each) else each for each in self.leaves]

    def made_with(self, function: Forward, leaves: Sequence[Any]) -> Any:
        arguments, keywords = tree_unflatten(leaves, self._structure)
        return function(*arguments, **keywords)


def joined(outputs: Sequence[Any], rows: Sequence[int]) -> Any:
    """Return the output of a whole call, given those of its parts and their numbers of rows."""
    leaves, structure = tree_flatten(outputs[0])
    whole: list[Any] = []
    for of_the_parts in zip(leaves, *map(tree_leaves, outputs[1:]), strict=True):
        first, *others = of_the_parts
        if _has_rows(first):
            if len(first) % rows[0] or any(each.shape[1:] != first.shape[1:] for each in others):
                raise CannotRunInParts("not all of the model's outputs have a row for each sample")
            whole.append(torch.cat(of_the_parts))
        elif isinstance(first, Tensor) and first is getattr(outputs[0], "aux_loss", None):
            whole.append(torch.stack(of_the_parts).dot(of_the_parts[0].new_tensor(rows)) / sum(rows))
        else:
            whole.append(None if first is None else _OfTheWholeBatch())
    return tree_unflatten(whole, structure)


class GradientCaching:
    """Has models run `rows` rows at a time, and return what they would for all of them."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.was_used = self.has_met_a_balancing_loss = False

    @contextmanager
    def on(self, models: Sequence[nn.Module]) -> Iterator[None]:
        with ExitStack() as patches:
            for model in models:
                patches.enter_context(replaced(model, forward=partial(self._forward, model, model.forward)))
            yield

    def _forward(self, model: nn.Module, forward: Forward, /, *arguments: Any, **keywords: Any) -> Any:
        call, size = ModelCall(arguments, keywords), self._rows
        if not (call.rows and call.is_divisible and all(isinstance(each, (Tensor, *_PLAIN)) for each in call.leaves)):
            raise CannotRunInParts("not all of the model's inputs have a row for each sample")
        self.was_used, tensors = True, (*model.parameters(), *filter(torch.is_tensor, call.leaves))
        needs_a_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        run, starts = _with_a_later_graph if needs_a_graph else ModelCall.made_with, range(0, call.rows, size)
        outputs = [run(call, forward, call.part(slice(start, start + size))) for start in starts]
        self.has_met_a_balancing_loss |= getattr(outputs[0], "aux_loss", None) is not None
        return joined(outputs, [min(size, call.rows - start) for start in starts])


def _with_a_later_graph(call: ModelCall, forward: Forward, leaves: Sequence[Any]) -> Any:
    """Make a call that keeps only its inputs and outputs. The reentrant form builds no graph until it is needed."""
    structures = []

    def flat(_anchor: Tensor, *given: Any) -> tuple[Any, ...]:
        outputs, structure = tree_flatten(call.made_with(forward, given))
        structures.append(structure)
        # A cache of keys and values would outlive its part.
        return tuple(each if isinstance(each, (Tensor, *_PLAIN)) else _OfTheWholeBatch() for each in outputs)

    anchor = torch.empty(0, requires_grad=True)  # or the weights would get no gradient, since token ids take none
    return tree_unflatten(checkpoint(flat, anchor, *leaves, use_reentrant=True), structures[0])


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0
