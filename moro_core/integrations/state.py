"""A script's weights and optimizer, and whatever else has to be rolled back with them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.device.budget import MB
from moro_core.engine.state import TrainState
from moro_core.integrations.model import changing_buffers, local_part
from moro_core.integrations.script import Script, Stateful
from moro_core.run.faults import Halt

_MOST_FROM_MOMENTUM = 10  # at the usual 0.9
_PLAIN = (type(None), bool, int, float, str, Tensor, np.ndarray, np.generic, list, tuple, Mapping)


class ScriptState(TrainState):
    """The `TrainState` of a script: its weights, buffers and optimizer, and any `parts` that have a `state_dict`."""

    def __init__(self, script: Script, parts: Mapping[str, Stateful], cleanup: ExitStack) -> None:
        self._optimizer, self._parts = script.optimizer, parts
        self._all = _all_weights(script.model, script.optimizer)
        trained = {name: weight for name, weight in self._all.items() if weight.requires_grad}
        self._frozen = {name: weight for name, weight in self._all.items() if name not in trained}
        super().__init__(trained, script.scaler or torch.amp.GradScaler("cpu", enabled=False), script.max_grad_norm)
        self._buffers = changing_buffers(script.model)
        self._when_thawed: dict[str, Tensor] = {}
        self._scripts_lrs: list[Any] = []
        self.lr_scale = 1.0
        self.was_restored = False
        cleanup.enter_context(self._optimizer.register_step_pre_hook(self._before_an_update))
        cleanup.enter_context(self._optimizer.register_step_post_hook(self._after_an_update))

    @property
    def learning_rate(self) -> float:
        """The optimizer's own, times `lr_scale`."""
        return float(self._optimizer.param_groups[0].get("lr") or 0) * self.lr_scale

    @property
    def lazy_optimizer_mb(self) -> float:
        parts = (part for state in self._optimizer.state.values() if isinstance(state, dict) for part in state.values())
        return sum(local_part(part).nbytes for part in parts if isinstance(part, Tensor)) / MB

    def longest_move(self, learning_rate: float, gradient_norm: float) -> float:
        if "eps" in self._optimizer.defaults:  # like Adam, it divides the gradient by its size
            return super().longest_move(learning_rate, gradient_norm)
        return _MOST_FROM_MOMENTUM * learning_rate * gradient_norm

    def scale_learning_rate(self, lr_scale: float) -> None:
        """Multiply the learning rate of the updates from now on. The script's scheduler never sees that."""
        self.lr_scale = lr_scale

    def take_was_restored(self) -> bool:
        """Return whether the state has gone back to a checkpoint since this was last asked."""
        was_restored, self.was_restored = self.was_restored, False
        return was_restored

    def note_thawed_weights(self) -> None:
        """Track the weights that the script has unfrozen. Earlier checkpoints lack them, so their values are kept."""
        for name in [name for name, weight in self._frozen.items() if weight.requires_grad]:
            self._thaw(name)

    def gradient_norm(self) -> float:
        """Return the norm, and lower the loss scale after an overflow, since no update follows that would do so."""
        norm = self.unscaled_norm()
        if not math.isfinite(norm) and self._scaler.is_enabled():
            self._scaler.update(self._scaler.get_scale() * self._scaler.get_backoff_factor())
        return norm

    def unscaled_norm(self) -> float:
        """Return the norm without the loss scale. The gradient keeps that, since the script's update removes it."""
        gradients = [each.coalesce().values() if each.is_sparse else each for each in self.gradients()]
        norm: Any = nn.utils.get_total_norm(gradients)
        whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm  # of a sharded gradient
        return float(whole) / self._scaler.get_scale()

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        """Step the optimizer, at the learning rate that the script has given it."""
        self.mark_dirty()
        self._scaler.unscale_(self._optimizer)
        self._clip(gradient_norm)
        self._scaler.step(self._optimizer)
        self._scaler.update()

    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        tensors = {f"weight/{name}": local_part(weight) for name, weight in self.weights.items()}
        tensors |= {f"buffer/{name}": getattr(*home) for name, home in self._buffers.items()}
        _to_outline(self._state(), tensors, "state")
        seen: set[int] = set()
        for name, tensor in tensors.items():  # safetensors refuses shared memory, as of an average with tied weights
            tensors[name] = tensor.clone() if (home := tensor.untyped_storage().data_ptr()) in seen else tensor
            seen.add(home)
        return tensors

    def outline(self) -> Any:
        return _to_outline(self._state(), {}, "state")

    @torch.no_grad()
    def _load_tensors(self, tensors: Iterable[tuple[str, Tensor]], outline: Any) -> None:
        others = {}
        self._after_an_update()  # in case it has failed
        self._scaler.update(self._scaler.get_scale())  # it forgets that it has unscaled
        self.discard_gradients()
        self._optimizer.state.clear()
        for name, first_value in self._when_thawed.items():
            local_part(self.weights[name]).copy_(first_value)
        for key, tensor in tensors:
            match key.split("/", 1):
                case "weight", name:
                    local_part(self._thaw(name) if name in self._frozen else self.weights[name]).copy_(tensor)
                case "buffer", name:
                    getattr(*self._buffers[name]).copy_(tensor)
                case _:
                    others[key] = tensor.clone()
        self._load_state(_from_outline(outline, others))
        self.was_restored = True

    def _load_state(self, state: dict[str, Any]) -> None:
        if len(state["optimizer"]["param_groups"]) != len(self._optimizer.param_groups):
            raise Halt("The optimizer has other groups than at the checkpoint. Give it all its groups from the start.")
        groups = zip(self._optimizer.state_dict()["param_groups"], state["optimizer"]["param_groups"], strict=True)
        self._optimizer.load_state_dict(state["optimizer"] | {"param_groups": [now | then for now, then in groups]})
        for name, part in self._parts.items():
            part.load_state_dict(state[name])

    def _state(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in {"optimizer": self._optimizer, **self._parts}.items()}

    def _thaw(self, name: str) -> nn.Parameter:
        weight = self.weights[name] = self._frozen.pop(name)
        self._when_thawed[name] = local_part(weight).to("cpu", copy=True)
        return weight

    def _before_an_update(self, *_: Any) -> None:
        """Scale the learning rates only for the update itself, so that no scheduler can undo or compound that."""
        if self.lr_scale != 1 and not self._scripts_lrs:
            self._scripts_lrs = [group.get("lr") for group in self._optimizer.param_groups]
            for group in self._optimizer.param_groups:
                group["lr"] = group.get("lr") and group["lr"] * self.lr_scale

    def _after_an_update(self, *_: Any) -> None:
        for group, lr in zip(self._optimizer.param_groups, self._scripts_lrs, strict=False):
            group["lr"] = lr
        self._scripts_lrs = []


