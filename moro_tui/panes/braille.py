"""Curves in braille: each character cell is two dots wide and four high."""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_DOT_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])


def plot(xs: Floats, ys: Floats, width: int, height: int) -> NDArray[np.int64]:
    """Return the dots of each cell, for points scaled to 0..1 with `xs` ascending.

    A column of dots shows the least and the greatest of its points, so a one-step spike survives any length of run.
    """
    columns, rows = width * 2, height * 4
    dots = np.zeros((rows, columns), dtype=np.bool_)
    finite = np.isfinite(ys)
    if finite.any():
        x, y = np.rint(xs[finite] * (columns - 1)), (1 - ys[finite].clip(0, 1)) * (rows - 1)
        covered = np.arange(int(x[0]), int(x[-1]) + 1)
        line = np.interp(covered, x, y)
        joints = (line + np.concatenate([line[:1], line[:-1]])) / 2, (line + np.concatenate([line[1:], line[-1:]])) / 2
        top, bottom = np.minimum.reduce([line, *joints]), np.maximum.reduce([line, *joints])
        firsts = np.flatnonzero(np.diff(x, prepend=-1))
        at = x[firsts].astype(np.int64) - covered[0]
        top[at] = np.minimum(top[at], np.minimum.reduceat(y, firsts))
        bottom[at] = np.maximum(bottom[at], np.maximum.reduceat(y, firsts))
        row = np.arange(rows)[:, None]
        dots[:, covered] = (row >= np.rint(top)) & (row <= np.rint(bottom))
    cells: NDArray[np.int64] = (dots.reshape(height, 4, width, 2) * _DOT_BITS[None, :, None, :]).sum(axis=(1, 3))
    return cells


def glyph(bits: int) -> str:
    return chr(0x2800 + bits) if bits else " "


def part_between(xs: Floats, first: float, last: float) -> slice:
    # With whole numbers, numpy need not turn a million steps into floats.
    return slice(np.searchsorted(xs, math.ceil(first)), np.searchsorted(xs, math.floor(last), side="right"))


def between(xs: Floats, ys: Floats, first: float, last: float) -> tuple[Floats, Floats]:
    part = part_between(xs, first, last)
    return xs[part], ys[part]


def running_mean(xs: Floats, ys: Floats, span: int, points: int) -> tuple[Floats, Floats]:
    """Return the mean of the `span` values around each of a few evenly spread points."""
    at = np.linspace(0, len(xs) - 1, min(len(xs), points)).round().astype(np.int64)
    around = (ys[max(0, middle - span // 2) : middle + span // 2 + 1 : span // 256 + 1] for middle in at.tolist())
    finite = (values[np.isfinite(values)] for values in around)
    return xs[at], np.array([values.sum() / len(values) if len(values) else np.nan for values in finite])


def reduced(xs: Floats, ys: Floats, buckets: int) -> tuple[Floats, Floats]:
    """Return the least and the greatest of each bucket: all that a chart of that many columns can show."""
    if len(xs) <= 4 * buckets:
        return xs, ys
    starts = np.linspace(0, len(xs), 2 * buckets, endpoint=False).astype(np.int64)
    extremes = np.stack([np.fmin.reduceat(ys, starts), np.fmax.reduceat(ys, starts)], axis=1)
    return np.repeat(xs[(starts + np.append(starts[1:], len(xs)) - 1) // 2], 2), extremes.ravel()


def sparkline(ys: Floats, width: int) -> str:
    ys = ys[:: len(ys) // 10_000 + 1]
    ys = ys[np.isfinite(ys)]
    if not len(ys):
        return ""
    means = np.array([part.mean() for part in np.array_split(ys, min(width, len(ys)))])
    levels = (means - means.min()) / (np.ptp(means) or 1) * 7
    return "".join("▁▂▃▄▅▆▇█"[round(level)] for level in levels)
