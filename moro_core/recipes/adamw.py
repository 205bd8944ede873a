"""The `TrainState` of the built-in recipes: AdamW, with moments in fp32 or in 8 bits."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.config.settings import TrainingSettings
from moro_core.engine.state import TrainState
from moro_core.model.embeddings import learning_rate_factor
from moro_core.model.quantization import import_bitsandbytes

_CONSTANT_TABLES = ("qmap1", "qmap2")  # in the state of bitsandbytes' optimizers


class AdamWState(TrainState):
    """A `TrainState` with AdamW, whose moments are allocated at once.

    Adam would allocate them in its first update, where running out of memory leaves half a step applied.
    """

    def __init__(self, weights: dict[str, nn.Parameter], settings: TrainingSettings, *, scales_loss: bool) -> None:
        scaler = torch.amp.GradScaler(next(iter(weights.values())).device.type, enabled=scales_loss)
        super().__init__(weights, scaler, settings.max_grad_norm)
        alike = defaultdict[tuple[float, float], list[nn.Parameter]](list)
        for name, weight in weights.items():
            decay = settings.weight_decay if weight.ndim > 1 else 0.0
            alike[decay, learning_rate_factor(name, weight)].append(weight)
        groups = [{"params": each, "weight_decay": decay, "factor": factor} for (decay, factor), each in alike.items()]
        self._optimizer = self._new_optimizer(groups, settings)

    def gradient_norm(self) -> float:
        if not (gradients := self.gradients()):
            return 0.0
        self._scaler.unscale_(self._optimizer)
        self._scaler.update()
        return float(nn.utils.get_total_norm(gradients))

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        self._clip(gradient_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        self.mark_dirty()
        self._step()
        self.mark_clean()

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        tensors = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        if with_moments:
            for name, weight in self.weights.items():
                tensors |= {f"{part}/{name}": tensor for part, tensor in self._moments_of(weight).items()}
        return tensors

    def _load_tensors(self, tensors: Iterable[tuple[str, Tensor]], outline: Any) -> None:
        """Copy saved tensors into the live ones. Moments that were not saved are zero, as they are at the start."""
        live = self.tensors()
        for name, tensor in tensors:
            live.pop(name).copy_(tensor)
        for name, tensor in live.items():
            if name.startswith("weight/"):
                raise KeyError(f"the checkpoint lacks {name}")
            tensor.zero_()

    def _new_optimizer(self, groups: list[dict[str, Any]], settings: TrainingSettings) -> Any:
        optimizer = torch.optim.AdamW(groups, fused=True)
        for weight in self.weights.values():
            optimizer.state[weight] = {
                "step": torch.zeros((), device=weight.device),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }
        return optimizer

    def _step(self) -> None:
        self._optimizer.step()

    def _moments_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        return dict(self._optimizer.state[weight])


class AdamW8bitState(AdamWState):
    """An `AdamWState` with the 8-bit moments of bitsandbytes, whose step counts are kept as tensors to be saved."""

    def _new_optimizer(self, groups: list[dict[str, Any]], settings: TrainingSettings) -> Any:
        import_bitsandbytes()
        from bitsandbytes import optim

        optimizer = (optim.PagedAdamW8bit if settings.optimizer == "paged_adamw_8bit" else optim.AdamW8bit)(groups)
        for group_number, group in enumerate(optimizer.param_groups):
            for number, weight in enumerate(group["params"]):
                optimizer.init_state(group, weight, group_number, number)
        self._steps = {weight: torch.zeros((), dtype=torch.int64) for weight in self.weights.values()}
        return optimizer

    def _step(self) -> None:
        for weight, steps in self._steps.items():
            self._optimizer.state[weight]["step"] = int(steps)
        super()._step()
        for weight, steps in self._steps.items():
            steps.fill_(self._optimizer.state[weight]["step"])

    def _moments_of(self, weight: nn.Parameter) -> dict[str, Tensor]:
        changing = {name: each for name, each in super()._moments_of(weight).items() if name not in _CONSTANT_TABLES}
        return changing | {"step": self._steps[weight]}
