"""A fingerprint of a script's data, so that a run is not resumed on other data of the same size."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from moro_core.integrations.randomness import OwnGenerators, Randomness

_SAMPLES_READ = 8


def fingerprint_of(dataset: Any, device: torch.device) -> str:
    """Return a checksum of a few samples. It is empty for a stream, and for samples that differ on a second reading."""
    if isinstance(dataset, IterableDataset):
        return ""
    randomness, own = Randomness(device), OwnGenerators([dataset])
    attributes = getattr(dataset, "__dict__", {})
    before = randomness.now(), own.now(), dict(attributes)
    try:
        places = sorted({int(place) for place in np.linspace(0, len(dataset) - 1, _SAMPLES_READ)})
        first, second = (hashlib.sha256(b"".join(bytes_of([dataset[each] for each in places]))) for _ in range(2))
    except Exception:  # it may have no length, or take other keys
        return ""
    finally:
        randomness.return_to(before[0])
        own.return_to(before[1])
        attributes.clear()  # of a counter, or of a file that each of the loader's workers has to open for itself
        attributes.update(before[2])
    return first.hexdigest() if first.digest() == second.digest() else ""


def bytes_of(value: Any) -> Iterator[bytes]:
    """Yield the content of the tensors, numbers and texts in `value`. Other objects may print as an address."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        flat = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
        yield flat.view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, str | bytes | int | float):
        yield ascii(value).encode()
    elif isinstance(value, Mapping | list | tuple):
        for part in [value[key] for key in sorted(value, key=str)] if isinstance(value, Mapping) else value:
            yield from bytes_of(part)
