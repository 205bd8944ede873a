"""The verdict on a run: whether its model got better, by the held-out loss, and which model to use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState

FEWEST_ROWS = 8
_LEAST_CHANGE, _MOST_NOISE = 0.01, 0.1  # as shares of the first loss
_WELL_ABOVE = 1.05
_COLLAPSED, _STEPS_OF_A_COLLAPSE = 0.75, 8  # a share of the likelihood at the start, in the mean of so many steps


@dataclass(frozen=True)
class Verdict:
    name: events.Verdict
    reason: str  # whole sentences, with the figures
    advice: str  # which model to use, and what to set next time; it may be empty

    @property
    def explanation(self) -> str:
        return f"{self.reason} {self.advice}".rstrip()

    def __str__(self) -> str:
        return f"{self.name}: {self.explanation}"


def best_validation(validations: Iterable[events.Validation]) -> events.Validation | None:
    """Return the first of the validations with the lowest loss."""
    return min((each for each in validations if each.loss is not None), key=_loss, default=None)


def best_step(state: RunState) -> int | None:
    """Return the step with the lowest held-out loss of those whose weights the run still has."""
    kept = (each for each in state.validations if each.step in state.checkpoints or each.step == state.step)
    return best.step if (best := best_validation(kept)) else None


def is_out_of_patience(state: RunState, patience: int | None = None) -> bool:
    """Return whether early stopping ends the run here. By default, `patience` is the run's own."""
    patience = int(state.number("training.early_stopping_patience")) if patience is None else patience
    if not patience or not state.validations or state.validations[-1].step != state.step:
        return False
    best = best_validation(state.validations)
    return best is not None and sum(each.step > best.step for each in state.validations) >= patience


def is_worse_than_at_the_start(state: RunState) -> bool:
    """Return whether the last held-out loss lies well above that of step 0."""
    if len(state.validations) < 2 or (first := state.validations[0]).step or first.rows < FEWEST_ROWS:
        return False
    last = state.validations[-1]
    return bool(first.loss) and _loss(last) > _loss(first) * _WELL_ABOVE and is_clearly_above(last, first, first)


def has_improved(first: events.Validation, last: events.Validation, objective: str) -> bool:
    """Return whether the held-out rows are clearly better. For preferences, the rewards have to agree."""
    has_fallen = is_clearly_above(first, last, first)
    if last.reward_accuracy is None or last.reward_margin is None:
        return has_fallen
    # The accuracy of pairs has a coin's noise. That of labels has more, by how uneven they are.
    beats_a_coin = objective == "dpo" and last.reward_accuracy > 0.5 + 1 / math.sqrt(max(1, last.rows))
    return last.reward_margin > 0 and last.reward_accuracy > 0.5 and (has_fallen or beats_a_coin)


def collapse(state: RunState) -> str:
    """Return a warning if a preference run lowers its loss by making even the chosen answers unlikely, or nothing."""
    curve, shares = state.curve, list[float]()
    losses = [each for each in curve.losses[-_STEPS_OF_A_COLLAPSE:] if math.isfinite(each)]
    recent = [each for each in curve.chosen_likelihoods[-_STEPS_OF_A_COLLAPSE:] if math.isfinite(each)]
    if not recent or not losses or not fmean(losses) < next(filter(math.isfinite, curve.losses)):
        return ""
    if len(recent) >= _STEPS_OF_A_COLLAPSE // 2:
        shares.append(fmean(recent))
    if (last := next(reversed(state.validations), None)) and last.rows >= FEWEST_ROWS and last.chosen_likelihood:
        shares.append(last.chosen_likelihood)
    if (share := min(shares, default=1.0)) >= _COLLAPSED:
        return ""
    return (
        f"The chosen answers' likelihood is collapsing while the loss falls: a token of them is {share:.0%} as likely "
        "as at the start. Read the model's answers, and lower training.learning_rate or raise training.beta"
    )


def rewards_in_words(measured: events.Step | events.Validation) -> str:
    """Return the reward accuracy and margin of a preference run, and for any other nothing."""
    if measured.reward_accuracy is None:
        return ""
    margin = "" if measured.reward_margin is None else f", margin {measured.reward_margin:z.3f}"
    return f"reward accuracy {measured.reward_accuracy:.0%}{margin}"


def validation_figures(state: RunState) -> dict[str, float | None]:
    first, best = next(iter(state.validations), None), best_validation(state.validations)
    last = state.validations[-1] if state.validations else None
    figures = {
        "start": first.loss if first and first.step == 0 else None,
        "best": best.loss if best else None,
        "best_step": best.step if best else None,
        "last": last.loss if last else None,
    }
    if last and last.reward_accuracy is not None:
        figures |= {"reward_accuracy": last.reward_accuracy, "reward_margin": last.reward_margin}
    return figures


def final_verdict(state: RunState) -> Verdict | None:
    """Return the verdict that a run has ended with. A run that is unfinished, or older than verdicts, has none."""
    return judge(state) if state.finished and state.finished.verdict else None


