"""The loss of the target tokens: summed for training, and one by one for evaluation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moro_core.device.budget import MB
from moro_core.model.inputs import IGNORED, Inputs
from moro_core.model.layers import replaced

CrossEntropy = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Takes logits, which it may overwrite, and targets. Returns each target's loss, and the gradient of their sum."""

_LOGITS_PER_CHUNK = {"cpu": 2**23, "cuda": 2**26, "mps": 2**25}
_DEPTH_OF_A_LOSS = 4  # in operations, from the softmax on


def positions_per_chunk(vocabulary: int, device_type: str) -> int:
    return max(1, _LOGITS_PER_CHUNK[device_type] // vocabulary)


def logits_mb(device_type: str) -> float:
    """Return about what one chunk of the loss takes."""
    return 2 * 4 * _LOGITS_PER_CHUNK[device_type] / MB


def cross_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """A `CrossEntropy` whose logits turn into their own gradient, where PyTorch's loss would hold three copies."""
    losses, values, sums = _losses_and_softmax(logits, targets)
    values.div_(sums)[torch.arange(len(targets), device=targets.device), targets] -= 1
    return losses, values.to(logits.dtype)


def losses_of(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's cross-entropy. This overwrites `logits`."""
    return _losses_and_softmax(logits, targets)[0]


@dataclass(frozen=True)
class OwnLoss:
    """The loss as the model computes it, with logits for every position."""

    model: Any
    shifts_labels: bool = True  # if it does not, only its logits are used

    def summed(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the summed loss, and without a gradient each target's cross-entropy."""
        if not self.shifts_labels:
            losses = self.by_target(inputs)
            return losses.sum(), losses.detach()
        labels = torch.full_like(inputs.arguments["input_ids"], IGNORED)
        labels.view(-1)[inputs.positions + 1] = inputs.targets
        output = self.model(**inputs.arguments, labels=labels)
        if (log_probabilities := _kept_for_the_backward_pass(output.loss, output.logits.numel())) is not None:
            losses = -log_probabilities.flatten(0, -2)[inputs.positions, inputs.targets].float()
        else:
            losses = torch.cat(list(starmap(losses_of, _at_the_targets(output.logits.detach(), inputs))))
        return output.loss.float() * len(inputs.targets), losses

    def by_target(self, inputs: Inputs) -> Tensor:
        """Return each target's cross-entropy with a gradient, and without any term that the model would add."""
        return _plain_losses(self.model(**inputs.arguments).logits.flatten(0, 1)[inputs.positions], inputs.targets)

    def logits_of_targets(self, inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits that predict a target, with those targets, a chunk at a time."""
        yield from _at_the_targets(self.model(**inputs.arguments).logits, inputs)


@dataclass(frozen=True)
class ChunkedLoss:
    """Plain cross-entropy, with logits only for the targets and for `chunk_size` of them at a time."""

    model: Any
    chunk_size: int
    kernel: CrossEntropy
    between_chunks: Callable[[], None]

    def summed(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the summed loss and each target's. A chunk's gradient is taken at once, so its logits can go."""
        head, hidden = self.model.get_output_embeddings(), self._hidden_states(inputs)
        weights = [weight for weight in head.parameters() if weight.requires_grad]
        total = torch.zeros((), device=hidden.device)
        hidden_gradients, by_target = list[Tensor](), list[Tensor]()
        weight_gradients = [torch.zeros_like(weight) for weight in weights]
        for chunk, targets in self._chunks(hidden.detach(), inputs):
            losses, gradients = self._loss_of_a_chunk(head, chunk.requires_grad_(), targets, weights)
            hidden_gradients.append(gradients.pop(0))
            for summed in weight_gradients:
                summed += gradients.pop(0)  # as large as the head, so not kept beside the next chunk's
            total += losses.sum()
            by_target.append(losses)
            self.between_chunks()
        gradients = [torch.cat(hidden_gradients), *weight_gradients]
        tied: Tensor = _KnownGradients.apply(total, gradients, hidden, *weights)  # type: ignore[no-untyped-call]
        return tied, torch.cat(by_target)

    def by_target(self, inputs: Inputs) -> Tensor:
        """Return each target's loss with a gradient, for a loss that weighs the targets only once it has seen all."""
        head, hidden = self.model.get_output_embeddings(), self._hidden_states(inputs)
        by_target, gradients = list[Tensor](), list[Tensor]()
        if any(weight.requires_grad for weight in head.parameters()):  # its gradient needs those weights

            def again_when_they_are_known(chunk: Tensor, targets: Tensor) -> Tensor:
                self.between_chunks()
                return _plain_losses(head(chunk), targets)

            chunks = self._chunks(hidden, inputs)
            return torch.cat([checkpoint(again_when_they_are_known, *each, use_reentrant=False) for each in chunks])
        for chunk, targets in self._chunks(hidden.detach(), inputs):
            losses, [gradient] = self._loss_of_a_chunk(head, chunk.requires_grad_(), targets, [])
            by_target.append(losses)
            gradients.append(gradient)
            self.between_chunks()
        return cast("Tensor", _KnownGradients.apply(torch.cat(by_target), [torch.cat(gradients)], hidden))  # type: ignore[no-untyped-call]

    def summed_if_any(self, inputs: Inputs) -> Tensor:
        """Run the model, and return the summed loss. Without a target, or in evaluation, prepare no gradient."""
        if len(inputs.targets) and torch.is_grad_enabled():
            return self.summed(inputs)[0]
        return torch.cat(list(starmap(losses_of, self.logits_of_targets(inputs)))).sum()

    def logits_of_targets(self, inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the logits that predict a target, with those targets, a chunk at a time and without a gradient."""
        head = torch.no_grad()(self.model.get_output_embeddings().__call__)
        for chunk, targets in self._chunks(self._hidden_states(inputs).detach(), inputs):
            yield head(chunk), targets
            self.between_chunks()

    def _hidden_states(self, inputs: Inputs) -> Tensor:
        # Through the whole model's call, whose hooks gather the head if that is sharded.
        with replaced(self.model, forward=self.model.base_model.__call__):
            hidden: Tensor = self.model(**inputs.arguments).last_hidden_state
        return hidden.flatten(0, 1).index_select(0, inputs.positions)

    def _chunks(self, hidden: Tensor, inputs: Inputs) -> list[tuple[Tensor, Tensor]]:
        return list(zip(hidden.split(self.chunk_size), inputs.targets.split(self.chunk_size), strict=True))

    def _loss_of_a_chunk(
        self, head: Any, hidden: Tensor, targets: Tensor, weights: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each target's loss, and the gradients of their sum for `hidden` and `weights`."""
        logits = head(hidden)
        losses, of_logits = self.kernel(logits.detach(), targets)
        return losses, list(torch.autograd.grad(logits, [hidden, *weights], of_logits))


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


def _kept_for_the_backward_pass(loss: Tensor, size: int) -> Tensor | None:
    """Return the log-probabilities of all positions, if a loss's graph holds them. Making them again costs up to 3%."""
    nodes: list[Any] = [loss.grad_fn]
    for _ in range(_DEPTH_OF_A_LOSS):
        nodes = [earlier for node in nodes if node for earlier, _ in node.next_functions]
        for node in nodes:
            if node and node.name() == "LogSoftmaxBackward0" and (saved := node._saved_result).numel() == size:
                return cast("Tensor", saved.detach())
    return None


def _at_the_targets(logits: Tensor, inputs: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield copies of the logits that predict a target, with those targets, a chunk at a time."""
    logits, size = logits.flatten(0, 1), positions_per_chunk(logits.shape[-1], logits.device.type)
    for positions, targets in zip(inputs.positions.split(size), inputs.targets.split(size), strict=True):
        yield logits[positions], targets


def _plain_losses(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def _losses_and_softmax(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target's loss, and the numerators and denominators of the softmax. This overwrites `logits`."""
    values = logits.float()
    chosen = values.sub_(values.amax(-1, keepdim=True)).gather(1, targets[:, None])
    sums = values.exp_().sum(-1, keepdim=True)
    return (sums.log() - chosen)[:, 0], values, sums


class _KnownGradients(torch.autograd.Function):
    """Ties a value to `inputs`, given its gradient with respect to each. A vector has one row of that each."""

    @staticmethod
    def forward(context: Any, value: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        context.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(context: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return None, None, *(gradient.mul_(upstream[0].unsqueeze(-1)) for gradient in gradients)
