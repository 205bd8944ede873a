"""Faster ways to the same gradient. None is trusted until it has matched the model's own loss and gradient."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moro_core.config.settings import Settings
from moro_core.data.samples import Sample
from moro_core.model.fast.paths import FastPath, candidates
from moro_core.model.inputs import Branch, shared_tokens
from moro_core.model.language_model import LanguageModel
from moro_core.model.probe import Probe, objection_or_error

# The probe's tokens as short rows, so that a fault at the start of a row changes most of it.
# The first row has no target, so any gradient for it has leaked from the next one. The others begin alike, two by two.
_ROWS = ([0, 1, 2], [3, 4, 5, 6, 7], [3, 4, 5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15], [8, 9, 10, 11, 16, 17])
_FIRST_TARGETS, _PREFIX_LENGTH = (3, 2, 2, 1, 1), 3


class Checked(NamedTuple):
    """What the check of the fast paths has found."""

    sound: list[FastPath]
    failed: list[str]  # a notice for each path that has failed
    unavailable: list[str]  # a notice for each important one that could not be tried


def check(model: LanguageModel, settings: Settings, ran_out: Callable[[BaseException], bool]) -> Checked:
    """Find the fast paths that give the model's own gradient, and leave them all off."""
    paths, unavailable = candidates(model, settings, model.device.type)
    checked = Checked([], [], unavailable)
    unless_it_raises = partial(objection_or_error, ran_out=ran_out)

    def objection(to: Sequence[FastPath]) -> str | None:
        with ExitStack() as undo:
            return unless_it_raises(lambda: switch_on(to, undo)) or unless_it_raises(lambda: probe.objection(_ROWS[0]))

    with Probe(model.inner, partial(_run_a_few_rows, model), model.dtype) as probe:
        if why := unless_it_raises(probe.record_the_models_own_pass):
            return Checked([], [f"This model trains without the fast paths, which cannot be checked on it ({why})"], [])
        if not objection(paths):
            return checked._replace(sound=paths)
        path: FastPath | None
        for path in paths:
            while path and (why := objection([*checked.sound, path])):
                checked.failed.append(f"{path.without} ({why})")
                path = path.fallback
            if path:
                checked.sound.append(path)
    return checked


def switch_on(paths: Sequence[FastPath], undo: ExitStack) -> None:
    """Apply fast paths, until `undo` is closed."""
    for path in paths:
        path.apply(undo)


def _run_a_few_rows(model: LanguageModel, ids: NDArray[np.int32]) -> Tensor:
    rows = [Sample(0, ids[row], np.arange(len(row)) >= first) for row, first in zip(_ROWS, _FIRST_TARGETS, strict=True)]
    prefix = model.compute_prefix(rows[-1], _PREFIX_LENGTH) if model.shares_prefixes else None
    micro_batches = [rows]
    if prefix:
        branch = Branch(0, rows[2].ids, rows[2].targets, shared_tokens(rows[1], rows[2]))
        micro_batches = [[*rows[:2], branch], [prefix.followed_by(row) for row in rows[3:]]]
    loss = torch.stack([model.losses_in_this_mode(each)[0] for each in micro_batches]).sum()
    loss.backward()
    if prefix:
        prefix.backward()
    return loss
