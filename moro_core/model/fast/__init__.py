"""Faster ways to the same gradient. None is trusted until it has matched the model's own loss and gradient."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from moro_core.config.settings import Settings
from moro_core.model.fast.paths import FastPath, candidates
from moro_core.model.fast.probe import Probe
from moro_core.model.language_model import LanguageModel
from moro_core.run.faults import Halt
from moro_core.text import first_line


class Checked(NamedTuple):
    """What the check of the fast paths has found."""

    sound: list[FastPath]
    failed: list[str]  # a notice for each path that has failed
    unavailable: list[str]  # a notice for each important one that could not be tried


def check(
    model: LanguageModel, settings: Settings, ran_out: Callable[[BaseException], bool], *, is_quantized: bool
) -> Checked:
    """Find the fast paths that give the model's own gradient, and leave them all off.

    Call it before a checkpoint is restored: the check overwrites a new adapter's zeros, and puts zeros back.
    """
    paths, unavailable = candidates(model, settings, model.device.type)
    checked = Checked([], [], unavailable)

    def unless_it_raises(attempt: Callable[[], str | None]) -> str | None:
        try:
            return attempt()
        except Exception as error:  # a model may raise anything at unusual inputs, and so may a kernel's build
            if isinstance(error, Halt) or ran_out(error):
                raise
            return first_line(error)

    def objection(to: Sequence[FastPath]) -> str | None:
        with ExitStack() as undo:
            return unless_it_raises(lambda: switch_on(to, undo)) or unless_it_raises(probe.objection)

    with Probe(model, is_quantized=is_quantized) as probe:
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
