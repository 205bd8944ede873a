"""Several runs side by side: which is best, in which settings they differ, and whether their losses compare."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

import msgspec

from moro_core.config.resolve import validate_alone
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState
from moro_core.run.verdict import best_validation, is_clearly_above, validation_figures, verdict_of
from moro_core.text import setting_text

_OF_NO_EFFECT = {"project.name", "training.output_dir", "training.checkpoint_dir"}
_CHOOSE_THE_HELD_OUT_ROWS = ("project.seed", "dataset.validation_ratio", "dataset.deduplicate", "dataset.max_samples")


class NamedRun(NamedTuple):
    name: str
    run: RunDirectory
    state: RunState


class RunResult(msgspec.Struct):
    name: str
    path: str
    state: str
    step: int
    total_steps: int
    verdict: events.Verdict | None
    validation: dict[str, float | None]


class Ranking(msgspec.Struct):
    """What `moro compare --json` prints. A field may be added, but never renamed or removed."""

    runs: list[RunResult]  # the best first
    differences: dict[str, dict[str, Any]]  # setting: run: value
    conclusion: str
    warnings: list[str]


def best_first(runs: Sequence[tuple[RunDirectory, RunState]]) -> list[NamedRun]:
    """Name runs by their folders, and order them by their best held-out loss. Damaged ones come last."""
    names = Counter(run.name for run, _ in runs)
    named = [NamedRun(run.name if names[run.name] == 1 else str(run.path), run, state) for run, state in runs]
    return sorted(named, key=lambda each: (each.state.damage is not None, best_loss(each.state)))


def best_loss(state: RunState) -> float:
    best = best_validation(state.validations)
    return math.inf if best is None or best.loss is None else best.loss


def rank(runs: Sequence[NamedRun]) -> Ranking:
    """Compare runs that are in the order of `best_first`."""
    results = []
    for name, run, state in runs:
        verdict, figures = verdict_of(state), validation_figures(state)
        results.append(RunResult(name, str(run.path), state.state, state.step, state.total_steps, verdict, figures))
    measured = [each for each in runs if best_loss(each.state) < math.inf]
    mismatch = _why_losses_do_not_compare(measured)
    warnings = [*filter(None, [mismatch]), *_what_is_missing(runs)]
    return Ranking(results, _differences(runs), "" if mismatch else _conclusion(measured), warnings)


def distinct_texts(values: Sequence[object]) -> list[str]:
    """Write one setting's values, with paths cut to their names if those still tell them apart."""
    whole = list(map(setting_text, values))
    brief = [PurePath(text).name if text.startswith("/") and ", " not in text else text for text in whole]
    return brief if len(set(brief)) == len(set(whole)) else whole


def _differences(runs: Sequence[NamedRun]) -> dict[str, dict[str, Any]]:
    defaults = validate_alone([]).flat()  # for the settings that an older release did not have
    settings = {
        name: ({} if state.script else defaults) | state.settings | {"dataset.exclude": state.excluded_rows}
        for name, _, state in runs
    }
    by_key = {key: {name: own.get(key) for name, own in settings.items()} for key in defaults}
    return {
        key: values
        for key, values in by_key.items()
        if key not in _OF_NO_EFFECT and len(set(map(setting_text, values.values()))) > 1
    }


def _conclusion(measured: Sequence[NamedRun]) -> str:
    sound = [each for each in measured if not each.state.damage]
    if len(sound) < 2:
        return ""
    first, second = sound[:2]
    lower, higher = best_validation(first.state.validations), best_validation(second.state.validations)
    assert lower and higher
    figures = f"{lower.loss:.3f} against {higher.loss:.3f} for {second.name}"
    if is_clearly_above(higher, lower, higher):
        return f"{first.name} has the lowest held-out loss: {figures}."
    return f"{first.name} has the lowest held-out loss, but within noise: {figures}."


def _why_losses_do_not_compare(measured: Sequence[NamedRun]) -> str:
    if any(each.state.script for each in measured) and len(measured) > 1:
        return "A script chooses its own held-out rows, so its loss may not compare with the others'."
    if len(groups := _grouped(measured, _objective_with_its_beta)) > 1:
        return f"The objectives or their beta differ, so the losses do not compare: {' / '.join(groups)}."
    if all(each.state.ready and each.state.ready.held_out for each in measured):
        if len(groups := _grouped(measured, lambda state: state.ready and state.ready.held_out)) < 2:
            return ""
        if len(_grouped(measured, _how_rows_are_held_out)) == 1:
            return f"The held-out rows differ in their tokens, so the losses do not compare: {' / '.join(groups)}."
    elif len(groups := _grouped(measured, _how_rows_are_held_out)) < 2:
        return ""
    fix = "The same dataset.validation_source, or `moro eval RUN --data FILE`, makes them compare."
    return f"The held-out rows differ, so the losses do not compare: {' / '.join(groups)}. {fix}"


def _objective_with_its_beta(state: RunState) -> object:
    return state.objective, state.objective != "sft" and state.number("training.beta")


def _how_rows_are_held_out(state: RunState) -> object:
    checksums = tuple(state.ready.fingerprints.values()) if state.ready else ()
    return checksums, *(state.settings.get(key) for key in _CHOOSE_THE_HELD_OUT_ROWS)


def _grouped(runs: Sequence[NamedRun], key: Callable[[RunState], object]) -> list[str]:
    groups: dict[object, list[str]] = {}
    for each in runs:
        groups.setdefault(key(each.state), []).append(each.name)
    return [", ".join(names) for names in groups.values()]


def _what_is_missing(runs: Sequence[NamedRun]) -> Iterator[str]:
    if unfinished := [name for name, _, state in runs if state.state != "done"]:
        yield f"Not finished: {', '.join(unfinished)}."
    if unmeasured := [name for name, _, state in runs if state.step and best_loss(state) == math.inf]:
        yield f"Without a held-out loss: {', '.join(unmeasured)}."
