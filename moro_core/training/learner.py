"""The trained weights and their optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.config.settings import TrainingSettings
from moro_core.device.budget import MB
from moro_core.training.optimizers import new_optimizer


class Learner:
    def __init__(self, weights: dict[str, nn.Parameter], settings: TrainingSettings, *, scales_loss: bool) -> None:
        self.weights, self._settings = weights, settings
        self.torn = False  # an update or a restore has begun and not ended
        self._optimizer = new_optimizer(weights.values(), settings)
        self._scaler = torch.amp.GradScaler(next(iter(weights.values())).device.type, enabled=scales_loss)
        self._scaler.scale(next(iter(weights.values())).new_zeros(()))  # a worker may get a gradient before a sample

    @property
    def gradients_mb(self) -> float:
        return sum(weight.nbytes for weight in self.weights.values()) / MB

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def discard_gradients(self) -> None:
        self._optimizer.inner.zero_grad(set_to_none=True)

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def gradient_norm(self) -> float:
        """Once for each gradient: in fp16 this also removes the loss scale, and adapts it."""
        if not (gradients := self.gradients()):
            return 0.0
        self._scaler.unscale_(self._optimizer.inner)
        self._scaler.update()
        return float(nn.utils.get_total_norm(gradients))

    @property
    def can_scale_down(self) -> bool:
        return self._scaler.get_scale() >= 1 and self._scaler.is_enabled()

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        if limit := self._settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.weights.values(), limit, torch.tensor(gradient_norm))
        self.torn = True
        self._optimizer.step(learning_rate)
        self.torn = False

    @property
    def scaler_state(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    @scaler_state.setter
    def scaler_state(self, state: dict[str, Any]) -> None:
        if state:
            self._scaler.load_state_dict(state)

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        """Live, not copies."""
        tensors = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        for name, weight in self.weights.items() if with_moments else ():
            tensors |= {f"{part}/{name}": tensor for part, tensor in self._optimizer.state_of(weight).items()}
        return tensors

    def restore(self, saved: Iterable[tuple[str, Tensor]]) -> None:
        """Optimizer state that was not saved is zero, as it is at the start."""
        self.torn, live = True, self.tensors()
        for name, tensor in saved:
            live.pop(name).copy_(tensor)
        for name, tensor in live.items():
            if name.startswith("weight/"):
                raise KeyError(f"the checkpoint lacks {name}")
            tensor.zero_()
        self.torn = False
