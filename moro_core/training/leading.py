"""The part of the process that writes the run: from its start, or from another's place, to the exported model."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from typing import Any

from moro_core.checkpoints.store import Store
from moro_core.device.errors import classify
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.faults import Halt
from moro_core.training.final_model import export_patiently
from moro_core.training.inbox import Inbox
from moro_core.training.job import Job
from moro_core.training.loop import Loop
from moro_core.training.peers import Alone, Peers
from moro_core.training.resume import Start, refuse_changes
from moro_core.training.steering import Steering
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee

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
        if trainee.write_final:
            export_patiently(trainee.write_final, job.run.final, loop.timeline, trainee.surroundings)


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
    with closing(Store(job.checkpoint_folder, job.settings, journal)) as store:
        timeline = Timeline(store, trainee, job.run.lessons)
        if start:
            _begin(start, trainee, timeline)
        else:
            timeline.recall_lessons(otherwise=timeline.lessons)
            timeline.save()  # the last writer's may have been cut short
        trainee.step.peers = peers_for(timeline)
        steering = Steering(inbox, timeline, trainee)
        around.check_in, around.finish_saves = steering.pulse, store.wait
        around.drills.arm(job.drills)
        around.health.needed_disk_mb = _CHECKPOINTS_OF_WARNING * timeline.checkpoint_mb + _LEAST_FREE_DISK_MB
        yield Loop(trainee, timeline, steering)


def _accept(start: Start, trainee: Trainee[Any], job: Job) -> None:
    if start.saved:
        checkpoint, saved = start.saved
        refuse_changes(saved.identity, trainee.identity, checkpoint.path)
        if saved.step > (end := job.settings.training.total_steps(trainee.order.steps_per_epoch)):
            raise BadInput(f"The run is at step {saved.step}, past its end at {end}. Raise training.max_steps.")
    for shelf in start.commit(job) if start.may_be_refused else ():
        trainee.surroundings.journal.inform(f"Earlier work was moved to {shelf}")


def _begin(start: Start, trainee: Trainee[Any], timeline: Timeline) -> None:
    around, journal, steps_per_epoch = trainee.surroundings, trainee.surroundings.journal, trainee.order.steps_per_epoch
    step = start.saved[1].step if start.saved else trainee.first_step
    is_extension = journal.state.completed and start.saved and step == journal.state.step
    touched: list[events.SampleTouched] = []
    if start.saved:
        checkpoint, saved = start.saved
        touched = [entry for entry in saved.touched if entry.step]
        timeline.restore(checkpoint, saved)
        timeline.recall_lessons(otherwise=saved.lessons)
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
    if is_extension or not timeline.store.certified():  # the start counts as certified
        timeline.save()
        timeline.store.certify(step)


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
