"""A few short rows, on which every fast path has to reproduce the model's own work, layer by layer.

In half precision, rounding grows from layer to layer until it would hide a fault. So each layer is given the input and
the upstream gradient that it had in the model's own pass, and only what it makes of them is compared.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moro_core.data.samples import Sample
from moro_core.gradients import distance, sketch
from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import layers_of

# Short rows, so that a fault at the start of a row changes most of it. A token is known by its number.
# The first row has no target, so any gradient for it has leaked from the next one. The last two begin alike.
_ROWS = ([0, 1, 2], [3, 4, 5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15], [8, 9, 10, 11, 16, 17])
_FIRST_TARGETS, _PREFIX_LENGTH, _TOKENS = (3, 2, 1, 1), 3, 18
_IN_FULL_PRECISION, _IN_LESS = 2e-3, 0.05


class Probe:
    """Compares the model, as it is now, with the model's own code."""

    def __init__(self, model: LanguageModel, *, is_quantized: bool) -> None:
        self._model = model
        self._tolerance = _IN_FULL_PRECISION if model.dtype == torch.float32 and not is_quantized else _IN_LESS
        self._zeros = [weight for name, weight in model.trainable().items() if "lora_B" in name and not weight.any()]

    def __enter__(self) -> "Probe":
        """Give a new adapter values for now. It adds nothing as it is, which would hide a fault in it."""
        generator = torch.Generator().manual_seed(0)
        for weight in self._zeros:
            weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.002)
        self._model.use_dropout(False)
        return self

    def __exit__(self, *_: Any) -> None:
        for weight in self._zeros:
            weight.data.zero_()

    def record_the_models_own_pass(self) -> None:
        """Call this first, with no fast path on."""
        self._own = _Pass(self._model, None)

    def objection(self) -> str | None:
        """Return what is wrong with the model as it is now, or None if nothing is."""
        fast = _Pass(self._model, self._own)
        if any(gradient[_ROWS[0]].any() for gradient in fast.gradients.values()):
            return "its layers read across the start of a row"
        for name, apart in fast.distances_to(self._own):
            if not apart <= self._tolerance:
                return f"its {name} differs from the model's own by {apart:.1%}"
        return None


class _Pass:
    """One forward and backward pass, with each token's hidden state and gradient between the layers.

    With `own`, that pass's values take the place of these as soon as they have been noted.
    """

    def __init__(self, model: LanguageModel, own: "_Pass | None") -> None:
        self._own, embeddings = own, model.inner.get_input_embeddings()
        self._stride = max(1, min(7, len(embeddings.weight) // _TOKENS))
        self._tokens = torch.zeros(0, 0, dtype=torch.int64)
        self.states: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        with ExitStack() as hooks, torch.enable_grad():
            hooks.callback(model.module.zero_grad, set_to_none=True)
            hooks.enter_context(embeddings.register_forward_hook(self._after_the_embeddings))
            for number, layer in enumerate(layers_of(model.inner), start=1):
                hooks.enter_context(layer.register_forward_hook(partial(self._after, f"layer {number}")))
                if hasattr(mixture := getattr(layer, "mlp", None), "experts"):  # or rounding may choose other experts
                    before = partial(self._before, f"the attention of layer {number}")
                    hooks.enter_context(mixture.register_forward_pre_hook(before))  # type: ignore[union-attr]
            self.loss = self._run(model).detach().cpu().double()
            self.weight_gradients = {name: sketch(weights) for name, weights in _weights_by_layer(model).items()}

    def distances_to(self, own: "_Pass") -> Iterator[tuple[str, float]]:
        yield "loss", distance(self.loss, own.loss)
        for name, gradient in own.gradients.items():
            matters = gradient.any(dim=1)  # a fast path may skip the other tokens
            yield f"output of {name}", distance(self.states[name][matters], own.states[name][matters])
            yield f"gradient for the output of {name}", distance(self.gradients[name], gradient)
        for name, gradient in own.weight_gradients.items():
            yield f"gradient for {name}", distance(self.weight_gradients[name], gradient)

    def _run(self, model: LanguageModel) -> Tensor:
        rows = [
            Sample(0, np.array(row, np.int32) * self._stride, np.arange(len(row)) >= first)
            for row, first in zip(_ROWS, _FIRST_TARGETS, strict=True)
        ]
        prefix = model.compute_prefix(rows[-1], _PREFIX_LENGTH) if model.shares_prefixes else None
        micro_batches: list[list[Sample]] = (
            [rows[:2], [prefix.followed_by(row) for row in rows[2:]]] if prefix else [rows]
        )
        loss = torch.stack([model.losses_in_this_mode(each)[0] for each in micro_batches]).sum()
        loss.backward()
        if prefix:
            prefix.backward()
        return loss

    def _after_the_embeddings(self, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self._tokens = inputs[0].cpu() // self._stride
        return self._note("the embeddings", output)

    def _after(self, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        return self._note(name, output) if isinstance(output, Tensor) else (self._note(name, output[0]), *output[1:])

    def _before(self, name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        return self._note(name, inputs[0]), *inputs[1:]

    def _note(self, name: str, hidden: Tensor) -> Tensor:
        if hidden.shape[:2] != self._tokens.shape:
            return hidden
        tokens, own, values = self._tokens.flatten(), self._own, _by_token(hidden)
        states = self.states.setdefault(name, values.new_zeros(_TOKENS, values.shape[1]))
        gradients = self.gradients.setdefault(name, torch.zeros_like(states))
        states[tokens] = values

        def note_the_gradient(gradient: Tensor) -> Tensor:
            gradients.index_add_(0, tokens, _by_token(gradient))
            if not own:
                return gradient
            share = own.gradients[name][tokens] / tokens.bincount()[tokens, None]  # equal tokens have an equal past
            return share.to(gradient).view(gradient.shape)

        if own:
            hidden = hidden - hidden.detach() + own.states[name][tokens].to(hidden).view(hidden.shape)
        hidden = (hidden if hidden.requires_grad else hidden.detach().requires_grad_()).clone()
        hidden.register_hook(note_the_gradient)
        return hidden


def _by_token(hidden: Tensor) -> Tensor:
    return hidden.detach().flatten(0, 1).flatten(1).to("cpu", torch.float32)


def _weights_by_layer(model: LanguageModel) -> dict[str, list[Tensor]]:
    """Group the trained weights. The gradient of `lora_A` is small beside the rest, so it is compared apart."""
    layers = enumerate(layers_of(model.inner), start=1)
    places = {weight: f"in layer {number}" for number, layer in layers for weight in layer.parameters()}
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in model.trainable().items():
        kind = "lora_A" if "lora_A" in name else "the weights"
        groups[f"{kind} {places.get(weight, 'outside the layers')}"].append(weight)
    return groups
