"""The trained weights as a run began with them, so that its model can also compute as the model that it was."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from moro_core.model.language_model import LanguageModel
from moro_core.model.layers import layers_of
from moro_core.model.offloading import Offloader


class StartingWeights:
    """A copy of a model's trained weights, which lies off the device: on disk, or in RAM beside a GPU.

    An adapter comes in whole. Where all weights are trained they come in layer by layer, so no second model is held.
    """

    def __init__(self, model: LanguageModel, offloader: Offloader) -> None:
        self._offloader, self._set_aside = offloader, dict[nn.Parameter, Tensor]()
        self._copies = {weight: self._copy_of(weight) for weight in model.trainable().values()}
        layers = layers_of(model.inner) if model.module is model.inner else ()
        self._layers = [layer for layer in layers if type(layer).forward is not nn.Module.forward]
        self._outside = self._copies.keys() - {weight for layer in self._layers for weight in layer.parameters()}

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Have the model compute with the starting weights. No pass in here may take a gradient."""
        with ExitStack() as afterwards:
            afterwards.callback(self._put_back, self._copies)
            for layer in self._layers:
                afterwards.enter_context(layer.register_forward_pre_hook(self._before, prepend=True))
                afterwards.enter_context(layer.register_forward_hook(self._after))
            self._bring_in(self._outside)
            yield

    def _copy_of(self, weight: Tensor) -> Tensor:
        offloaded = self._offloader.offload(weight)
        return weight.detach().to("cpu", copy=True) if offloaded is None else offloaded

    def _before(self, layer: nn.Module, *_: Any) -> None:
        self._bring_in(weight for weight in layer.parameters() if weight in self._copies)

    def _after(self, layer: nn.Module, *_: Any) -> None:
        self._put_back(layer.parameters())

    def _bring_in(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            self._set_aside[weight] = weight.data
            weight.data = self._copies[weight].to(weight.device, non_blocking=True)

    def _put_back(self, weights: Iterable[nn.Parameter]) -> None:
        for weight in weights:
            if weight in self._set_aside:
                weight.data = self._set_aside.pop(weight)
                self._offloader.release(self._copies[weight])
