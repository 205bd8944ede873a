"""Ranking a run's samples by their loss, in a way that is fair to early and to late steps."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moro_core.run.directory import RunDirectory
from moro_core.run.events import SampleLoss
from moro_core.run.sample_losses import Records, read_records, sources_of
from moro_core.run.state import RunState

_NEIGHBOURS = 32  # the samples from which the usual loss at one time is taken
_LEAST_SPREAD = 0.1  # or once most rows are known by heart, any tiny loss would stand out


class TrainedSample(SampleLoss, kw_only=True):
    """A sample at one of the steps that trained it."""

    step: int
    usual_loss: float  # the median of the samples that were trained at about that time
    hardness: float  # by how many typical deviations it lay above that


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
    samples = records["sample"].astype(np.intp)
    times = np.bincount(samples)
    means = np.where(times > 0, np.bincount(samples, hardness) / np.maximum(times, 1), -np.inf)
    is_listed = np.zeros(len(means), np.bool_)
    is_listed[np.argsort(-means, kind="stable")[:count]] = True
    candidates = np.flatnonzero(is_listed[samples])
    candidates = candidates[np.argsort(-hardness[candidates], kind="stable")]
    chosen = candidates[np.unique(samples[candidates], return_index=True)[1]]
    chosen = chosen[np.argsort(-means[samples[chosen]], kind="stable")]
    return list(_described(run, records[chosen], usual[chosen], means[samples[chosen]]))


def why_there_are_none(state: RunState, step: int | None) -> str:
    """Say why a step, or with None the whole run, has no samples on record. It is empty if the step trained none."""
    if state.script:
        return f"{state.script} gives one loss for a whole batch, so its samples have none of their own."
    if not state.step:
        return "The run is at step 0, so its model has learned from no row."
    if step and step > state.step:
        return f"The run is at step {state.step:,}, and has not trained step {step:,}."
    if step and (place := state.curve.place_of(step)) is not None and math.isnan(state.curve.losses[place]):
        return ""
    return "The losses of its samples were not kept: an earlier release has trained it, or the disk was full."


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
