"""How a run is doing, in a sentence, and what to do next."""

import math
from collections.abc import Callable, Sequence
from pathlib import PurePath
from statistics import fmean
from typing import Literal, NamedTuple

from moro_core.errors import ExitCode
from moro_core.run import events
from moro_core.run.state import RunState
from moro_core.run.verdict import (
    FEWEST_ROWS,
    best_step,
    best_validation,
    collapse,
    has_improved,
    is_clearly_above,
    rewards_in_words,
    verdict_of,
)

Mood = Literal["good", "waiting", "doubtful", "bad"]
KeyOf = Callable[[str], str]
"""Gives the key of an action, or nothing if the action cannot be taken now."""

_STEPS_FOR_A_TREND, _MOST_STEPS_AVERAGED, _CLEAR_FALL = 12, 50, 0.9
_LEAST_GAIN, _SHARE_WITHOUT_A_GAIN = 0.01, 0.25
_DOWN = {
    "dead": "The trainer has died.",
    "hung": "The trainer has fallen silent.",
    "stopped": "The run is stopped.",
    "crashed": "The run has ended on an error.",
    "gave_up": "The run has given up.",
}


class Headline(NamedTuple):
    mood: Mood
    verdict: str
    advice: str = ""
    word: str = ""  # for a table: the verdict of a finished run, or the trend of a live one


def headline(state: RunState, key_of: KeyOf = lambda _: "") -> Headline:
    if state.state == "done" and (verdict := verdict_of(state)):
        return _when_done(verdict, state, key_of)._replace(word=verdict)
    trend = _trend(state, key_of)
    word = (verdict_of(state) or "") if state.is_down else trend.word
    return (_trouble(state, trend, key_of) or trend)._replace(word=word)


def _trouble(state: RunState, trend: Headline, key_of: KeyOf) -> Headline | None:
    """Say why an unfinished run is not simply training, if it is not."""
    if state.state in _DOWN:
        return _when_down(state, key_of)
    if state.state == "queued" and state.queued:
        verdict = f"Queued: it starts when {PurePath(state.queued.after).name} has ended."
        return Headline("waiting", verdict, _press(key_of, stop="cancel that"))
    if wait := state.wait_for_memory:
        return Headline("doubtful", f"{wait.message}.", "It goes on by itself when the memory is free.")
    if (fault := state.story.open) and not fault.was_asked_for and not state.paused_by_command:
        what = f"{'a drill' if fault.injected else fault.fault.rstrip('.')} at step {fault.step:,}"
        return Headline("doubtful", f"Being rescued: {what[:1].lower()}{what[1:]}.", "Nothing to do but wait.")
    if state.state in {"starting", "restarting"}:
        return Headline("waiting", "Getting ready to train.")
    if state.damage:
        return Headline("bad", "The weights are damaged.", _press(key_of, roll_back="roll back"))
    if state.paused_by_command:
        return Headline("waiting", f"Paused. {trend.verdict}", _press(key_of, pause="go on"))
    return None


def course(state: RunState) -> str:
    """Return the first and the last held-out loss, with the best if that was another."""
    if not (measured := _measured(state)):
        return ""
    first, last, best = measured[0], measured[-1], best_validation(measured)
    figures = f"validation {loss(first.loss)}" + (f" → {loss(last.loss)}" if last is not first else "")
    if best and best not in (first, last):
        figures += f", best {loss(best.loss)} at step {best.step:,}"
    return f"{figures}, {rewards}" if last is not first and (rewards := rewards_in_words(last)) else figures


