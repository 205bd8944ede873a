"""The trained weights and their optimizer."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.config.settings import TrainingSettings


class Learner:
    def __init__(self, weights: dict[str, nn.Parameter], settings: TrainingSettings, *, scales_loss: bool) -> None:
        self.weights, self._settings = weights, settings
        self.torn = False  # an update or a restore has begun and not ended
        groups = [
            {"params": [each for each in weights.values() if each.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [each for each in weights.values() if each.ndim <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW([group for group in groups if group["params"]], fused=True)
        self._scaler = torch.amp.GradScaler(next(iter(weights.values())).device.type, enabled=scales_loss)
        # Adam would allocate this in its first update, where running out of memory leaves half a step applied.
        for weight in weights.values():
            self._optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def backward(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()

    def discard_gradients(self) -> None:
        self._optimizer.zero_grad(set_to_none=True)

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def gradient_norm(self) -> float:
        """Once for each gradient: in fp16 this also removes the loss scale, and adapts it."""
        if not (gradients := self.gradients()):
            return 0.0
        self._scaler.unscale_(self._optimizer)
        self._scaler.update()
        return float(nn.utils.get_total_norm(gradients))

    @property
    def can_scale_down(self) -> bool:
        return self._scaler.get_scale() >= 1 and self._scaler.is_enabled()

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        if limit := self._settings.max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.weights.values(), limit, torch.tensor(gradient_norm))
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self.torn = True
        self._optimizer.step()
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
            tensors |= {f"{part}/{name}": tensor for part, tensor in self._optimizer.state[weight].items()}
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
