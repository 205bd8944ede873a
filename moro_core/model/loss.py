"""The loss of the target tokens: summed for training, and one by one for evaluation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moro_core.model.inputs import IGNORED

_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26, "mps": 2**25}


def positions_per_chunk(vocabulary: int, device_type: str) -> int:
    return max(1, _LOGITS_PER_CHUNK[device_type] // vocabulary)


def own_loss(model: Any, ids: Tensor, others: dict[str, Any], labels: Tensor) -> Tensor:
    """Return the summed loss as the model computes it, with logits for every position."""
    mean: Tensor = model(input_ids=ids, labels=labels, use_cache=False, **others).loss
    return mean.float() * (labels[:, 1:] != IGNORED).sum()


def own_token_losses(model: Any, ids: Tensor, others: dict[str, Any], positions: Tensor) -> Tensor:
    """Return the cross-entropy of the targets at `positions` of the flattened `ids`, from the model's own logits."""
    logits = model(input_ids=ids, use_cache=False, **others).logits.flatten(0, 1)
    chunks = positions.split(positions_per_chunk(logits.shape[-1], ids.device.type))
    return torch.cat([_cross_entropy(logits[chunk - 1], ids.flatten()[chunk])[0] for chunk in chunks])


def chunked_token_losses(
    model: Any, ids: Tensor, others: dict[str, Any], positions: Tensor, rows: int, between_chunks: Callable[[], None]
) -> Tensor:
    """Return the same as `own_token_losses`, with logits for only `rows` targets at a time."""
    head = model.get_output_embeddings()
    hidden, losses = _hidden_states(model, ids, **others).flatten(0, 1), []
    for chunk in positions.split(rows):
        losses.append(_cross_entropy(head(hidden[chunk - 1]), ids.flatten()[chunk])[0])
        between_chunks()
    return torch.cat(losses)


def chunked_loss(
    model: Any, ids: Tensor, others: dict[str, Any], positions: Tensor, rows: int, between_chunks: Callable[[], None]
) -> Tensor:
    """Return the summed loss, with logits only for the targets and for `rows` of them at a time.

    The targets are at `positions` of the flattened `ids`. Each chunk's gradient is taken at once, so that its logits
    need not be kept.
    """
    head = model.get_output_embeddings()
    hidden, targets = _hidden_states(model, ids, **others).flatten(0, 1)[positions - 1], ids.flatten()[positions]
    weights = [weight for weight in head.parameters() if weight.requires_grad]

    total = torch.zeros((), device=ids.device)
    hidden_gradients: list[Tensor] = []
    weight_gradients = [torch.zeros_like(weight) for weight in weights]
    for chunk, chunk_targets in zip(hidden.detach().split(rows), targets.split(rows), strict=True):
        loss, gradients = _loss_of_a_chunk(head, chunk.requires_grad_(), chunk_targets, weights)
        hidden_gradients.append(gradients.pop(0))
        for summed in weight_gradients:
            summed += gradients.pop(0)  # as large as the head, so not kept beside the next chunk's
        total += loss
        between_chunks()
    gradients = [torch.cat(hidden_gradients), *weight_gradients]
    tied: Tensor = _KnownGradients.apply(total, gradients, hidden, *weights)  # type: ignore[no-untyped-call]
    return tied


def _loss_of_a_chunk(head: Any, hidden: Tensor, targets: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Return the summed cross-entropy, and its gradients for `hidden` and `weights`.

    The logits turn into their own gradient in place, where PyTorch's loss would hold three copies.
    """
    logits = head(hidden)
    losses, values, sums = _cross_entropy(logits, targets)
    values.div_(sums)[torch.arange(len(targets), device=targets.device), targets] -= 1
    return losses.sum(), list(torch.autograd.grad(logits, [hidden, *weights], values.to(logits.dtype)))


def _cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's loss, and the numerators and denominators of the softmax. This overwrites `logits`."""
    values = logits.detach().float()
    chosen = values.sub_(values.amax(-1, keepdim=True)).gather(1, targets[:, None])
    sums = values.exp_().sum(-1, keepdim=True)
    return (sums.log() - chosen)[:, 0], values, sums


@torch.no_grad()
def has_a_plain_loss(model: Any, device: torch.device) -> bool:
    """Return whether a model's loss is plain cross-entropy, with no cap or scale on the logits and no added term.

    A probe may not reach the cap, so this asks whether the head's very output comes out as the logits.
    """
    from_the_head: list[Tensor] = []

    def note(_head: Any, _inputs: Any, logits: Tensor) -> Tensor:
        from_the_head.append(logits.float())
        return from_the_head[-1]

    if (head := model.get_output_embeddings()) is None:
        return False
    with head.register_forward_hook(note):
        own = model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=device), use_cache=False)
    return any(own.logits is each for each in from_the_head) and getattr(own, "aux_loss", None) is None


def _hidden_states(model: Any, ids: Tensor, **others: Any) -> Tensor:
    hidden: Tensor = model.base_model(input_ids=ids, use_cache=False, **others).last_hidden_state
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
