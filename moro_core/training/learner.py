"""The trained weights and their optimizer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.checkpoints.tensors import is_finite
from moro_core.config.settings import TrainingSettings
from moro_core.device.budget import MB
from moro_core.training.optimizers import new_optimizer

_LONGEST_ADAM_MOVE = 4  # times the learning rate, whatever the gradient


class Learner(ABC):
    def __init__(self, weights: dict[str, nn.Parameter], scaler: torch.amp.GradScaler, max_grad_norm: float) -> None:
        self.weights, self._scaler, self._max_grad_norm = weights, scaler, max_grad_norm
        self.torn = False  # the weights are no step's: in an update or a restore, or while others are tried out
        self._scaler.scale(next(iter(weights.values())).new_zeros(()))  # a worker may get a gradient before a sample

    @property
    def gradients_mb(self) -> float:
        return sum(weight.nbytes for weight in self.weights.values()) / MB

    @property
    def lazy_state_mb(self) -> float:
        """Of an optimizer that allocates it in its first update."""
        return 0.0

    @property
    def is_finite(self) -> bool:
        return all(map(is_finite, self.weights.values()))

    def longest_move(self, learning_rate: float, gradient_norm: float) -> float:
        """Return the furthest that one update can move any one value."""
        return _LONGEST_ADAM_MOVE * learning_rate

    @contextmanager
    def gradients_set_aside(self) -> Iterator[None]:
        """Keep the gradient safe from whatever runs meanwhile."""
        gradients = [(weight, weight.grad) for weight in self.weights.values()]
        self.discard_gradients()
        try:
            yield
        finally:
            for weight, gradient in gradients:
                weight.grad = gradient

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def discard_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    @property
    def can_scale_down(self) -> bool:
        return self._scaler.get_scale() >= 1 and self._scaler.is_enabled()

    @property
    def scaler_state(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    @scaler_state.setter
    def scaler_state(self, state: dict[str, Any]) -> None:
        if state:
            self._scaler.load_state_dict(state)

    @abstractmethod
    def gradient_norm(self) -> float:
        """Once for each gradient: in fp16 this also adapts the loss scale."""

    @abstractmethod
    def update(self, learning_rate: float, gradient_norm: float) -> None: ...

    @abstractmethod
    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        """Live, not copies."""

    def outline(self) -> Any:
        """What a checkpoint must hold beside the tensors, as JSON."""
        return None

    @abstractmethod
    def restore(self, saved: Iterable[tuple[str, Tensor]], outline: Any) -> None: ...

    def _clip(self, gradient_norm: float) -> None:
        if self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.weights.values(), self._max_grad_norm, torch.tensor(gradient_norm))


class OwnLearner(Learner):
    """With an optimizer of moro's making."""

    def __init__(self, weights: dict[str, nn.Parameter], settings: TrainingSettings, *, scales_loss: bool) -> None:
        scaler = torch.amp.GradScaler(next(iter(weights.values())).device.type, enabled=scales_loss)
        super().__init__(weights, scaler, settings.max_grad_norm)
        self._optimizer = new_optimizer(weights.values(), settings)

    def gradient_norm(self) -> float:
        if not (gradients := self.gradients()):
            return 0.0
        self._scaler.unscale_(self._optimizer.inner)
        self._scaler.update()
        return float(nn.utils.get_total_norm(gradients))

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        self._clip(gradient_norm)
        self.torn = True
        self._optimizer.step(learning_rate)
        self.torn = False

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        tensors = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        for name, weight in self.weights.items() if with_moments else ():
            tensors |= {f"{part}/{name}": tensor for part, tensor in self._optimizer.state_of(weight).items()}
        return tensors

    def restore(self, saved: Iterable[tuple[str, Tensor]], outline: Any) -> None:
        """Optimizer state that was not saved is zero, as it is at the start."""
        self.torn, live = True, self.tensors()
        for name, tensor in saved:
            live.pop(name).copy_(tensor)
        for name, tensor in live.items():
            if name.startswith("weight/"):
                raise KeyError(f"the checkpoint lacks {name}")
            tensor.zero_()
        self.torn = False
