"""A checkpoint's tensors, written and read a part at a time so that neither needs a second copy of the model."""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from moro_core.checkpoints.folder import Checkpoint, Damaged
from moro_core.files import follow_the_umask

_SHARD_BYTES = 256 << 20


def is_finite(tensor: Tensor) -> bool:
    """Return whether all values are finite, from the extremes, which need no temporary of the tensor's size."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    return bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def are_finite(tensors: Iterable[Tensor]) -> bool:
    """Return whether all values of many tensors are finite, with one wait for a GPU."""
    values = (each.coalesce().values() if each.is_sparse else each for each in tensors)
    floats = [each for each in values if each.is_floating_point() and each.numel()]
    if all(each.is_cpu for each in floats):  # where the norm below is many times slower
        return all(map(is_finite, floats))
    return math.isfinite(torch.nn.utils.get_total_norm(floats, math.inf))


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    for number, names in enumerate(_shards(tensors), start=1):
        shard = {name: tensors[name].detach().cpu().contiguous() for name in names}
        if broken := next((name for name, tensor in shard.items() if not is_finite(tensor)), None):
            raise Damaged(f"{broken} is not finite")
        save_file(shard, path := folder / f"tensors-{number:03}.safetensors")
        follow_the_umask(path)


def read_tensors(checkpoint: Checkpoint, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors whose names begin with `prefix`, on the CPU."""
    for path in checkpoint.tensor_files():
        with safe_open(path, framework="pt") as shard:
            names = [name for name in shard.keys() if name.startswith(prefix)]  # noqa: SIM118 (not a dict)
            yield from ((name, shard.get_tensor(name)) for name in names)


def _shards(tensors: Mapping[str, Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size = 0
    for name, tensor in tensors.items():
        if names and size + tensor.nbytes > _SHARD_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names
