"""A few tokens, on which a changed model has to reproduce the model's own work, layer by layer.

In half precision, rounding grows from layer to layer until it would hide a fault. So each layer is given the input and
the upstream gradient that it had in the model's own pass, and only what it makes of them is compared.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from moro_core.gradients import distance, sketch
from moro_core.model.layers import layers_of, vocabulary_size_of
from moro_core.run.faults import Halt
from moro_core.text import first_line

Run = Callable[[NDArray[np.int32]], Tensor]
"""Takes the ids of the probe's tokens, runs them forward and backward, and returns the loss."""

_TOKENS = 18
_IN_FULL_PRECISION, _IN_LESS = 2e-3, 0.05


class Probe:
    """Compares a model from transformers, as it is now, with what it was before it was changed."""

    def __init__(self, model: Any, run: Run, dtype: torch.dtype) -> None:
        self._model, self._run, self._undo = model, run, ExitStack()
        is_exact = dtype == torch.float32 and not getattr(model, "is_quantized", False)
        self._tolerance = _IN_FULL_PRECISION if is_exact else _IN_LESS

    def __enter__(self) -> "Probe":
        """Switch dropout off and set gradients aside. A new adapter gets values, since its zeros would hide a fault."""
        generator = torch.Generator().manual_seed(0)
        for name, weight in _trained(self._model).items():
            self._undo.callback(setattr, weight, "grad", weight.grad)
            weight.grad = None
            if "lora_B" in name and not weight.any():
                self._undo.callback(weight.data.zero_)
                weight.data.copy_(torch.randn(weight.shape, generator=generator) * 0.002)
        for module in self._model.modules():
            self._undo.callback(setattr, module, "training", module.training)
            module.training = False
        return self

    def __exit__(self, *_: Any) -> None:
        self._undo.close()

    def record_the_models_own_pass(self) -> None:
        """Call this first, before the model is changed."""
        self._own = _Pass(self._model, self._run, None)

    def objection(self, out_of_reach: Sequence[int] = ()) -> str | None:
        """Return what is wrong with the model as it is now, or None. No gradient may get to tokens `out_of_reach`."""
        changed = _Pass(self._model, self._run, self._own)
        if any(gradient[list(out_of_reach)].any() for gradient in changed.gradients.values()):
            return "its layers read across the start of a row"
        for name, apart in changed.distances_to(self._own):
            if not apart <= self._tolerance:
                return f"its {name} differs from the model's own by {apart:.1%}"
        return None


def objection_or_error(attempt: Callable[[], str | None], ran_out: Callable[[BaseException], bool]) -> str | None:
    """Return what `attempt` returns, or else the first line of what it raises. A lack of memory is raised again."""
    try:
        return attempt()
    except Exception as error:  # a model may raise anything at unusual inputs, and so may a kernel's build
        if isinstance(error, Halt) or ran_out(error):
            raise
        return first_line(error)


class _Pass:
    """One forward and backward pass, with each token's hidden state and gradient between the layers.

    With `own`, that pass's values take the place of these as soon as they have been noted.
    """

    def __init__(self, model: Any, run: Run, own: "_Pass | None") -> None:
        self._own, embeddings = own, model.get_input_embeddings()
        self._stride = max(1, min(7, vocabulary_size_of(embeddings) // _TOKENS))
        self._tokens = torch.zeros(0, 0, dtype=torch.int64)
        self._start = 0  # of the chunk that runs, if a layer runs in chunks
        self.states: dict[str, Tensor] = {}
        self.gradients: dict[str, Tensor] = {}
        with ExitStack() as hooks, torch.enable_grad():
            hooks.callback(model.zero_grad, set_to_none=True)
            hooks.enter_context(embeddings.register_forward_hook(self._after_the_embeddings))
            for number, layer in enumerate(layers_of(model), start=1):
                hooks.enter_context(layer.register_forward_hook(partial(self._after, f"layer {number}")))
                if hasattr(mixture := getattr(layer, "mlp", None), "experts"):  # or rounding may choose other experts
                    for block in layer.children():
                        hooks.enter_context(block.register_forward_pre_hook(self._note_the_start, with_kwargs=True))
                    before = partial(self._before, f"the attention of layer {number}")
                    hooks.enter_context(mixture.register_forward_pre_hook(before, prepend=True))  # type: ignore[union-attr]
            self.loss = run(np.arange(_TOKENS, dtype=np.int32) * self._stride).detach().cpu().double()
            self.weight_gradients = {name: sketch(weights) for name, weights in _weights_by_layer(model).items()}

    def distances_to(self, own: "_Pass") -> Iterator[tuple[str, float]]:
        yield "loss", distance(self.loss, own.loss)
        for name, gradient in own.gradients.items():
            matters = gradient.any(dim=1)  # a fast path may skip the other tokens
            yield f"output of {name}", distance(self.states[name][matters], own.states[name][matters])
            yield f"gradient for the output of {name}", distance(self.gradients[name], gradient)
        for name, gradient in own.weight_gradients.items():
            yield f"gradient for {name}", distance(self.weight_gradients[name], gradient)

    def _after_the_embeddings(self, _layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        self._tokens = inputs[0].cpu() // self._stride
        return self._note("the embeddings", output, self._tokens)

    def _after(self, name: str, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return self._note(name, output, self._tokens)
        return self._note(name, output[0], self._tokens), *output[1:]

    def _before(self, name: str, _layer: nn.Module, inputs: tuple[Tensor, ...]) -> Any:
        length = inputs[0].shape[1]
        start = self._start if length < self._tokens.shape[1] else 0
        return self._note(name, inputs[0], self._tokens[:, start : start + length]), *inputs[1:]

    def _note_the_start(self, _block: nn.Module, _inputs: Any, keywords: dict[str, Any]) -> None:
        if layout := keywords.get("moro_layout"):
            self._start = layout.prefix_length

    def _note(self, name: str, hidden: Tensor, tokens: Tensor) -> Tensor:
        if hidden.shape[:2] != tokens.shape:
            return hidden
        tokens, own, values = tokens.flatten(), self._own, _by_token(hidden)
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
        if not torch.is_grad_enabled():  # a chunk, which runs again for its gradient
            return hidden
        hidden = (hidden if hidden.requires_grad else hidden.detach().requires_grad_()).clone()
        hidden.register_hook(note_the_gradient)
        return hidden


def _by_token(hidden: Tensor) -> Tensor:
    return hidden.detach().flatten(0, 1).flatten(1).to("cpu", torch.float32)


def _trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _weights_by_layer(model: nn.Module) -> dict[str, list[Tensor]]:
    """Group the trained weights. The gradient of `lora_A` is small beside the rest, so it is compared apart."""
    layers = enumerate(layers_of(model), start=1)
    places = {weight: f"in layer {number}" for number, layer in layers for weight in layer.parameters()}
    groups: dict[str, list[Tensor]] = defaultdict(list)
    for name, weight in _trained(model).items():
        kind = "lora_A" if "lora_A" in name else "the weights"
        groups[f"{kind} {places.get(weight, 'outside the layers')}"].append(weight)
    return groups
