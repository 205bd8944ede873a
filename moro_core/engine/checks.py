"""Checks of the weights: the reference rows are measured again, and a rise of their loss is looked into."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from msgspec.structs import replace

from moro_core.checkpoints.folder import Checkpoint
from moro_core.device.memory import Memory
from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.state import NoRoomForACopy, TrainState
from moro_core.engine.step import Evaluation, HealedStep
from moro_core.engine.task import ReferenceRows, Task
from moro_core.healing.damage import (
    NOT_FINITE,
    Comparison,
    Damage,
    Reference,
    check_interval,
    is_check_due,
    measure_cut,
    robust_loss,
    storable,
)
from moro_core.healing.lr_cuts import lr_is_untried
from moro_core.run.faults import DoesNotFit
from moro_core.run.journal import Journal

_OTHER_ROWS = 16
_FOR_FEW_LABELS = 0.3  # a few labels favour bolder updates than a whole run can bear
_UNDER_REWARDS = 0.1  # nothing pulls the text back there, so updates that each do no harm add up to it


@dataclass(kw_only=True)
class Checks:
    """Measures the reference rows with the weights as they are. No check changes what is trained."""

    rows: ReferenceRows
    task: Task[Any]
    state: TrainState
    step: HealedStep
    checkpointer: Checkpointer
    memory: Memory
    journal: Journal
    untrained_loss: float | None = None  # for a run whose checkpoint holds no reference losses

    def __post_init__(self) -> None:
        self._run = self.journal.state
        self._measured: tuple[object, list[float]] = None, []  # which weights and rows, and their losses

    @property
    def is_due(self) -> bool:
        """Whether a routine check falls on this step."""
        return self._reference is None or is_check_due(self._run.step, self._run.total_steps)

    @property
    def may_check_early(self) -> bool:
        """Whether a mere hint may bring the next check forward, or finish one that a stop has cut short."""
        age = self._run.step - self._reference.step if self._reference else 0
        return age == 0 or 2 * age >= check_interval(self._run.total_steps)

    def note_untrained_weights(self) -> None:
        """Measure the model as it was loaded, before a checkpoint that holds no reference losses replaces it."""
        if batches := self.rows.batches():
            with self._unless_it_does_not_fit():
                self.untrained_loss = robust_loss(self._losses(batches))

    def are_sound(self) -> bool | None:
        """Return whether the weights are sound, and record nothing. None means that the reference rows cannot tell."""
        if reference := self._reference:
            with self._unless_it_does_not_fit():
                return reference.is_sound(robust_loss(self._current_losses(reference)))
        return None

    def easiest_batch_is_as_before(self) -> bool:
        """Return whether a check of one batch finds no rise. It is cheap enough to follow every spike."""
        if not (reference := self._reference) or reference.raised_since is not None:
            return False
        if reference.step < self._run.step:
            before, batch = min(zip(reference.losses, reference.batches, strict=True))
            with self._unless_it_does_not_fit():
                return self._losses([batch])[0] <= before + reference.tolerance
        return True

    def record(self) -> None:
        """Measure the reference rows, and add the result to the run's history."""
        with self._unless_it_does_not_fit():
            if not self._reference and (new := self._new_reference(self.state.history.reference)):
                self.state.note_check(new)
            if (reference := self._reference) and reference.step < self._run.step:
                self.state.note_check(reference.after(self._run.step, self._current_losses(reference)))

    def look_into_a_rise(self, *, at_once: bool) -> Damage | None:
        """Return the damage behind a rise that the checks have recorded. A rise that is none becomes the baseline.

        A small rise often passes, so unless `at_once`, it has to last for two more checks. Only a language model at an
        untried learning rate does not get that long: it overshoots and half recovers, and ends as a poor model.
        """
        reference, step = self.state.history.reference, self._run.step
        if not reference or reference.raised_since is None:
            return None
        if reference.loss == NOT_FINITE:
            return Damage(reference.baseline, None)
        damage = Damage(reference.baseline, reference.loss)
        if reference.is_far_above(reference.start) and not self.rows.may_be_forgotten:
            return damage
        has_lasted = step - reference.raised_since >= 2 * check_interval(self._run.total_steps)
        is_likely = at_once or has_lasted or reference.is_far_above(reference.baseline)
        if not is_likely and not (self.rows.are_text and lr_is_untried(self._run.curve)):
            return None
        others = self._compare_on_other_rows()
        if reference.is_confirmed_by(others, is_likely=is_likely, reads_text=self.rows.are_text):
            return damage
        if (others and others.now <= others.certified) or (not others and has_lasted):
            # The reference rows were learned by heart and then forgotten, or the data has moved on.
            self.state.note_check(replace(reference, baseline=reference.loss, raised_since=None))
        elif has_lasted:
            self.state.note_check(replace(reference, raised_since=step))
        return None

    def measure_cut(self, sound: Checkpoint) -> float | None:
        """Return how much smaller the updates since `sound` should have been. This destroys the damaged weights."""
        if not (reference := self._reference):
            return None
        reached = 1.0

        def loss_at(fraction: float) -> float:
            nonlocal reached
            self.state.move_towards(sound, keep=fraction / reached)
            reached = fraction
            return robust_loss(self._losses(reference.batches))

        with self._unless_it_does_not_fit():
            fraction = measure_cut(reference, loss_at)
            if fraction and self.rows.usual_rise:
                return fraction * _UNDER_REWARDS
            return fraction if self.rows.are_text or not fraction else fraction * _FOR_FEW_LABELS
        return None

    def evaluate(self, samples: Sequence[int]) -> Evaluation:
        """Return the losses of any samples, and leave no trace in the gradient or the random state."""
        with self.rows.isolated():
            return self.step.evaluate_aside(min(self._run.step + 1, self._run.total_steps or 1), samples)

    @property
    def _reference(self) -> Reference | None:
        """The history of the reference rows, unless it is of other rows than a script holds now."""
        reference = self.state.history.reference
        return reference if reference and reference.batches == self.rows.batches() else None

    def _new_reference(self, earlier: Reference | None) -> Reference | None:
        """Take the baseline of new reference rows, with the last certified weights: the current may be damaged."""
        if not (batches := self.rows.batches()):
            return None
        step, evaluation = self._run.step, None
        if step and (certified := self.checkpointer.last_certified(at_most=step)) and certified.step < step:
            with suppress(NoRoomForACopy), self._weights_put_back():
                self.state.move_towards(certified.checkpoint, keep=0)
                step, evaluation = certified.step, self.evaluate(list(chain(*batches)))
        evaluation = evaluation or self.evaluate(list(chain(*batches)))
        losses = _by_batch(evaluation, batches)
        if (loss := robust_loss(losses)) == NOT_FINITE:
            self.rows.replace()
            return None
        if step == self._run.step:
            self._measured = self._what_is_measured(batches), losses
        start = loss + (earlier.start - earlier.baseline if earlier else 0)
        if self.untrained_loss is not None:
            start = self.untrained_loss
        tokens, rise = evaluation.target_tokens, self.rows.usual_rise
        return Reference(batches, tokens, start, min(start, loss), losses, step, usual_rise=rise).after(step, losses)

    def _compare_on_other_rows(self) -> Comparison | None:
        """Measure the rows that are trained next, with these weights and on the way back to the last certified ones."""
        step = self._run.step
        steps = chain(range(step + 1, step + 1 + _OTHER_ROWS), range(step, max(0, step - _OTHER_ROWS), -1))
        rows = [[row] for row in self._rows_of(steps)]
        if not rows or not (certified := self.checkpointer.last_certified(at_most=step - 1)):
            return None
        history = certified.state.history
        if certified.step and not history.reference and not self.rows.may_be_forgotten:
            return None  # an older release has certified it without a check

        def loss_after_keeping(share: float) -> float:
            self.state.move_towards(certified.checkpoint, share)
            return robust_loss(self._losses(rows))

        with self._unless_it_does_not_fit(), suppress(NoRoomForACopy), self._weights_put_back():
            now = robust_loss(self._losses(rows))
            half, quarter = loss_after_keeping(0.5), loss_after_keeping(0.5)  # each of what is left
            return Comparison(now, min(half, quarter), loss_after_keeping(0), is_untrained=not history.count)
        return None

    def _rows_of(self, steps: Iterable[int]) -> list[int]:
        rows: dict[int, None] = {}
        for step in steps:
            if len(rows) < _OTHER_ROWS:
                rows |= dict.fromkeys(self.rows.stand_ins_for(self.task.samples_at(step)))
        return list(rows)

    def _current_losses(self, reference: Reference) -> list[float]:
        if self._measured[0] != (key := self._what_is_measured(reference.batches)):
            self._measured = key, self._losses(reference.batches)
        return self._measured[1]

    def _what_is_measured(self, batches: list[list[int]]) -> object:
        return self._run.rewinds, self._run.step, batches

    def _losses(self, batches: Sequence[Sequence[int]]) -> list[float]:
        return _by_batch(self.evaluate(list(chain(*batches))), batches)

    def _weights_put_back(self) -> AbstractContextManager[None]:
        return self.state.weights_put_back(self.memory.spare_ram_mb())

    @contextmanager
    def _unless_it_does_not_fit(self) -> Iterator[None]:
        """Leave out a check that does not fit in memory. The step answers the shortage, since it has more remedies."""
        try:
            yield
        except DoesNotFit:
            self.journal.warn_once("A check of the weights does not fit in memory, and is left out")


def _by_batch(evaluation: Evaluation, batches: Sequence[Sequence[int]]) -> list[float]:
    """Return the loss of each batch. One without a target token counts as hard, so that the others decide."""
    losses = (evaluation.loss_of(batch) for batch in batches)
    return [NOT_FINITE if loss is None else storable(loss) for loss in losses]