def _all_weights(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, nn.Parameter]:
    """Return the model's weights, and those that only the optimizer knows, such as a loss's temperature."""
    weights = dict(model.named_parameters())
    known = set(map(id, weights.values()))
    others = (weight for group in optimizer.param_groups for weight in group["params"] if id(weight) not in known)
    return weights | {f"(optimizer).{place}": weight for place, weight in enumerate(others)}


def _to_outline(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """Return any `state_dict` as strict JSON, and add its tensors to `tensors`, so that it needs no pickle.

    A key that holds code, such as a scheduler's function, is left out.
    """
    if isinstance(value, Tensor):
        tensors[name] = value.detach()
        return {"tensor": name}
    if isinstance(value, Mapping):
        pairs = [(key, part) for key, part in value.items() if isinstance(part, _PLAIN)]
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [[_to_outline(key, {}, ""), _to_outline(part, tensors, f"{name}/{key}")] for key, part in pairs]}
    if isinstance(value, list | tuple):
        parts = [_to_outline(part, tensors, f"{name}/{place}") for place, part in enumerate(value)]
        return parts if isinstance(value, list) else {"tuple": parts}
    if isinstance(value, np.ndarray):
        return {"array": [value.dtype.str, _to_outline(value.tolist(), tensors, name)]}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    return value if isinstance(value, _PLAIN) else None


def _from_outline(outline: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(outline, list):
        return [_from_outline(part, tensors) for part in outline]
    if not isinstance(outline, dict):
        return outline
    [(kind, content)] = outline.items()
    match kind, _from_outline(content, tensors):
        case "tensor", name:
            return tensors[name]
        case "array", [dtype, values]:
            return np.array(values, dtype)
        case "counter", pairs:
            return Counter(dict(pairs))
        case _, parts:
            return {"dict": dict, "tuple": tuple, "float": float}[kind](parts)
