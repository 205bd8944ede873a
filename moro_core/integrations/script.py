"""What moro has to know of a user's script, whichever loop it has."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from moro_core.checkpoints.identity import Identity
from moro_core.config.changes import IMPLIED_BY_OLDER_CHECKPOINTS
from moro_core.engine.task import Backward
from moro_core.integrations.model import from_transformers, is_sharded, local_part
from moro_core.integrations.randomness import OwnGenerators, Randomness

RunLoss = Callable[[Any, Backward], Tensor]  # on a batch: hands the loss to `Backward`, and returns it
Undo = Callable[[], None]
_SIGNS_PER_TENSOR = 256
_SAMPLES_READ = 8


@dataclass(frozen=True)
class Loss:
    """A script's loss, for the batches of one step."""

    run: RunLoss
    remember: Callable[[], Undo] = lambda: lambda: None  # what else `run` changes, such as a count of tokens
    decode: Callable[[list[int]], str] | None = None
    run_with_twice_the_count: RunLoss | None = None  # if it is told the step's tokens, which it may divide by
    couples_samples: bool = False  # it is known to; any other loss is tried out
    other_models: Sequence[nn.Module] = ()  # that it calls on the same samples, such as a reference
    # For a loss that says nothing about the weights: what to check them by, given a batch and a sample's place in it.
    measure_instead: Callable[[Any, int], Tensor] | None = None


class Stateful(Protocol):
    """Anything whose state can be saved and loaded, such as a scheduler."""

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


@dataclass(frozen=True)
class Script:
    """The parts of a user's training loop."""

    folder: Path
    model: nn.Module
    optimizer: torch.optim.Optimizer
    total_steps: int
    steps_per_epoch: int  # 0: unknown, and likewise
    samples: int
    batch_size: int
    accumulation: int = 1
    first_step: int = 0
    dataset: Any = None
    loss_function: Any = None  # where the generators that the loss draws from are looked for
    also: Sequence[Stateful] = ()  # the user's own parts, which the loss may change
    scaler: torch.amp.GradScaler | None = None
    max_grad_norm: float = 0.0  # for an update that moro makes
    autocast: str = ""  # "bf16" or "fp16", if it is known
    is_compiled: bool = False
    ddp: DistributedDataParallel | None = None  # the wrapper around the model, if it has one
    ranks: int = 1  # the processes that train it
    other_models: Sequence[nn.Module] = ()  # that the loss may call
    trains_on_rewards: bool = False  # so its loss hovers around zero
    parts: Mapping[str, Stateful] = field(default_factory=dict)
    generators: Sequence[torch.Generator] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # of moro's, as the script has them
    mathematics: Mapping[str, Any] = field(default_factory=dict)  # what else a resumed run must share

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def is_distributed(self) -> bool:
        return self.ranks > 1 or is_sharded(self.model)

    @property
    def model_name(self) -> str:
        inner = from_transformers(self.model)
        return str(getattr(inner, "name_or_path", "") or type(inner or self.model).__name__)

    @property
    def learning_rate(self) -> float:
        """The learning rate before any schedule."""
        group = self.optimizer.param_groups[0]
        return float(group.get("initial_lr") or group.get("lr") or 1.0)

    @property
    def precision(self) -> str:
        names = {torch.bfloat16: "bf16", torch.float16: "fp16"}
        return self.autocast or names.get(next(self.model.parameters()).dtype, "fp32")

    def identity(self) -> Identity:
        """Return what a resumed run has to share. Trained weights do not count, since a new head is random."""
        digest = hashlib.sha256()
        for name, weight in self.model.named_parameters():
            digest.update(f"{name} {tuple(weight.shape)}".encode())
            if not weight.requires_grad and not weight.is_meta and weight.is_floating_point():
                values = local_part(weight).flatten()
                digest.update(values[:: max(1, len(values) // _SIGNS_PER_TENSOR)].signbit().cpu().numpy().tobytes())
        facts = {
            "the model": self.model_name,
            "the optimizer": type(self.optimizer).__name__,
            **{
                name: str(value)
                for name, value in self.optimizer.defaults.items()
                if name != "lr" and _is_a_choice(value)
            },
            "the learning rate": self.learning_rate,
            "the batch size": self.batch_size,
            "the accumulation": self.accumulation,
            "the number of samples": self.samples,
            "the saved state": ", ".join(self.parts),
            "the kind of device": self.device.type,
        }
        if self.is_distributed:
            facts["the ranks"] = f"{self.ranks} under {'DDP' if self.ddp else 'FSDP2'}"
        settings = {**IMPLIED_BY_OLDER_CHECKPOINTS, **facts, **self.mathematics}
        samples = _fingerprint_of(self.dataset, self.device)
        return Identity(
            settings, [], self.model_name, digest.hexdigest(), samples=samples, is_of_the_first_release=False
        )


def _is_a_choice(value: object) -> bool:
    """Return whether an optimizer's default counts. Loading a state adds flags that are off, and those do not."""
    return isinstance(value, int | float | tuple) and bool(value)


def _fingerprint_of(dataset: Any, device: torch.device) -> str:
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
