"""Faster ways to the same gradient. None is trusted until it has matched the model's own loss and gradient."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from moro_core.config.settings import Settings
from moro_core.model.fast.paths import FastPath, candidates
from moro_core.model.fast.probe import Probe
from moro_core.model.language_model import LanguageModel
from moro_core.run.faults import Halt
from moro_core.text import first_line


def switch_on(
    model: LanguageModel, settings: Settings, ran_out: Callable[[BaseException], bool], *, is_quantized: bool
) -> list[str]:
    """Switch on the fast paths that pass their check, and return a notice for each that stays off.

    Call it before a checkpoint is restored: the check overwrites a new adapter's zeros, and puts zeros back.
    """
    paths, notices = candidates(model, settings, model.device.type)
    with Probe(model, is_quantized=is_quantized) as probe:

        def objection(to: Sequence[FastPath]) -> str | None:
            with ExitStack() as undo:
                for path in to:
                    path.apply(undo)
                try:
                    return probe.objection()
                except Exception as error:  # a model's code may raise anything at inputs that it does not expect
                    if isinstance(error, Halt) or ran_out(error):
                        raise
                    return first_line(error)

        sound = paths
        if objection(paths):
            sound = []
            for path in paths:
                if why := objection([*sound, path]):
                    notices.append(f"{path.without} ({why})")
                else:
                    sound.append(path)
    for path in sound:
        path.apply(ExitStack())
    return notices
