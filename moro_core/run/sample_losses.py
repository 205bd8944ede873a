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
from moro_core.run.state import RunState

_RECORD = np.dtype([*((name, "<u4") for name in ("step", "sample", "file", "line", "row", "targets")), ("loss", "<f4")])
_NEIGHBOURS = 32  # the samples from which the usual loss at one time is taken
_LEAST_SPREAD = 0.1  # or once most rows are known by heart, any tiny loss would stand out

Records = NDArray[Any]


class Sources(msgspec.Struct):
    """Where the samples of the records come from."""

    files: list[str] = []  # a record has a position in this list
    tokens: str | None = None  # their folder in the cache


class TrainedSample(SampleLoss, kw_only=True):
    """A sample at one of the steps that trained it."""

    step: int
    usual_loss: float  # the median of the samples that were trained at about that time
    hardness: float  # by how many typical deviations it lay above that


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
                write_atomically(self._run.sample_sources, msgspec.json.encode(self._sources))
            with self._run.sample_losses.open("a+b") as file:
                if not follows_on:
                    file.truncate(_first_from(file, step) * _RECORD.itemsize)
                file.write(np.array(rows, _RECORD).tobytes())
            self._next_step = step + 1
        except OSError as error:
            self._warn(f"The losses of single samples are not kept while they cannot be written: {error.strerror}")


def sources_of(run: RunDirectory) -> Sources:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(run.sample_sources.read_bytes(), type=Sources)
    return Sources()


def samples_of_step(run: RunDirectory, step: int) -> list[TrainedSample]:
    """Return the samples of a step, the highest loss first."""
    records = read_records(run, step, step)
    records = records[np.argsort(-records["loss"], kind="stable")]
    usual, hardness = _against_their_neighbours(records["loss"], max(1, len(records)))
    return list(_described(run, records, usual, hardness))


def hardest_samples(run: RunDirectory, last_step: int, count: int) -> list[TrainedSample]:
    """Return the samples whose loss lay furthest above that of the others at the time, on average over the epochs.

    Each comes with the step at which it stood out most. By the loss alone, the first steps would fill the list.
    """
    records = read_records(run, 1, last_step)
    usual, hardness = _against_their_neighbours(records["loss"], _NEIGHBOURS)
    samples, of_record, times = np.unique(records["sample"], return_inverse=True, return_counts=True)
    means = np.bincount(of_record, hardness, len(samples)) / times
    hardest = np.argsort(-means, kind="stable")[:count]
    candidates = np.flatnonzero(np.isin(of_record, hardest))
    candidates = candidates[np.argsort(-hardness[candidates], kind="stable")]
    _, firsts = np.unique(of_record[candidates], return_index=True)
    chosen = candidates[firsts]
    chosen = chosen[np.argsort(-means[of_record[chosen]], kind="stable")]
    return list(_described(run, records[chosen], usual[chosen], means[of_record[chosen]]))


def steps_that_trained(run: RunDirectory, last_step: int, samples: Sequence[int]) -> list[int]:
    records = read_records(run, 1, last_step)
    return [int(step) for step in np.unique(records["step"][np.isin(records["sample"], samples)])]


def first_step_on_record(run: RunDirectory) -> int | None:
    """Return the first step whose samples were kept. It is later than 1 in a run that an older release began."""
    with _opened(run) as file:
        return _step_at(file, 0) if file and _count(file) else None


def why_there_are_none(run: RunDirectory, state: RunState, step: int | None) -> str:
    """Say why a step, or with None the whole run, has no samples on record. A step may also just have had none."""
    if state.script:
        return f"{state.script} gives one loss for a whole batch, so its samples have none of their own."
    if not state.step:
        return "No step has been trained yet."
    if step and step > state.step:
        return f"The run is at step {state.step:,}, and has not trained step {step:,}."
    if (first := first_step_on_record(run)) is None:
        return "The losses of its samples were not kept. An earlier release of moro has trained it, or they were lost."
    return f"The losses of its samples are kept from step {first:,} on." if (step or 0) < first else ""


def _against_their_neighbours(losses: NDArray[Any], neighbours: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the usual loss around each position, and how many typical deviations each loss lies above it."""
    usual = _running_median(losses, neighbours)
    spread = _running_median(np.abs(losses - usual), neighbours)
    return usual, (losses - usual) / (spread + _LEAST_SPREAD)


def _running_median(values: NDArray[Any], size: int) -> NDArray[Any]:
    """Return the medians of blocks of `size` values, joined by straight lines."""
    if not (size := min(size, len(values))):
        return values
    blocks = values[: len(values) // size * size].reshape(-1, size)
    middles = (np.arange(len(blocks)) + 0.5) * size - 0.5
    return np.asarray(np.interp(np.arange(len(values)), middles, np.median(blocks, axis=1)), np.float32)


def _described(
    run: RunDirectory, records: Records, usual: NDArray[Any], hardness: NDArray[Any]
) -> Iterator[TrainedSample]:
    files = dict(enumerate(sources_of(run).files))
    for record, usual_loss, excess in zip(records.tolist(), usual.tolist(), hardness.tolist(), strict=True):
        step, sample, file, line, row, target_tokens, loss = record
        yield TrainedSample(
            sample=sample,
            file=files.get(file, "unknown"),
            line=line,
            row=row or None,
            loss=round(loss, 6),
            target_tokens=target_tokens,
            step=step,
            usual_loss=round(usual_loss, 6),
            hardness=round(excess, 3),
        )


def read_records(run: RunDirectory, first_step: int, last_step: int) -> Records:
    """Read the records of some steps. They are never mapped into memory, since a rollback shortens the file."""
    with _opened(run) as file:
        if not file:
            return np.empty(0, _RECORD)
        first, end = _first_from(file, first_step), _first_from(file, last_step + 1)
        file.seek(first * _RECORD.itemsize)
        records = np.fromfile(file, _RECORD, max(0, end - first))
    is_sound = np.isfinite(records["loss"]) & (records["targets"] > 0)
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
