"""Each sample's loss at each step. There are too many for the journal, so they have a binary file of their own."""

import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import IO, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from moro_core.files import write_atomically
from moro_core.run.directory import RunDirectory
from moro_core.run.events import SampleLoss

_RECORD = np.dtype([*((name, "<u4") for name in ("step", "sample", "file", "line", "row", "targets")), ("loss", "<f4")])
_MOST_SAMPLES = 2**28  # a record with a higher number is damaged

Records = NDArray[Any]


class Sources(msgspec.Struct):
    """Where the samples of the records come from."""

    files: list[str] = []  # a record has a position in this list
    tokens: str | None = None  # their folder in the cache


class SampleLossWriter:
    """Adds each step's samples to the file, and removes those of the steps that a rollback has undone."""

    def __init__(self, run: RunDirectory, sources: Sources, warn: Callable[[str], None]) -> None:
        self._run, self._sources, self._warn = run, sources, warn
        self._numbers = {file: number for number, file in enumerate(sources.files)}
        self._next_step: int | None = None  # whose records belong at the file's end

    def write(self, step: int, losses: Sequence[SampleLoss]) -> None:
        rows = [
            (step, each.sample, self._numbers[each.file], each.line, each.row or 0, each.target_tokens, each.loss)
            for each in losses
        ]
        follows_on, self._next_step = step == self._next_step, None
        try:
            if not follows_on:
                self._run.sample_losses.parent.mkdir(exist_ok=True)
            with self._run.sample_losses.open("a+b") as file:
                if not follows_on:
                    file.truncate(_first_from(file, step) * _RECORD.itemsize)
                    if sources_of(self._run) != self._sources:
                        write_atomically(self._run.sample_sources, msgspec.json.encode(self._sources))
                file.write(np.array(rows, _RECORD).tobytes())
            self._next_step = step + 1
        except OSError as error:
            self._warn(f"The losses of single samples are not kept while they cannot be written: {error.strerror}")


def sources_of(run: RunDirectory) -> Sources:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(run.sample_sources.read_bytes(), type=Sources)
    return Sources()


def read_records(run: RunDirectory, first_step: int, last_step: int) -> Records:
    """Read the records of some steps. They are never mapped into memory, since a rollback shortens the file."""
    with _opened(run) as file:
        if not file:
            return np.empty(0, _RECORD)
        first, end = _first_from(file, first_step), _first_from(file, last_step + 1)
        file.seek(first * _RECORD.itemsize)
        records = np.fromfile(file, _RECORD, max(0, end - first))
    is_sound = np.isfinite(records["loss"]) & (records["targets"] > 0) & (records["sample"] < _MOST_SAMPLES)
    return records if is_sound.all() else records[is_sound]


@contextmanager
def _opened(run: RunDirectory) -> Iterator[IO[bytes] | None]:
    try:
        file = run.sample_losses.open("rb")
    except OSError:
        yield None
    else:
        with file:
            yield file


def _first_from(file: IO[bytes], step: int) -> int:
    """Return the position of the first record of `step` or a later one."""
    return bisect_left(range(_count(file)), step, key=lambda position: _step_at(file, position))


def _count(file: IO[bytes]) -> int:
    return os.fstat(file.fileno()).st_size // _RECORD.itemsize


def _step_at(file: IO[bytes], position: int) -> int:
    return int.from_bytes(os.pread(file.fileno(), 4, position * _RECORD.itemsize), "little")
