"""The random state that a script's data order and dropout come from."""

import inspect
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import torch

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_DEEPEST, _LONGEST = 4, 256  # of the attributes and collections that are searched for them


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

    def seed(self) -> None:
        """Put every generator but the loader's into one fixed state."""
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if self._is_a_gpu:
            state = torch.Generator(self._device).manual_seed(0).get_state()
            torch.get_device_module(self._device).set_rng_state(state, self._device)

    def mark(self) -> None:
        if not self.is_behind:
            self._at_step = self.now()

    def begin_step(self, *, opens_an_epoch: bool) -> None:
        """Prepare a step just before its data is fetched. After a rollback, that restores the random state."""
        if self.is_behind:
            self.return_to(self._at_step)
        self.is_behind = False
        if opens_an_epoch:
            self._at_epoch = self._at_step

    @contextmanager
    def replaying_the_epoch(self) -> Iterator[None]:
        """Give the epoch's batches their random state again, while the loader is taken up to the next one."""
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


class OwnGenerators:
    """The random generators that a script has made itself, as far as they can be reached from `roots`."""

    def __init__(self, roots: Iterable[Any]) -> None:
        seen, level = dict[int, Any](), list(roots)
        for _ in range(_DEEPEST + 1):
            fresh = {id(each): each for each in level if id(each) not in seen}
            seen |= fresh
            level = [part for each in fresh.values() for part in _parts_of(each)]
        found = (each for each in seen.values() if issubclass(type(each), _GENERATORS))
        self._generators = [each for each in found if not isinstance(each, random.SystemRandom)]

    def now(self) -> list[Any]:
        return list(map(_state_of, self._generators))

    def return_to(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            elif isinstance(generator, random.Random):
                generator.setstate(state)
            else:
                generator.set_state(state)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _parts_of(value: Any) -> list[Any]:
    """Return what `value` refers to: its items, its attributes, or the variables that a function uses."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return [*(value.values() if kind is dict else value)] if len(value) <= _LONGEST else []
    if kind is partial:
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable that has no value yet
            used = inspect.getclosurevars(value)
            return [*used.nonlocals.values(), *used.globals.values(), *(value.__defaults__ or ())]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
    return list(attributes.values()) if isinstance(attributes, Mapping) else []
