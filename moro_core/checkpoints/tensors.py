"""A checkpoint's tensors, written and read a part at a time so that neither needs a second copy of the model."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from moro_core.checkpoints.folder import Checkpoint, Damaged
from moro_core.files import follow_the_umask, sha256

K = TypeVar("K")
_FILE_BYTES = 256 << 20
_FILE_BYTES_OF_A_SHARD = 32 << 20  # PyTorch's writer holds a file's content in RAM, twice


class Placement(NamedTuple):
    """Where a worker's rows lie in the whole tensor."""

    first_row: int
    whole_shape: torch.Size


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
    for number, names in enumerate(in_groups(tensors, _FILE_BYTES), start=1):
        save_file(
            {name: _checked(name, tensors[name]) for name in names}, path := folder / f"tensors-{number:03}.safetensors"
        )
        follow_the_umask(path)


def write_shard(
    folder: Path, rows: Mapping[str, tuple[Tensor, Placement]], position: int, size: int, beat: Callable[[], None]
) -> dict[str, str]:
    """Write one worker's part of a distributed checkpoint of PyTorch's, and return the checksums of its files.

    `dcp.save` would need the default process group, so its writer is driven from here. `beat` is a sign of life.
    """
    from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter  # slow, and only for a sharded run
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
    from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

    items, tensors = [], {name: tensor for name, (tensor, _) in rows.items()}
    for name, (tensor, (first_row, whole_shape)) in rows.items():
        offsets = torch.Size([first_row, *[0] * tensor.ndim][: tensor.ndim])
        chunk, properties = ChunkStorageMetadata(offsets, tensor.shape), TensorProperties.create_from_tensor(tensor)
        content = TensorWriteData(chunk, properties, whole_shape)
        items.append(WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=content))
    files = list(in_groups(tensors, _FILE_BYTES_OF_A_SHARD))
    # safetensors hangs or aborts if it runs out of memory, so that has to show here.
    torch.empty(3 * max(sum(tensors[name].nbytes for name in names) for names in files), dtype=torch.uint8)

    def resolve_data(item: WriteItem) -> Tensor:
        beat()
        return _checked(item.index.fqn, tensors[item.index.fqn])

    numbers = {name: number for number, names in enumerate(files, start=1) for name in names}
    writer = HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    plan = writer.prepare_global_plan([SavePlan(items)] * size)[position]
    planner: Any = SimpleNamespace(resolve_data=resolve_data)
    checksums = {}
    for name in sorted({each.storage_data.relative_path for each in writer.write_data(plan, planner).wait()}):
        beat()
        checksums[name] = sha256(folder / name)
    return checksums


def read_tensors(
    checkpoint: Checkpoint, prefix: str = "", rows: Mapping[str, range] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors whose names begin with `prefix`, on the CPU, however many workers have written them.

    With `rows`, yield only the tensors that it names, and only those rows of them.
    """
    opened = lru_cache(maxsize=1)(partial(safe_open, framework="pt"))
    places = defaultdict[str, list[tuple[Path, range]]](list)
    for path in checkpoint.tensor_files():
        placements = json.loads((opened(path).metadata() or {}).get("DCP_SHARDING_INFO", "{}"))
        for name in opened(path).keys():  # noqa: SIM118 (not a dict)
            if name.startswith(prefix) and (rows is None or name in rows):
                [length, *_] = opened(path).get_slice(name).get_shape() or [0]
                first = placements[name]["saved_offsets"][0] if length and placements else 0
                places[name].append((path, range(first, first + length)))
    for name, homes in places.items():
        (path, held), wanted = homes[0], rows[name] if rows else range(max(each.stop for _, each in homes))
        if held == wanted or not held:
            yield name, opened(path).get_tensor(name)
            continue
        parts = [
            opened(path).get_slice(name)[max(wanted.start - held.start, 0) : min(wanted.stop, held.stop) - held.start]
            for path, held in sorted(homes, key=lambda home: home[1].start)
            if held.start < wanted.stop and wanted.start < held.stop
        ]
        yield name, torch.cat(parts)


def _checked(name: str, tensor: Tensor) -> Tensor:
    if not is_finite(on_the_cpu := tensor.detach().cpu().contiguous()):
        raise Damaged(f"{name} is not finite")
    return on_the_cpu


def in_groups(tensors: Mapping[K, Tensor], most_bytes: int) -> Iterator[list[K]]:
    """Yield the tensors' keys in order, in groups of at most so many bytes. A larger tensor is a group of its own."""
    keys: list[K] = []
    size = 0
    for key, tensor in tensors.items():
        if keys and size + tensor.nbytes > most_bytes:
            yield keys
            keys, size = [], 0
        keys.append(key)
        size += tensor.nbytes
    yield keys
