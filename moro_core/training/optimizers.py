"""AdamW in 32 or 8 bits, with its state allocated up front.

Adam would allocate the state in its first update, where running out of memory leaves half a step applied.
"""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.config.settings import TrainingSettings
from moro_core.model import quantization

_CONSTANT_TABLES = ("qmap1", "qmap2")


def new_optimizer(weights: Collection[nn.Parameter], settings: TrainingSettings) -> "AdamW":
    groups: list[dict[str, Any]] = [
        {"params": [each for each in weights if each.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [each for each in weights if each.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if settings.optimizer == "adamw_torch":
        return AdamW(groups)
    return AdamW8bit(groups, paged=settings.optimizer == "paged_adamw_8bit")


class AdamW:
    def __init__(self, groups: list[dict[str, Any]]) -> None:
        self.inner: Any = torch.optim.AdamW(groups, fused=True)
        for weight in (weight for group in groups for weight in group["params"]):
            self.inner.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    def step(self, learning_rate: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = learning_rate
        self.inner.step()

    def state_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        """Live tensors, all zero at the start. Writing to them restores the optimizer."""
        return dict(self.inner.state[weight])


class AdamW8bit(AdamW):
    def __init__(self, groups: list[dict[str, Any]], *, paged: bool) -> None:
        quantization.import_bitsandbytes()
        from bitsandbytes import optim

        self.inner = (optim.PagedAdamW8bit if paged else optim.AdamW8bit)(groups)
        self._steps: dict[nn.Parameter, Tensor] = {}  # bitsandbytes counts in plain integers
        for group_number, group in enumerate(self.inner.param_groups):
            for number, weight in enumerate(group["params"]):
                self.inner.init_state(group, weight, group_number, number)
                self._steps[weight] = torch.zeros((), dtype=torch.int64)

    def step(self, learning_rate: float) -> None:
        for weight, steps in self._steps.items():
            self.inner.state[weight]["step"] = int(steps)
        super().step(learning_rate)
        for weight, steps in self._steps.items():
            steps.fill_(self.inner.state[weight]["step"])

    def state_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        changing = {name: each for name, each in self.inner.state[weight].items() if name not in _CONSTANT_TABLES}
        return changing | {"step": self._steps[weight]}
