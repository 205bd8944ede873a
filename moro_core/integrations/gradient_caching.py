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

from moro_core.gradients import distance
from moro_core.integrations.model import not_training
from moro_core.model.layers import replaced

Forward = Callable[..., Any]
_PLAIN = (str, int, float, type(None), torch.dtype, torch.device)
_IN_FP32, _IN_16_BITS = 5e-3, 5e-2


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
    """Has models run a few rows at a time, and return what they would for all of them."""

    def __init__(self, ran_out: Callable[[BaseException], bool], warn: Callable[[str], None]) -> None:
        self._ran_out, self._warn, self._checked = ran_out, warn, set[nn.Module]()
        self.has_met_a_balancing_loss = False

    @contextmanager
    def in_parts_of(self, rows: int, models: Sequence[nn.Module], *, is_trusted: bool) -> Iterator[None]:
        """Unless `is_trusted`, each model first has to show that its rows do not depend on each other."""
        if is_trusted:
            self._checked.update(models)
        with ExitStack() as patches:
            for model in models:
                patches.enter_context(replaced(model, forward=partial(self._forward, model, model.forward, rows)))
            yield

    def _forward(self, model: nn.Module, forward: Forward, size: int, /, *arguments: Any, **keywords: Any) -> Any:
        call = ModelCall(arguments, keywords)
        if call.rows <= size:
            return forward(*arguments, **keywords)
        if not call.is_divisible or not all(isinstance(each, (Tensor, *_PLAIN)) for each in call.leaves):
            raise CannotRunInParts("not all of the model's inputs have a row for each sample")
        if model not in self._checked:
            self._require_independent_rows(model, forward, call)
        tensors = (*model.parameters(), *filter(torch.is_tensor, call.leaves))
        run = (
            _with_a_later_graph
            if torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
            else ModelCall.made_with
        )
        starts = range(0, call.rows, size)
        outputs = [run(call, forward, call.part(slice(start, start + size))) for start in starts]
        self.has_met_a_balancing_loss |= getattr(outputs[0], "aux_loss", None) is not None
        return joined(outputs, [min(size, call.rows - start) for start in starts])

    def _require_independent_rows(self, model: nn.Module, forward: Forward, call: ModelCall) -> None:
        self._checked.add(model)
        try:
            with torch.no_grad(), not_training([each for each in model.modules() if each.training]):
                together, *alone = (call.made_with(forward, call.part(slice(*at))) for at in ((2,), (1,), (1, 2)))
        except Exception as error:
            if not self._ran_out(error):
                raise
            self._warn("Two samples do not fit together, so the model is taken to compute each on its own")
            return
        is_coarse = any(each.itemsize < 4 for each in model.parameters()) or torch.is_autocast_enabled(
            next(model.parameters()).device.type
        )
        for whole, of_parts in zip(tree_leaves(together), tree_leaves(joined(alone, [1, 1])), strict=True):
            if _has_rows(whole) and (
                whole.shape != of_parts.shape
                or distance(whole.double(), of_parts.double()) > (_IN_16_BITS if is_coarse else _IN_FP32)
            ):
                raise CannotRunInParts("the model's output for one sample depends on the others")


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