def loss(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"


def _when_down(state: RunState, key_of: KeyOf) -> Headline:
    advice = _press(key_of, resume="resume it", summary="see why" if state.state != "stopped" else "")
    if state.script and state.ended:
        advice = f"Run {state.script} again to resume it."
    elif state.state == "gave_up" or (state.finished and state.finished.exit_code == ExitCode.BAD_INPUT):
        advice = _press(key_of, summary="see why", clone="try other settings")
    return Headline("doubtful" if state.state == "stopped" else "bad", _DOWN[state.state], advice)


def _when_done(verdict: events.Verdict, state: RunState, key_of: KeyOf) -> Headline:
    figures = course(state)
    use = _press(key_of, chat="ask it", evaluate="evaluate", export="export")
    match verdict:
        case "improved" | "unchanged" | "unmeasured" if collapse(state):
            advice = _press(key_of, chat="read its answers", clone="try a lower learning rate")
            return Headline("doubtful", "Finished, but even the chosen answers have become unlikely.", advice)
        case "improved":
            return Headline("good", f"Finished, and improved: {figures}.", use)
        case "overfit" if step := best_step(state):
            return Headline("doubtful", f"Finished, but overfit: {figures}.", f"Use step {step:,}. {use}")
        case "overfit":
            return Headline(
                "bad", f"Finished, and no step beat the base: {figures}.", _press(key_of, clone="try again")
            )
        case "unchanged":
            advice = _press(key_of, clone="try more epochs, or a higher learning rate")
            return Headline("doubtful", f"Finished, but unchanged: {figures}.", advice)
        case "worse":
            advice = _press(key_of, summary="see what is left", clone="try a lower learning rate")
            return Headline("bad", "Finished with damaged weights. Do not use this model.", advice)
    return Headline("waiting", "Finished. Too little was held out to tell whether it is better.", use)


def _trend(state: RunState, key_of: KeyOf) -> Headline:
    if collapse(state):
        advice = _press(key_of, thresholds="lower the learning rate", stop="stop")
        return Headline(
            "bad", "Collapsing: the loss falls, but so does the chosen answers' likelihood.", advice, "collapsing"
        )
    measured = _measured(state)
    if len(measured) < 2 or 0 < measured[-1].rows < FEWEST_ROWS:
        return _by_the_training_loss(state)
    first, last, best, figures = measured[0], measured[-1], best_validation(measured), course(state)
    assert best
    if is_clearly_above(last, best, first):
        if best is first:
            advice = _press(key_of, thresholds="lower the learning rate", samples="check the rows")
            return Headline("bad", f"Getting worse: {figures}.", advice, "worse")
        verdict = f"Overfitting since step {best.step:,}: validation {loss(best.loss)} → {loss(last.loss)}."
        kept = "That step is kept. " if best.step in state.checkpoints and not state.script else ""
        return Headline("doubtful", verdict, kept + _press(key_of, stop="stop"), "overfitting")
    if not has_improved(first, last, state.objective):
        advice = _press(key_of, thresholds="raise the learning rate")
        return Headline("doubtful", f"Flat so far: {figures}.", advice, "flat")
    if since := _start_of_a_plateau(measured, best):
        return Headline("doubtful", f"Flat since step {since:,}: {figures}.", _press(key_of, stop="stop"), "flat")
    return Headline("good", f"Learning: {figures}.", "Let it run.", "learning")


def _start_of_a_plateau(measured: Sequence[events.Validation], best: events.Validation) -> int | None:
    """Return the first step that came close to the best, if much of the run has passed since."""
    enough = (best.loss or 0) + _LEAST_GAIN * abs(best.loss or 0)
    step = next(each.step for each in measured if (each.loss or 0) <= enough)
    has_lasted = step <= (1 - _SHARE_WITHOUT_A_GAIN) * measured[-1].step
    return step if has_lasted and step < measured[-2].step else None


def _by_the_training_loss(state: RunState) -> Headline:
    losses = state.curve.losses
    count = min(len(losses) // 4, _MOST_STEPS_AVERAGED)
    early, late = ([each for each in part if math.isfinite(each)] for part in (losses[:count], losses[-count:]))
    if len(losses) < _STEPS_FOR_A_TREND or not early or not late:
        return Headline("waiting", "Too early to tell whether it learns.", "Let it run.")
    figures = f"training loss {loss(fmean(early))} → {loss(fmean(late))}"
    if accuracies := [each for each in state.curve.reward_accuracies[-count:] if math.isfinite(each)]:
        figures += f", reward accuracy {fmean(accuracies):.0%}"
    will_validate = state.ready and state.ready.validation_samples >= FEWEST_ROWS
    advice = "Let it run." if will_validate or state.script else "Too few rows are held out to confirm it."
    if fmean(late) < _CLEAR_FALL * fmean(early):
        return Headline("good", f"Learning: {figures}.", advice, "learning")
    return Headline("doubtful", f"Flat so far: {figures}.", advice, "flat")


def _measured(state: RunState) -> list[events.Validation]:
    return [each for each in state.validations if each.loss is not None]


def _press(key_of: KeyOf, **purposes: str) -> str:
    """Say which keys do what, of those that work now."""
    parts = [f"{key} to {purpose}" for name, purpose in purposes.items() if purpose and (key := key_of(name))]
    return f"Press {', '.join(parts)}." if parts else ""
