"""What moro has to know of a user's script, whichever loop it has."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from moro_core.checkpoints.folder import Identity
from moro_core.checkpoints.tensors import is_finite
from moro_core.config.changes import IMPLIED_BY_OLDER_CHECKPOINTS
from moro_core.integrations.data_fingerprint import fingerprint_of
from moro_core.integrations.recompute import from_transformers

_MOST_OF_A_COUNTER, _SIGNS_PER_TENSOR = 4096, 256


class Stateful(Protocol):
    """Such as a scheduler."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Script:
    folder: Path
    model: nn.Module
    optimizer: torch.optim.Optimizer
    total_steps: int
    steps_per_epoch: int  # 0: unknown, and likewise
    samples: int
    batch_size: int
    accumulation: int = 1
    first_step: int = 0
    dataset: Any = None
    loss_function: Any = None  # where the generators that the loss draws from are looked for
    also: Sequence[Stateful] = ()  # the user's own parts, which the loss may change
    scaler: torch.amp.GradScaler | None = None
    max_grad_norm: float = 0.0  # for an update that moro makes
    autocast: str = ""  # "bf16" or "fp16", if it is known
    is_compiled: bool = False
    parts: Mapping[str, Stateful] = field(default_factory=dict)
    generators: Sequence[torch.Generator] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # of moro's, as the script has them
    mathematics: Mapping[str, Any] = field(default_factory=dict)  # what else a resumed run must share

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def model_name(self) -> str:
        inner = from_transformers(self.model)
        return str(getattr(inner, "name_or_path", "") or type(inner or self.model).__name__)

    @property
    def learning_rate(self) -> float:
        """Before any schedule."""
        group = self.optimizer.param_groups[0]
        return float(group.get("initial_lr") or group.get("lr") or 1.0)

    @property
    def precision(self) -> str:
        names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        return self.autocast or names.get(next(self.model.parameters()).dtype, "fp32")

    def identity(self) -> Identity:
        """The trained weights are not part of it: a new head is random, and the checkpoint replaces it."""
        digest = hashlib.sha256()
        for name, weight in self.model.named_parameters():
            digest.update(f"{name} {tuple(weight.shape)}".encode())
            if not weight.requires_grad and not weight.is_meta and weight.is_floating_point():
                values = weight.detach().flatten()
                digest.update(values[:: max(1, len(values) // _SIGNS_PER_TENSOR)].signbit().cpu().numpy().tobytes())
        facts = {
            "the model": self.model_name,
            "the optimizer": type(self.optimizer).__name__,
            **{
                name: str(value)
                for name, value in self.optimizer.defaults.items()
                if name != "lr" and _is_a_choice(value)
            },
            "the learning rate": self.learning_rate,
            "the batch size": self.batch_size,
            "the accumulation": self.accumulation,
            "the number of samples": self.samples,
            "the saved state": ", ".join(self.parts),
            "the kind of device": self.device.type,
        }
        settings = {**IMPLIED_BY_OLDER_CHECKPOINTS, **facts, **self.mathematics}
        samples = fingerprint_of(self.dataset, self.device)
        return Identity(settings, [], self.model_name, digest.hexdigest(), samples=samples)


def changing_buffers(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Those that a forward pass may change, such as running means. Not quantized weights, and not masks of -inf."""
    found: dict[str, tuple[nn.Module, str]] = {}
    for prefix, module in model.named_modules():
        buffers = dict(module.named_buffers(recurse=False))
        if not any(not each.is_floating_point() and each.numel() > _MOST_OF_A_COUNTER for each in buffers.values()):
            kept = (name for name in buffers if name not in module._non_persistent_buffers_set)
            found |= {f"{prefix}.{name}": (module, name) for name in kept if is_finite(buffers[name])}
    return found


def _is_a_choice(value: object) -> bool:
    """An optimizer gains flags that are off when it loads a state."""
    return isinstance(value, int | float | tuple) and bool(value)
