"""The `TrainState` of a worker that trains a shard of all the weights."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import Tensor, nn

from moro_core.checkpoints.folder import Checkpoint, Damaged, Saved
from moro_core.checkpoints.tensors import Placement, read_tensors, write_shard
from moro_core.config.settings import TrainingSettings
from moro_core.distributed.voting import ShardedGroup
from moro_core.engine.state import NoRoomForACopy
from moro_core.model.sharding import ShardedModel
from moro_core.recipes.adamw import AdamWState
from moro_core.text import first_line


class ShardedState(AdamWState):
    """AdamW on this worker's rows of each weight. On the leader it stands for the whole, and calls on the others.

    The gradient is allocated once, since other workers add to it at any time.
    """

    def __init__(
        self,
        model: ShardedModel,
        group: ShardedGroup,
        checkpoint_folder: Path,
        settings: TrainingSettings,
        *,
        scales_loss: bool,
    ) -> None:
        self._model, shards = model, model.trained_shards()
        self._shards = {name: shard for name, shard in shards.items() if shard.rows}
        weights = {name: nn.Parameter(shard.values) for name, shard in self._shards.items()}
        super().__init__(weights, settings, scales_loss=scales_loss)
        self._group, self._folder, self._set_aside = group, checkpoint_folder, ExitStack()
        self._trained_values = sum(shard.whole_shape.numel() for shard in shards.values())
        self.has_unsaved_steps = False
        group.register_procedures(self._own_norm, self._own_is_finite, self._own_largest_change, self._move_own_towards)
        group.register_procedures(self._write_own, self._restore_own, self._set_own_aside, self._put_own_back)

    @property
    def shards(self) -> int:
        return self._group.size

    @property
    def trained_values(self) -> int:
        return self._trained_values

    @property
    def lazy_gradients_mb(self) -> float:
        return 0.0

    # The gradient and the update

    def begin_gradient(self, target_tokens: int) -> None:
        super().begin_gradient(target_tokens)
        self._group.begin_gradient(target_tokens)

    def end_gradient(self) -> None:
        self._group.end_gradient()
        for name, weight in self.weights.items():
            weight.grad = self._shards[name].gradient

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._group.give_up_gradient()
        self._model.reset()

    def gradient_norm(self) -> float:
        """Return the norm of the whole gradient. A follower, which is told that, only unscales its own shard."""
        if self._group.position:
            return super().gradient_norm()
        norm = math.hypot(*self._group.on_every_worker(self._own_norm)) / self._scaler.get_scale()
        if not math.isfinite(norm):
            self.gradients()[0].fill_(math.nan)  # the loss scaler sees only this worker's shard
        super().gradient_norm()
        return norm

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        self.has_unsaved_steps = True
        super().update(learning_rate, gradient_norm)

    # What the leader does with the whole

    def write_shards(self, folder: Path) -> dict[str, str]:
        """Have each worker write its shard into a folder, and return the files' checksums."""
        answers = self._group.on_every_worker(self._write_own, self._as_all_see(folder), self.history.count > 0)
        if problem := next((each for each in answers if isinstance(each, str)), None):
            raise Damaged(problem)
        self.has_unsaved_steps = False
        return {name: checksum for each in answers for name, checksum in each.items()}

    def restore(self, saved: Saved) -> None:
        self.mark_dirty()
        self._group.on_every_worker(self._restore_own, self._as_all_see(saved.checkpoint.path))
        self.load_scaler_state(saved.state.scaler)
        self.load_history(saved.state.history)
        self.has_unsaved_steps = False
        self.mark_clean()

    @property
    def is_finite(self) -> bool:
        return all(self._group.on_every_worker(self._own_is_finite))

    def largest_change_since(self, checkpoint: Checkpoint) -> float:
        return float(max(self._group.on_every_worker(self._own_largest_change, self._as_all_see(checkpoint.path))))

    def move_towards(self, checkpoint: Checkpoint, keep: float) -> None:
        self._group.on_every_worker(self._move_own_towards, self._as_all_see(checkpoint.path), keep)

    @contextmanager
    def weights_put_back(self, spare_ram_mb: float) -> Iterator[None]:
        try:
            if not all(self._group.on_every_worker(self._set_own_aside, spare_ram_mb / self.shards)):
                raise NoRoomForACopy
            yield
        finally:
            self._group.on_every_worker(self._put_own_back)

    def _as_all_see(self, path: Path) -> str:
        """Return a path from the checkpoints' folder, if it is in there: machines may mount that in other places."""
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path.absolute())

    # What each worker does with its shard

    def _own_norm(self) -> float:
        return float(nn.utils.get_total_norm(self.gradients()))

    def _own_is_finite(self) -> bool:
        return super().is_finite

    def _own_largest_change(self, checkpoint: str) -> float:
        return super().largest_change_since(Checkpoint(self._folder / checkpoint))

    def _move_own_towards(self, checkpoint: str, keep: float) -> None:
        super().move_towards(Checkpoint(self._folder / checkpoint), keep)

    def _set_own_aside(self, spare_ram_mb: float) -> bool:
        try:
            self._set_aside.enter_context(super().weights_put_back(spare_ram_mb))
        except NoRoomForACopy:
            return False
        return True

    def _put_own_back(self) -> None:
        self._set_aside.close()

    def _write_own(self, folder: str, with_moments: bool) -> dict[str, str] | str:
        """Return the checksums of the files, or else why they could not be written."""
        position, rows = self._group.position, {}
        for key, tensor in self.tensors(with_moments=with_moments).items():
            shard = self._shards[key.partition("/")[2]]
            if tensor.ndim:
                rows[key] = tensor, Placement(shard.rows.start, shard.whole_shape)
            elif not position:  # a count of steps, which all have alike
                rows[key] = tensor, Placement(0, tensor.shape)
        try:
            return write_shard(self._folder / folder, rows, position, self.shards, self._group.heartbeat.beat)
        except (OSError, Damaged, MemoryError, RuntimeError) as error:
            return first_line(error)

    def _restore_own(self, checkpoint: str) -> None:
        self._load_tensors(self._read(Checkpoint(self._folder / checkpoint)), None)

    def _read(self, checkpoint: Checkpoint, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
        rows = {key: self._shards[key.partition("/")[2]].rows for key in self.tensors()}
        for name_and_tensor in read_tensors(checkpoint, prefix, rows):
            self._group.heartbeat.beat()
            yield name_and_tensor
