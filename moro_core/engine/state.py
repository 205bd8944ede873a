"""The state that a step changes, and that a rollback restores."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from moro_core.checkpoints.folder import Checkpoint, Saved
from moro_core.checkpoints.tensors import are_finite, read_tensors
from moro_core.device.budget import MB
from moro_core.healing.damage import Reference
from moro_core.healing.spikes import LossHistory

_LONGEST_ADAM_MOVE = 4  # times the learning rate, whatever the gradient


class NoRoomForACopy(Exception):
    """RAM cannot hold a second copy of the trained weights."""


class TrainState(ABC):
    """The trained weights, their optimizer, the loss scaler, and the history of the loss.

    The state is dirty while the weights are those of no step: in the middle of an update or a restore, or while other
    weights are tried out. A dirty state is never saved.
    """

    def __init__(self, weights: dict[str, nn.Parameter], scaler: torch.amp.GradScaler, max_grad_norm: float) -> None:
        self.weights, self.history, self.is_dirty = weights, LossHistory(), False
        self._scaler, self._max_grad_norm = scaler, max_grad_norm
        self._scaler.scale(next(iter(weights.values())).new_zeros(()))  # a worker may get a gradient before a sample

    # The gradient and the update

    def begin_gradient(self, target_tokens: int) -> None:
        """Start on the gradient of a mean over so many target tokens."""
        self.discard_gradients()

    def end_gradient(self) -> None:  # noqa: B027 (most states have nothing to do)
        """Note that the last backward pass has run. A sharded state may raise `GradientAbandoned` up to here."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss`, times the loss scale."""
        self._scaler.scale(loss).backward()

    def gradients(self) -> list[Tensor]:
        """Return the gradients of the weights that have one."""
        return [weight.grad for weight in self.weights.values() if weight.grad is not None]

    def discard_gradients(self) -> None:
        """Free the gradients."""
        for weight in self.weights.values():
            weight.grad = None

    @contextmanager
    def gradients_set_aside(self) -> Iterator[None]:
        """Keep the gradients safe from whatever runs meanwhile."""
        gradients = [(weight, weight.grad) for weight in self.weights.values()]
        self.discard_gradients()
        try:
            yield
        finally:
            for weight, gradient in gradients:
                weight.grad = gradient

    @abstractmethod
    def gradient_norm(self) -> float:
        """Return the norm of the unscaled gradient. Call it once a gradient: in fp16 it also adapts the loss scale."""

    @abstractmethod
    def update(self, learning_rate: float, gradient_norm: float) -> None:
        """Clip the gradient, and step the optimizer."""

    def note_loss(self, loss: float, gradient_norm: float) -> None:
        """Add a step that has been applied to the history."""
        self.history = self.history.after(loss, gradient_norm)

    def note_check(self, reference: Reference) -> None:
        """Put the latest record of the reference rows into the history."""
        self.history = replace(self.history, reference=reference)

    @property
    def can_scale_down(self) -> bool:
        """Whether an overflow can still be answered by a lower loss scale."""
        return self._scaler.get_scale() >= 1 and self._scaler.is_enabled()

    def _clip(self, gradient_norm: float) -> None:
        if self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.weights.values(), self._max_grad_norm, torch.tensor(gradient_norm))

    # Saving and restoring

    @abstractmethod
    def tensors(self, *, with_moments: bool = True) -> dict[str, Tensor]:
        """Return the live tensors of the weights and the optimizer. A weight's name begins with `weight/`."""

    def outline(self) -> Any:
        """Return what a checkpoint must hold beside the tensors, as JSON."""
        return None

    def scaler_state(self) -> dict[str, Any]:
        """Return the state of the loss scaler, which is empty outside fp16."""
        return self._scaler.state_dict()

    def load_scaler_state(self, scaler: dict[str, Any]) -> None:
        """Put the loss scaler back into a state that `scaler_state` has returned."""
        if scaler:
            self._scaler.load_state_dict(scaler)

    def load_history(self, history: LossHistory) -> None:
        """Take on the history of the loss from another worker."""
        self.history = history

    def restore(self, saved: Saved) -> None:
        """Go back to a checkpoint."""
        self.mark_dirty()
        self._load_tensors(read_tensors(saved.checkpoint), saved.state.outline)
        self.load_scaler_state(saved.state.scaler)
        self.load_history(saved.state.history)
        self.mark_clean()

    @abstractmethod
    def _load_tensors(self, tensors: Iterable[tuple[str, Tensor]], outline: Any) -> None: ...

    def mark_dirty(self) -> None:
        """Note that the weights are about to be those of no step."""
        self.is_dirty = True

    def mark_clean(self) -> None:
        """Note that the weights are those of a step again."""
        self.is_dirty = False

    # Looking at the weights

    @property
    def is_finite(self) -> bool:
        """Whether every trained value is a number."""
        return are_finite(self.weights.values())

    @property
    def weights_mb(self) -> float:
        """The size of the trained weights, and so also that of their gradients."""
        return sum(weight.nbytes for weight in self.weights.values()) / MB

    @property
    def lazy_optimizer_mb(self) -> float:
        """The size of the optimizer's state so far, if the optimizer allocates that in its first update."""
        return 0.0

    def longest_move(self, learning_rate: float, gradient_norm: float) -> float:
        """Return the furthest that one update can move any one value."""
        return _LONGEST_ADAM_MOVE * learning_rate

    @torch.no_grad()
    def largest_change_since(self, checkpoint: Checkpoint) -> float:
        """Return the furthest that any one value has moved since a checkpoint."""
        changes = ((weight - saved.to(weight)).abs_() for weight, saved in self._beside(checkpoint) if weight.numel())
        return max((float(change.max()) for change in changes), default=0.0)

    @torch.no_grad()
    def move_towards(self, checkpoint: Checkpoint, keep: float) -> None:
        """Shrink each weight's distance from its value in a checkpoint to the share `keep`, in place."""
        self.mark_dirty()
        for weight, saved in self._beside(checkpoint):
            if keep:
                weight.lerp_(saved.to(weight), 1 - keep)
            else:
                weight.copy_(saved)

    @contextmanager
    def weights_put_back(self, spare_ram_mb: float) -> Iterator[None]:
        """Let the weights be changed for a while, and then restore them bit for bit."""
        if self.weights_mb > spare_ram_mb:
            raise NoRoomForACopy
        try:
            copies = {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}
        except (RuntimeError, MemoryError):
            raise NoRoomForACopy from None
        was_dirty = self.is_dirty
        try:
            yield
        finally:
            for name, value in copies.items():
                self.weights[name].detach().copy_(value)
            self.is_dirty = was_dirty

    def _beside(self, checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
        for key, saved in read_tensors(checkpoint, prefix="weight/"):
            if (weight := self.weights.get(key.removeprefix("weight/"))) is not None:
                yield weight, saved
