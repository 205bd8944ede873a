"""A few short rows, whose loss and gradient every fast path has to reproduce."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from moro_core.data.samples import Sample
from moro_core.gradients import distance, sketch
from moro_core.model.language_model import LanguageModel

_LENGTHS = (6, 5, 4, 3)  # short, so that anything that leaks from one row into the next changes most of it
_IN_FULL_PRECISION, _IN_LESS = 2e-3, 0.15


class Probe:
    """Compares the model, as it is now, with the model as it was on entering."""

    def __init__(self, model: LanguageModel, *, is_quantized: bool) -> None:
        self._model, self._weights = model, model.trainable()
        self._tolerance = _IN_FULL_PRECISION if model.dtype == torch.float32 and not is_quantized else _IN_LESS
        ids = np.arange(sum(_LENGTHS), dtype=np.int32) * 7 % len(model.inner.get_input_embeddings().weight)
        self._rows = [Sample(0, row, np.arange(len(row)) > 0) for row in np.split(ids, np.cumsum(_LENGTHS)[:-1])]
        self._zeros = [weight for name, weight in self._weights.items() if "lora_B" in name]

    def __enter__(self) -> "Probe":
        """Give a new adapter values for now. It adds nothing as it is, which would hide a fault in it."""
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
            if not (apart := distance(results[name], own)) <= self._tolerance:
                return f"its {name} differs from the model's own by {apart:.1%}"
        return None

    @torch.enable_grad()
    def _result(self) -> dict[str, Tensor]:
        """Return the loss and the gradient. That of `lora_A` is small beside the rest, so it is compared apart."""
        try:
            loss = self._model.loss_in_this_mode(self._rows) / sum(_LENGTHS)
            loss.backward()
            weights = self._weights.items()
            return {
                "loss": loss.detach().cpu().double(),
                "gradient for lora_A": sketch(weight for name, weight in weights if "lora_A" in name),
                "gradient": sketch(weight for name, weight in weights if "lora_A" not in name),
            }
        finally:
            self._model.module.zero_grad(set_to_none=True)
