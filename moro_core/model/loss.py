"""The summed loss of the target tokens."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

IGNORED = -100
_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26, "mps": 2**25}


def positions_per_chunk(vocabulary: int, device_type: str) -> int:
    return max(1, _LOGITS_PER_CHUNK[device_type] // vocabulary)


def own_loss(model: Any, ids: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
    """As the model computes it, with logits for every position."""
    mean: Tensor = model(input_ids=ids, labels=labels, attention_mask=mask, use_cache=False).loss
    return mean.float() * (labels[:, 1:] != IGNORED).sum()


def chunked_loss(model: Any, ids: Tensor, positions: Tensor, rows: int, between_chunks: Callable[[], None]) -> Tensor:
    """With logits only for the targets, which are at `positions` of the flattened `ids`, and for `rows` of them at a
    time. Each chunk's gradient is taken at once, so that its logits need not be kept. Rows are padded on the right,
    where a causal model needs no mask."""
    head = model.get_output_embeddings()
    hidden, targets = _hidden_states(model, ids).flatten(0, 1)[positions - 1], ids.flatten()[positions]
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    learning = torch.is_grad_enabled()

    total = torch.zeros((), device=ids.device)
    hidden_gradients: list[Tensor] = []
    weight_gradients = [torch.zeros_like(weight) for weight in weights if learning]
    for chunk, chunk_targets in zip(hidden.detach().split(rows), targets.split(rows), strict=True):
        loss = cross_entropy(head(chunk.requires_grad_(learning)).float(), chunk_targets, reduction="sum")
        if learning:
            of_hidden, *of_weights = torch.autograd.grad(loss, [chunk, *weights])
            hidden_gradients.append(of_hidden)
            for summed in weight_gradients:
                summed += of_weights.pop(0)  # as large as the head, so not kept beside the next chunk's
        total += loss.detach()
        between_chunks()
    if learning:
        gradients = [torch.cat(hidden_gradients), *weight_gradients]
        total = _KnownGradients.apply(total, gradients, hidden, *weights)  # type: ignore[no-untyped-call]
    return total


@torch.no_grad()
def chunking_is_exact(model: Any, ids: Tensor) -> bool:
    """False for a model that caps or scales its logits, or adds a term to its loss."""
    own = model(input_ids=ids, labels=ids, use_cache=False)
    try:
        logits = model.get_output_embeddings()(_hidden_states(model, ids)).float()
    except (AttributeError, TypeError, IndexError):  # not built as a decoder and a head
        return False
    if not torch.equal(logits, own.logits.float()):
        return False
    return torch.allclose(cross_entropy(logits[0, :-1], ids[0, 1:]), own.loss.float(), rtol=1e-6, atol=0)


def _hidden_states(model: Any, ids: Tensor) -> Tensor:
    hidden: Tensor = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    return hidden


class _KnownGradients(torch.autograd.Function):
    """Ties a value to `inputs`, given its gradient with respect to each."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, *(gradient.mul_(upstream[0]) for gradient in gradients)
