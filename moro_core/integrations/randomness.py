"""The random state that a script's data order and dropout come from."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class Randomness:
    """Remembers the state at the last boundary between steps, and at the start of that epoch."""

    def __init__(self, device: torch.device, generators: Sequence[torch.Generator] = ()) -> None:
        self._device, self._generators = device, generators
        self._at_step = self._at_epoch = self.now()
        self.is_behind = False  # the run has gone back, and the data has yet to follow

    def now(self) -> list[Any]:
        on_device = [torch.get_device_module(self._device).get_rng_state(self._device)] if self._is_a_gpu else []
        of_torch = [torch.get_rng_state(), *on_device, *(each.get_state() for each in self._generators)]
        return [random.getstate(), np.random.get_state(), *of_torch]

    def return_to(self, state: list[Any]) -> None:
        of_python, of_numpy, of_the_cpu, *others = state
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_the_cpu)
        if self._is_a_gpu:
            torch.get_device_module(self._device).set_rng_state(others.pop(0), self._device)
        for generator, each in zip(self._generators, others, strict=True):
            generator.set_state(each)

    def mark(self) -> None:
        if not self.is_behind:
            self._at_step = self.now()

    def begin_step(self, *, opens_an_epoch: bool) -> None:
        """Just before its data is fetched."""
        if self.is_behind:
            self.return_to(self._at_step)
        self.is_behind = False
        if opens_an_epoch:
            self._at_epoch = self._at_step

    @contextmanager
    def replaying_the_epoch(self) -> Iterator[None]:
        """For going through its batches again, up to the one that is next."""
        self.return_to(self._at_epoch)
        yield
        self.begin_step(opens_an_epoch=False)

    def state_dict(self) -> dict[str, Any]:
        return {"step": self._at_step, "epoch": self._at_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._at_step, self._at_epoch, self.is_behind = state["step"], state["epoch"], True

    @property
    def _is_a_gpu(self) -> bool:
        return self._device.type != "cpu"
