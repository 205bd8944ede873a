"""Frozen layers that lie off the device, and come in only while they are needed."""

import mmap
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from moro_core.device.host import trim_heap
from moro_core.errors import BadInput
from moro_core.model.layers import before_the_backward_pass, layers_of
from moro_core.model.offloading import Offloader, advise_on_pages

LAYERS_AT_A_TIME = 2  # the one that computes, and the next
_WEIGHT_FILES = (".safetensors", ".bin")


class LayerStream:
    """Streams some of a model's layers, each while the one before it computes, forward and backward.

    The last layer always stays: the backward pass begins where the forward pass has ended.
    """

    def __init__(self, model: Any, device: torch.device, offloader: Offloader) -> None:
        self._layers, self._device, self._offloader = layers_of(model), device, offloader
        self.most = len(self._layers) - 1
        self._streamed: dict[int, _Mapped | _Copied] = {}
        self._hooks = ExitStack()

    @property
    def count(self) -> int:
        """How many layers are streamed now."""
        return len(self._streamed)

    @property
    def weights(self) -> set[nn.Parameter]:
        """The weights that are streamed now."""
        return {weight for layer in self._streamed.values() for weight in layer.homes}

    def stream(self, count: int) -> None:
        """Stream that many layers, spread evenly so that the others give their loads time. The rest come back."""
        wanted = {index * self.most // count for index in range(count)}
        if wanted == self._streamed.keys():
            return
        try:
            for place in self._streamed.keys() - wanted:
                self._streamed[place].wait()
                del self._streamed[place]
            frozen = frozen_matrices(self._layers)
            for place in sorted(wanted - self._streamed.keys()):
                if not self._send_away(place, frozen[place]):
                    break
        finally:
            self._hooks.close()
            for place in self._streamed:
                layer = self._layers[place]
                self._hooks.enter_context(layer.register_forward_pre_hook(partial(self._before_forward, place)))
                self._hooks.enter_context(layer.register_forward_hook(partial(self._after_forward, place)))

    def _send_away(self, place: int, weights: list[nn.Parameter]) -> bool:
        homes = {}
        for weight in weights:
            if (home := self._offloader.offload(weight.data)) is None:
                return False
            homes[weight] = home
        is_mapped = self._device.type == "cpu"
        self._streamed[place] = _Mapped(homes, self._offloader) if is_mapped else _Copied(homes, self._device)
        return True

    def _before_forward(self, place: int, *_: Any) -> None:
        self._need(place, direction=1)

    def _after_forward(self, place: int, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        before_the_backward_pass(output, partial(self._need, place, direction=-1))

    def _need(self, place: int, direction: int) -> None:
        if place not in self._streamed:
            return
        order = sorted(self._streamed)[::direction]
        at = order.index(place)
        upcoming = order[at + 1] if at + 1 < len(order) else order[at - 1]  # after the end, the pass turns round
        for other in self._streamed.keys() - {place, upcoming}:
            self._streamed[other].drop()
        self._streamed[place].wait()
        self._streamed[upcoming].start()


class _Mapped:
    """A layer's weights on a CPU, which computes on the mappings of their files."""

    def __init__(self, homes: dict[nn.Parameter, Tensor], offloader: Offloader) -> None:
        self.homes, self._offloader, self._is_in = homes, offloader, True
        for weight, home in homes.items():
            weight.data = home
        self.drop()
        trim_heap()  # where the weights have been

    def start(self) -> None:
        if not self._is_in:
            for home in self.homes.values():
                self._offloader.read_ahead(home)
        self._is_in = True

    wait = start  # the first read of a page waits for it

    def drop(self) -> None:
        if self._is_in:
            for home in self.homes.values():
                self._offloader.release(home)
        self._is_in = False


class _Copied:
    """A layer's weights on a GPU, which are copied in on a stream of their own.

    They always come into the same storage, which is empty in between, since a graph keeps views of it.
    """

    def __init__(self, homes: dict[nn.Parameter, Tensor], device: torch.device) -> None:
        self.homes, self._device, self._backend = homes, device, torch.get_device_module(device)
        self._copying, self._is_in = self._backend.Stream(device), False
        self._slots = {
            weight: weight.data if _is_alone_on(device, weight) else torch.empty_like(home, device=device)
            for weight, home in homes.items()
        }
        self._empty_the_slots()

    def start(self) -> None:
        if self._is_in:
            return
        for slot in self._slots.values():
            slot.untyped_storage().resize_(slot.nbytes)
        self._copying.wait_stream(self._backend.current_stream(self._device))  # which has last used that memory
        with self._backend.stream(self._copying):
            for weight, slot in self._slots.items():
                weight.data = slot.copy_(self.homes[weight], non_blocking=True)
        self._is_in = True

    def wait(self) -> None:
        self.start()
        self._backend.current_stream(self._device).wait_stream(self._copying)

    def drop(self) -> None:
        if self._is_in:
            self.wait()
            self._empty_the_slots()

    def _empty_the_slots(self) -> None:
        for weight, slot in self._slots.items():
            weight.data = self.homes[weight]
            slot.untyped_storage().resize_(0)
        self._is_in = False


def _is_alone_on(device: torch.device, weight: Tensor) -> bool:
    """Return whether a weight lies on a device in a storage of its own, which can then be emptied."""
    storage = weight.untyped_storage()
    return weight.device == device and storage.nbytes() == weight.nbytes and storage.resizable()


def is_supported_on(device_type: str) -> bool:
    return sys.platform == "linux" and device_type in ("cpu", "cuda")


def frozen_matrices(layers: Iterable[nn.Module]) -> list[list[nn.Parameter]]:
    """Return each layer's weights that can be streamed. Those in 8 bits cannot, as their layer keeps them elsewhere."""
    by_layer = [list(layer.parameters()) for layer in layers]
    uses = Counter(weight for weights in by_layer for weight in weights)

    def can_leave(weight: nn.Parameter) -> bool:
        is_plain = type(weight).__name__ in ("Parameter", "Params4bit")
        return is_plain and weight.ndim > 1 and not weight.requires_grad and uses[weight] == 1

    return [list(filter(can_leave, weights)) for weights in by_layer]


@contextmanager
def offloading_as_it_loads(folder: Path | None, offloader: Offloader) -> Iterator[None]:
    """Have transformers hold one matrix at a time. One that it leaves unconverted may stay in the model's files.

    Beside a GPU, pinned RAM comes first: only a copy from there lets the host go on.
    """
    files = {str(file.resolve()) for file in (folder.iterdir() if folder else ()) if file.suffix in _WEIGHT_FILES}
    thread = threading.current_thread()

    def offload(_module: nn.Module, _name: str, weight: nn.Parameter) -> None:
        if threading.current_thread() is not thread or weight.is_meta or weight.ndim < 2:
            return
        mappings = list(_mappings_of(files))
        if any(weight.data_ptr() in each for each in mappings) and not offloader.has_ram_for(weight.nbytes):
            offloader.adopt(weight.data)
        elif (home := offloader.offload(weight.data)) is not None:
            weight.data = home
        else:
            raise BadInput(
                f"model.offload: {offloader.folder} has too little room for the weights that are to be streamed. "
                "Make room there, or set XDG_CACHE_HOME to a folder on another disk."
            )
        for each in mappings:
            advise_on_pages(each, mmap.MADV_DONTNEED)

    with (
        register_module_parameter_registration_hook(offload),
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # its threads would convert all weights ahead
        patch("transformers.modeling_utils.caching_allocator_warmup"),  # which reserves the whole model on a GPU
    ):
        yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # for the copies to pinned RAM


def releasing_what_is_read(offloader: Offloader) -> AbstractContextManager[Any]:
    """Keep weights that are read while an adapter is made from adding up in RAM."""
    return register_module_parameter_registration_hook(lambda *_: offloader.release_all())


def _mappings_of(files: set[str]) -> Iterator[range]:
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        if name in files:
            yield range(*(int(address, 16) for address in addresses.split("-")))
