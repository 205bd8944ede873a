"""One checkpoint on disk. Reading this much of it needs no torch."""

import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from moro_core.checkpoints.identity import Identity
from moro_core.errors import BadInput
from moro_core.files import set_aside, sha256, write_atomically
from moro_core.healing.spikes import LossHistory
from moro_core.healing.state import HealingState
from moro_core.run.events import SampleTouched

FORMAT_VERSION = 2
_FORMAT_WITHOUT_SHARDS = 1  # which older releases still open
_STATE, _MANIFEST, _SOUND, _CERTIFICATE = "state.json", "manifest.json", "sound", "certified"


class SavedState(msgspec.Struct):
    """What a checkpoint holds beside its tensors."""

    step: int
    identity: Identity
    history: LossHistory
    healing: HealingState = msgspec.field(name="lessons")
    scaler: dict[str, Any]
    touched: list[SampleTouched]
    capacity: dict[str, tuple[float, float]] = {}  # what the ladder has measured, by the conditions that it holds for
    outline: Any = None  # of a script's state, which names its tensors


class _Manifest(msgspec.Struct):
    format: int
    files: dict[str, str] = {}  # SHA-256 by name


class Damaged(Exception):
    """What is wrong with a checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @classmethod
    def at(cls, folder: Path, step: int) -> "Checkpoint":
        return cls(folder / f"step-{step:06}")

    @classmethod
    def all_in(cls, folder: Path) -> list["Checkpoint"]:
        """Return the checkpoints in a folder, oldest first."""
        found = (cls(path) for path in folder.glob("step-*") if re.fullmatch(r"step-\d{6,}", path.name))
        return sorted(found, key=lambda checkpoint: checkpoint.step)

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def size_mb(self) -> float:
        return sum(file.stat().st_size for file in self.path.iterdir()) / 2**20

    @property
    def has_manifest(self) -> bool:
        return (self.path / _MANIFEST).is_file()

    @property
    def certified(self) -> bool:
        return (self.path / _CERTIFICATE).exists()

    @property
    def awaits_its_certificate(self) -> bool:
        return (self.path / _SOUND).exists()

    def mark_as_sound(self) -> None:
        (self.path / _SOUND).touch()

    def certify(self) -> None:
        write_atomically(self.path / _CERTIFICATE, b"")
        (self.path / _SOUND).unlink(missing_ok=True)

    def put_away(self) -> None:
        """Move a damaged checkpoint aside for inspection, or delete it if the disk is too full for that."""
        try:
            set_aside([self.path], self.path.parent)
        except OSError:
            shutil.rmtree(self.path, ignore_errors=True)

    def seal(self, state: bytes, shard_checksums: Mapping[str, str] | None = None) -> None:
        """Add the state and the checksums to a folder that holds the tensors. Each worker has summed its own shard."""
        (self.path / _STATE).write_bytes(state)
        if shard_checksums:
            manifest = _Manifest(FORMAT_VERSION, {**shard_checksums, _STATE: sha256(self.path / _STATE)})
        else:
            manifest = _Manifest(
                _FORMAT_WITHOUT_SHARDS, {each.name: sha256(each) for each in sorted(self.path.iterdir())}
            )
        (self.path / _MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))

    def verified(self) -> SavedState:
        """Return the state, once every file has been found to match its checksum."""
        try:
            for name, checksum in self._manifest().files.items():
                if sha256(self.path / name) != checksum:
                    raise Damaged(f"{name} does not match its checksum")
            return msgspec.json.decode((self.path / _STATE).read_bytes(), type=SavedState)
        except OSError as error:
            raise Damaged(f"cannot read {Path(error.filename or self.path).name}: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Damaged(f"its JSON is broken: {error}") from None

    def identity(self) -> Identity | None:
        """Return the identity of the run at once, with no file verified, or None if it cannot be read."""
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode((self.path / _STATE).read_bytes(), type=SavedState).identity
        return None

    def tensor_files(self) -> list[Path]:
        return [self.path / name for name in self._manifest().files if name.endswith(".safetensors")]

    def _manifest(self) -> _Manifest:
        manifest = msgspec.json.decode((self.path / _MANIFEST).read_bytes(), type=_Manifest)
        if manifest.format > FORMAT_VERSION:
            raise BadInput(f"{self.path} was written by a newer moro. Upgrade moro to open it.")
        if _STATE not in manifest.files:
            raise Damaged(f"{_MANIFEST} does not list its files")
        return manifest


class Saved(NamedTuple):
    """A checkpoint that has been verified, and the state that was read from it."""

    checkpoint: Checkpoint
    state: SavedState

    @property
    def step(self) -> int:
        return self.state.step