def verdict_of(state: RunState) -> events.Verdict | None:
    """Return the verdict of a run that has ended with one. That of an older release's run is worked out now."""
    if state.finished and state.finished.status == "done":
        return state.finished.verdict or judge(state).name
    return state.finished.verdict if state.finished else None


def model_to_use(state: RunState, run: RunDirectory) -> Path:
    """Return the folder of a finished run's model: `best/` if the run has overfitted, and otherwise `final/`."""
    is_overfit = state.finished is not None and state.finished.verdict == "overfit"
    return run.best if is_overfit and run.best.is_dir() else run.final


def judge(state: RunState) -> Verdict:
    """Return the verdict on the weights that the run holds now."""
    if damage := state.damage:
        sound = max(state.certified, default=None)
        advice = "Do not use this model."
        if sound is not None and not state.script:
            advice = f"`moro export RUN DIR --step {sound}` writes the last sound weights"
            advice += "." if sound else ", which are the untrained ones."
        return Verdict("worse", f"The weights are damaged: {damage.message}.", advice)
    name, reason = _by_the_held_out_loss(state)
    if name != "unmeasured" and (rewards := rewards_in_words(state.validations[-1])):
        reason += f" The held-out rows end at {rewards}, where chance is 50%."
    if warning := collapse(state):
        reason += f" {warning}."
    return Verdict(name, reason, " ".join(filter(None, [_model_to_use(state, name), _learning_rate_to_use(state)])))


def _by_the_held_out_loss(state: RunState) -> tuple[events.Verdict, str]:
    measured = [each for each in state.validations if each.loss is not None]
    rows = max((each.rows for each in measured), default=0)
    if len(measured) < 2 or 0 < rows < FEWEST_ROWS:
        return "unmeasured", f"The last weights show no damage. {_what_is_missing(state)}"
    if state.validations[-1].loss is None:
        return "unmeasured", "The training rows show no damage, but the last held-out loss is not finite."
    first, best, last = measured[0], min(measured, key=_loss), measured[-1]
    start = f"{_loss(first):.3f}" if first.step == 0 else f"{_loss(first):.3f} at step {first.step:,}"
    if is_clearly_above(last, best, first):
        course = f"fell from {start} to {_loss(best):.3f} at step {best.step:,}, and then rose"
        if best is first:
            course = f"never fell below its first value, {start}, and rose"
        return "overfit", f"The held-out loss {course} to {_loss(last):.3f}, while the training rows showed no damage."
    has_fallen = is_clearly_above(first, last, first)
    course = f"The held-out loss {'fell' if has_fallen else 'went'} from {start} to {_loss(last):.3f}"
    if has_improved(first, last, state.objective):
        return "improved", f"{course}."
    course += ", but the rewards do not tell good answers from bad." if has_fallen else ", which is within noise."
    if first.step:
        return "unmeasured", f"{course} It was not measured before training."
    return "unchanged", f"{course} Train for more steps, or at a higher learning rate."


def is_clearly_above(higher: events.Validation, lower: events.Validation, first: events.Validation) -> bool:
    """Return whether one loss exceeds another by more than noise: two standard errors, from the same folds of rows."""
    noise, size = 0.0, abs(_loss(first))
    if len(higher.folds) == len(lower.folds) > 1:
        differences = [one - other for one, other in zip(higher.folds, lower.folds, strict=True)]
        noise = 2 * stdev(differences) / len(differences) ** 0.5
    return _loss(higher) - _loss(lower) > max(_LEAST_CHANGE * size, min(noise, _MOST_NOISE * size))


def _what_is_missing(state: RunState) -> str:
    if state.script:
        return "The script has reported too little of a held-out loss to say more."
    rows = state.ready.validation_samples if state.ready else 0
    if rows >= FEWEST_ROWS:
        return "The held-out loss could not be measured."
    fix = "Raise dataset.validation_ratio, or set dataset.validation_source."
    if state.settings.get("dataset.validation_source"):
        fix = "Add rows to dataset.validation_source."
    return f"To say more takes {FEWEST_ROWS} held-out rows, and the run has {rows}. {fix}"


def _model_to_use(state: RunState, name: events.Verdict) -> str:
    if state.script:
        return ""
    step = best_step(state)
    if name == "unmeasured" and step not in (None, state.step):
        return f"Try the model in final/ beside the one in best/: the held-out rows favour step {step:,}."
    if name != "overfit" or step in (None, state.step):
        return "The model to use is in final/."
    if step == 0:
        return "No step improved on the base model, which is what best/ holds."
    return f"The model to use is in best/, from step {step:,}."


def _learning_rate_to_use(state: RunState) -> str:
    if state.measured_lr is None:
        return ""
    return f"The learning rate was too high, and was cut to {state.measured_lr:g}: set that next time."


def _loss(validation: events.Validation) -> float:
    return validation.loss or 0.0
