"""The part of the process that writes the run: from its start, or from another's place, to the exported model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

from moro_core.checkpoints.folder import SavedState
from moro_core.checkpoints.store import Store
from moro_core.device.errors import classify
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.faults import Halt
from moro_core.training.checks import Checks
from moro_core.training.final_model import write_models
from moro_core.training.inbox import Inbox
from moro_core.training.job import Job
from moro_core.training.loop import Loop
from moro_core.training.peers import Alone, Peers
from moro_core.training.resume import Start, refuse_changes
from moro_core.training.steering import Steering
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee
from moro_core.training.validation import validate

_OF_A_BROKEN_DEVICE = {"restart", "hardware", "maybe_oom"}
_CHECKPOINTS_OF_WARNING, _LEAST_FREE_DISK_MB = 3, 100


def lead(
    trainee: Trainee[Any],
    job: Job,
    inbox: Inbox,
    start: Start | None,
    peers_for: Callable[[Timeline], Peers] = lambda _: Alone(),
) -> None:
    with leading(trainee, job, inbox, start, peers_for) as loop:
        with saving_on_the_way_out(loop.timeline):
            loop.train()
        if trainee.write_model:
            write_models(trainee.write_model, job.run, loop.timeline, trainee.surroundings)


@contextmanager
def leading(
    trainee: Trainee[Any],
    job: Job,
    inbox: Inbox,
    start: Start | None,
    peers_for: Callable[[Timeline], Peers] = lambda _: Alone(),
) -> Iterator[Loop[Any]]:
    """Without a `start`, the trainee already holds the state of the journal's last step."""
    around, journal = trainee.surroundings, trainee.surroundings.journal
    if start:
        _accept(start, trainee, job)
    with closing(Store(lambda: job.checkpoint_folder, job.settings, journal)) as store:
        timeline = Timeline(store, trainee, job.run)
        checks = Checks(trainee, timeline)
        if start:
            _begin(start, trainee, timeline, checks)
        else:
            timeline.recall_lessons(otherwise=timeline.lessons)
            timeline.save()  # the last writer's may have been cut short
        trainee.step.peers = peers_for(timeline)
        steering = Steering(inbox, timeline, trainee)
        around.check_in, around.finish_saves = steering.pulse, store.wait
        around.drills.arm(job.drills)
        around.health.needed_disk_mb = _CHECKPOINTS_OF_WARNING * timeline.checkpoint_mb + _LEAST_FREE_DISK_MB
        yield Loop(trainee, timeline, steering, checks)


def _accept(start: Start, trainee: Trainee[Any], job: Job) -> None:
    if start.saved:
        checkpoint, saved = start.saved
        refuse_changes(saved.identity, trainee.identity, checkpoint.path)
        if saved.step > (end := job.settings.training.total_steps(trainee.order.steps_per_epoch)):
            raise BadInput(f"The run is at step {saved.step}, past its end at {end}. Raise training.max_steps.")
    for shelf in start.commit(job) if start.may_be_refused else ():
        trainee.surroundings.journal.inform(f"Earlier work was moved to {shelf}")


def _begin(start: Start, trainee: Trainee[Any], timeline: Timeline, checks: Checks[Any]) -> None:
    around, journal, steps_per_epoch = trainee.surroundings, trainee.surroundings.journal, trainee.order.steps_per_epoch
    step = start.saved[1].step if start.saved else trainee.first_step
    ended_sound = journal.state.completed and not journal.state.damage
    is_extension = ended_sound and start.saved and step == journal.state.step
    touched: list[events.SampleTouched] = []
    news: list[events.Event | None] = []
    if start.saved:
        checkpoint, saved = start.saved
        touched = [entry for entry in saved.touched if entry.step]
        if saved.step:
            news += _measure_the_untrained_model(saved, trainee, checks)
        timeline.restore(checkpoint, saved)
        timeline.recall_lessons(otherwise=saved.healing)
        news.append(timeline.clear_measured_cuts())
        around.budget.memory.flush()
        trainee.step.recall_capacity(saved.capacity)
    journal.emit(
        events.Ready(
            step=step,
            total_steps=around.settings.training.total_steps(steps_per_epoch),
            steps_per_epoch=steps_per_epoch,
            samples=trainee.samples,
            validation_samples=len(trainee.validation),
            clamp_length=trainee.workload.clamp_length,
            trainable_parameters=sum(weight.numel() for weight in trainee.learner.weights.values()),
            precision=around.precision,
            resting_mb=round(around.budget.memory.used_mb(), 1),
            lr_scale=timeline.lessons.lr_scale,
            certified=[each.step for each in timeline.store.certified()],
            fingerprints=trainee.fingerprints,
        )
    )
    recorded = Counter(entry.step == 0 for entry in journal.state.data_loss.entries)
    for entry in chain(islice(trainee.left_out(), recorded[True], None), touched[recorded[False] :]):
        journal.emit(entry)  # a new journal inherits the ledger
    for event in filter(None, news):
        journal.emit(event)
    if is_extension or not timeline.store.certified():  # the start counts as certified
        timeline.save()
        if start.saved:  # it may be another run's, and damaged
            checks.record()
        if checks.are_sound() is not False:
            timeline.store.certify(step)


def _measure_the_untrained_model(saved: SavedState, trainee: Trainee[Any], checks: Checks[Any]) -> list[events.Event]:
    """Take the measurements of step 0 that a run from an older release, or a new journal, lacks."""
    if not saved.history.reference:
        checks.note_untrained_weights()
    validations = trainee.surroundings.journal.state.validations
    has_a_start = bool(validations) and validations[0].step == 0
    return validate(trainee, 0) if trainee.validation and not has_a_start else []


@contextmanager
def saving_on_the_way_out(timeline: Timeline) -> Iterator[None]:
    """A stop, a bug or a shortage of memory leaves the weights of the last step good. A broken device does not."""
    try:
        yield
    except Exception as error:
        if error.weights_intact if isinstance(error, Halt) else classify(error) not in _OF_A_BROKEN_DEVICE:
            with suppress(RuntimeError):
                timeline.save()
        raise
