"""A few short rows, whose loss and gradient every fast path has to reproduce."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from moro_core.data.samples import Sample
from moro_core.model.language_model import LanguageModel

_LENGTHS = (6, 5, 4, 3)  # short, so that anything that leaks from one row into the next changes most of it
_VALUES_KEPT = 1024  # of each gradient
_IN_FULL_PRECISION, _IN_LESS = 2e-3, 0.15


class Probe:
    def __init__(self, model: LanguageModel, *, is_quantized: bool) -> None:
        self._model, self._weights = model, model.trainable()
        self._tolerance = _IN_FULL_PRECISION if model.dtype == torch.float32 and not is_quantized else _IN_LESS
        ids = np.arange(sum(_LENGTHS), dtype=np.int32) * 7 % len(model.inner.get_input_embeddings().weight)
        self._rows = [Sample(0, row, np.arange(len(row)) > 0) for row in np.split(ids, np.cumsum(_LENGTHS)[:-1])]
        self._zeros = [weight for name, weight in self._weights.items() if "lora_B" in name]

    def __enter__(self) -> "Probe":
        """A new adapter adds nothing, which would hide a fault in it, so it is given values for now."""
        generator = torch.Generator().manual_seed(0)
        for weight in self._zeros:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.002)
        self._model.module.eval()
        self._own = self._result()
        return self

    def __exit__(self, *_: Any) -> None:
        for weight in self._zeros:
            weight.data.zero_()

    def objection(self) -> str | None:
        results = self._result()
        for name, own in self._own.items():
            found = results[name]
            if not (distance := float((found - own).norm() / own.norm().clamp(min=1e-30))) <= self._tolerance:
                return f"its {name} differs from the model's own by {distance:.1%}"
        return None

    @torch.enable_grad()
    def _result(self) -> dict[str, Tensor]:
        """The gradient of `lora_A` is small beside the others, so it is compared apart."""
        try:
            loss = self._model.loss_in_this_mode(self._rows) / sum(_LENGTHS)
            loss.backward()
            parts = {"loss": [loss.detach()[None]]}
            for name, weight in self._weights.items():
                if weight.grad is not None:
                    spread = weight.grad.flatten()[:: weight.numel() // _VALUES_KEPT | 1]
                    parts.setdefault("gradient" + " for lora_A" * ("lora_A" in name), []).append(spread)
            return {name: torch.cat(values).cpu().double() for name, values in parts.items()}
        finally:
            self._model.module.zero_grad(set_to_none=True)
