"""A script's weights and optimizer, and whatever else has to go back with them."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from moro_core.device.budget import MB
from moro_core.integrations.outline import from_outline, to_outline
from moro_core.integrations.script import Script, Stateful, changing_buffers
from moro_core.run.faults import Halt
from moro_core.training.learner import Learner

_MOST_FROM_MOMENTUM = 10  # at the usual 0.9


class ScriptLearner(Learner):
    def __init__(self, script: Script, parts: Mapping[str, Stateful], cleanup: ExitStack) -> None:
        self._optimizer, self._parts = script.optimizer, parts
        self._all = _all_weights(script.model, script.optimizer)
        trained = {name: weight for name, weight in self._all.items() if weight.requires_grad}
        self._frozen = {name: weight for name, weight in self._all.items() if name not in trained}
        super().__init__(trained, script.scaler or torch.amp.GradScaler("cpu", enabled=False), script.max_grad_norm)
        self._buffers = changing_buffers(script.model)
        self._when_thawed: dict[str, Tensor] = {}
        self._scripts_rates: list[Any] = []
        self.rate_scale = 1.0
        self.was_restored = False
        cleanup.enter_context(self._optimizer.register_step_pre_hook(self._before_an_update))
        cleanup.enter_context(self._optimizer.register_step_post_hook(self._after_an_update))

    @property
    def rate(self) -> float:
        return float(self._optimizer.param_groups[0].get("lr") or 0) * self.rate_scale

    @property
    def lazy_state_mb(self) -> float:
        parts = (part for state in self._optimizer.state.values() if isinstance(state, dict) for part in state.values())
        return sum(part.nbytes for part in parts if isinstance(part, Tensor)) / MB

    def longest_move(self, learning_rate: float, gradient_norm: float) -> float:
        if "eps" in self._optimizer.defaults:  # like Adam, it divides the gradient by its size
            return super().longest_move(learning_rate, gradient_norm)
        return _MOST_FROM_MOMENTUM * learning_rate * gradient_norm

    def note_thawed_weights(self) -> None:
        """A checkpoint from before a script unfroze a weight lacks it, so its first value is kept."""
        for name in [name for name, weight in self._frozen.items() if weight.requires_grad]:
            self._thaw(name)

    def gradient_norm(self) -> float:
        """The gradient keeps its loss scale, which the script's update removes."""
        gradients = [each.coalesce().values() if each.is_sparse else each for each in self.gradients()]
        norm = float(nn.utils.get_total_norm(gradients)) / (scale := self._scaler.get_scale())
        if not math.isfinite(norm) and self._scaler.is_enabled():
            self._scaler.update(scale * self._scaler.get_backoff_factor())
        return norm

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        """At the optimizer's own rate, times `rate_scale`."""
        self.torn = True
        self._scaler.unscale_(self._optimizer)
        self._clip(gradient_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        tensors = {f"weight/{name}": weight.detach() for name, weight in self.weights.items()}
        tensors |= {f"buffer/{name}": getattr(*home) for name, home in self._buffers.items()}
        to_outline(self._state(), tensors, "state")
        seen: set[int] = set()
        for name, tensor in tensors.items():  # safetensors refuses shared memory, as of an average with tied weights
            tensors[name] = tensor.clone() if (home := tensor.untyped_storage().data_ptr()) in seen else tensor
            seen.add(home)
        return tensors

    def outline(self) -> Any:
        return to_outline(self._state(), {}, "state")

    @torch.no_grad()
    def restore(self, saved: Iterable[tuple[str, Tensor]], outline: Any) -> None:
        self.torn, others = True, {}
        self._after_an_update()  # in case it has failed
        self._scaler.update(self._scaler.get_scale())  # it forgets that it has unscaled
        self.discard_gradients()
        self._optimizer.state.clear()
        for name, first_value in self._when_thawed.items():
            self.weights[name].copy_(first_value)
        for key, tensor in saved:
            match key.split("/", 1):
                case "weight", name:
                    (self._thaw(name) if name in self._frozen else self.weights[name]).copy_(tensor)
                case "buffer", name:
                    getattr(*self._buffers[name]).copy_(tensor)
                case _:
                    others[key] = tensor.clone()
        state = from_outline(outline, others)
        if len(state["optimizer"]["param_groups"]) != len(self._optimizer.param_groups):
            raise Halt("The optimizer has other groups than at the checkpoint. Give it all its groups from the start.")
        groups = zip(self._optimizer.state_dict()["param_groups"], state["optimizer"]["param_groups"], strict=True)
        self._optimizer.load_state_dict(state["optimizer"] | {"param_groups": [now | then for now, then in groups]})
        for name, part in self._parts.items():
            part.load_state_dict(state[name])
        self.torn, self.was_restored = False, True

    def _state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in {"optimizer": self._optimizer, **self._parts}.items()}

    def _thaw(self, name: str) -> nn.Parameter:
        weight = self.weights[name] = self._frozen.pop(name)
        self._when_thawed[name] = weight.detach().to("cpu", copy=True)
        return weight

    def _before_an_update(self, *_: Any) -> None:
        """The script's scheduler never sees the scale, so it cannot undo or compound it."""
        if self.rate_scale != 1 and not self._scripts_rates:
            self._scripts_rates = [group.get("lr") for group in self._optimizer.param_groups]
            for group in self._optimizer.param_groups:
                group["lr"] = group.get("lr") and group["lr"] * self.rate_scale

    def _after_an_update(self, *_: Any) -> None:
        for group, rate in zip(self._optimizer.param_groups, self._scripts_rates, strict=False):
            group["lr"] = rate
        self._scripts_rates = []


def _all_weights(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, nn.Parameter]:
    """With those that only the optimizer knows, such as a loss's temperature."""
    weights = dict(model.named_parameters())
    known = set(map(id, weights.values()))
    others = (weight for group in optimizer.param_groups for weight in group["params"] if id(weight) not in known)
    return weights | {f"(optimizer).{place}": weight for place, weight in enumerate(others)}
