"""The one start-up of a worker: open its device, build the engine around a recipe, and bring that to the run's state.

The built-in trainer, one of several workers and a user's script differ only in the recipe and the `Collective`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

from moro_core.checkpoints.identity import refuse_changes
from moro_core.checkpoints.store import Store
from moro_core.data.survey import Survey
from moro_core.device.choice import deterministic_algorithms, open_device
from moro_core.device.memory import Memory
from moro_core.engine.attempt import Poll
from moro_core.engine.audit import Auditor
from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.checks import Checks
from moro_core.engine.collective import Collective, SingleWorker
from moro_core.engine.divergence import Recovery
from moro_core.engine.drills import Drills
from moro_core.engine.exclusions import Exclusions
from moro_core.engine.hardware import HealthMonitor, MemoryGuard
from moro_core.engine.oom import RetryOnOom
from moro_core.engine.steering import Steering
from moro_core.engine.step import HealedStep
from moro_core.engine.task import clamp_length_of
from moro_core.engine.trainer import Trainer, validate
from moro_core.errors import BadInput
from moro_core.heap import here_to_stay
from moro_core.launch.resume import Start
from moro_core.launch.session import Session
from moro_core.recipes import Recipe
from moro_core.run import events
from moro_core.run.faults import Leaving
from moro_core.run.sample_losses import SampleLossWriter

if TYPE_CHECKING:
    from moro_core.recipes.model import OpenedModel, Sharding

ADVICE_FOR_SCRIPTS = "raise vram_gb, lower safety_margin_mb"
_NEEDED_BY_A_WORKER = (
    "moro_core.recipes.loading",
    "moro_core.launch.in_a_group",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
)
_ADVICE = "raise --vram, lower --vram-safety-margin"


class Device(NamedTuple):
    """An open device: the guard of its memory, the monitor of its health, and the store that it saves to."""

    guard: MemoryGuard
    health: HealthMonitor
    store: Store


@contextmanager
def watching(memory: Memory, session: Session) -> Iterator[Device]:
    """Hold a device to its budget and read its sensors, until its memory is closed at the end."""
    job, journal = session.job, session.journal
    health = HealthMonitor(memory, [job.run.path, job.checkpoint_folder], job.settings.health, journal)
    with (
        closing(memory),
        health.watching(),
        closing(Store(lambda: job.checkpoint_folder, job.settings, journal)) as store,
    ):
        guard = MemoryGuard(memory, job.settings, journal, ADVICE_FOR_SCRIPTS if job.script else _ADVICE, store.wait)
        guard.refresh()
        yield Device(guard, health, store)


@contextmanager
def open_device_and_model(session: Session) -> Iterator[tuple[Device, "OpenedModel"]]:
    """Open the job's device, and the built-in recipe's model without its weights."""
    job, journal = session.job, session.journal
    with ExitStack() as held:
        with journal.heartbeat.opaque():
            with here_to_stay():
                import_module("moro_core.recipes.loading")  # here, since a script needs neither transformers nor peft
                from moro_core.recipes.model import open_model
            if job.settings.training.deterministic:
                held.enter_context(deterministic_algorithms())
            memory = open_device(job.settings, journal, restarted=job.restarted, place=job.place)
        device = held.enter_context(watching(memory, session))
        with journal.heartbeat.opaque():
            model = open_model(job.settings, session.identity, memory.device, session.progress)
        yield device, model


@contextmanager
def load_recipe(
    session: Session,
    device: Device,
    model: "OpenedModel",
    survey: Survey,
    start: Start | None,
    sharding: "Sharding | None" = None,
) -> Iterator[Recipe]:
    """Load the built-in recipe onto a device."""
    from moro_core.recipes.loading import load

    settings, journal, saved = session.job.settings, session.journal, start.saved if start else None
    loading = load(model, sharding, settings, survey, session.identity, saved, device.guard, journal, session.progress)
    with ExitStack() as held:
        with journal.heartbeat.opaque():
            recipe = held.enter_context(loading)
        yield recipe


def import_ahead() -> None:
    """Import what a worker needs before its first step. None of it starts CUDA."""
    for module in _NEEDED_BY_A_WORKER:
        import_module(module)


class Worker:
    """A loaded recipe. It can compute a share of any step, and lead the run."""

    def __init__(
        self,
        session: Session,
        device: Device,
        recipe: Recipe,
        memory_kills: Sequence[events.Restart | events.WorkerLost] | None = None,
    ) -> None:
        """`memory_kills` are needed only by a worker that does not write the journal, which has them."""
        self._session = session
        self._recipe = recipe
        self._journal = session.journal
        self._settings = session.job.settings
        self._guard, self._health, self._store = device
        self._drills = Drills(session.job.drills, self._journal)
        self._auditor = Auditor(
            state=recipe.state,
            health=self._health,
            drills=self._drills,
            precision=recipe.precision,
            settings=self._settings,
            journal=self._journal,
        )
        self.retry = RetryOnOom(
            task=recipe.task,
            checkpointing=recipe.checkpointing,
            guard=self._guard,
            settings=self._settings,
            journal=self._journal,
            state=recipe.state,
            auditor=self._auditor if recipe.state.shards == 1 else None,  # a shard's gradient is never one worker's
            drills=self._drills,
            memory_kills=self._journal.state.memory_kills if memory_kills is None else memory_kills,
        )
        self._poll = poller(session, self._health)

    def train(self, start: Start | None, join: Callable[[Checkpointer], Collective] = lambda _: SingleWorker()) -> None:
        """Lead the run to its end, and write the model."""
        trainer = self.lead(start, join)
        with trainer.saving_on_error():
            trainer.train()
        if self._recipe.write_model:
            trainer.checkpointer.write_models(self._recipe.write_model, trainer.steering.within_a_step)

    def lead(
        self, start: Start | None, join: Callable[[Checkpointer], Collective] = lambda _: SingleWorker()
    ) -> Trainer:
        """Bring the recipe to the run's state, have `join` gather any other workers, and return the trainer.

        Without a `start`, the recipe already holds the state of the journal's last step.
        """
        recipe, settings, journal = self._recipe, self._settings, self._journal
        if start:
            self._accept(start)
        self._store.take_over()
        checkpointer = Checkpointer(
            state=recipe.state,
            store=self._store,
            identity=recipe.identity,
            capacity=self.retry.training_ladder.capacity,
            memory=self._guard.memory,
            directory=self._session.job.run,
            settings=settings,
            journal=journal,
        )
        checks = self._checks_on_this_worker(checkpointer)
        if start:
            self._begin(start, checkpointer, checks)
        else:
            checkpointer.load_healing_state(otherwise=checkpointer.healing)
            checkpointer.save()  # the last leader's may have been cut short
        collective = join(checkpointer)
        self._drills.warn_of_pitfalls()
        self._health.expect_checkpoints_of(checkpointer.checkpoint_mb)
        return self._trainer(collective, checkpointer, checks)

    def _checks_on_this_worker(self, checkpointer: Checkpointer) -> Checks:
        recipe, memory = self._recipe, self._guard.memory
        step = HealedStep(
            state=recipe.state,
            collective=SingleWorker(),
            retry=self.retry,
            auditor=self._auditor,
            drills=self._drills,
            memory=memory,
            poll=self._poll,
            settings=self._settings,
            journal=self._journal,
        )
        return Checks(
            rows=recipe.reference_rows,
            task=recipe.task,
            state=recipe.state,
            step=step,
            checkpointer=checkpointer,
            memory=memory,
            journal=self._journal,
        )

    def _trainer(self, collective: Collective, checkpointer: Checkpointer, checks: Checks) -> Trainer:
        recipe, settings, journal = self._recipe, self._settings, self._journal
        run, data = self._session.job.run, recipe.data
        exclusions = Exclusions(task=recipe.task, held_out=data.held_out, given=data.excluded, journal=journal)
        steering = Steering(
            inbox=self._session.inbox,
            poll=self._poll,
            task=recipe.task,
            collective=collective,
            checkpointer=checkpointer,
            exclusions=exclusions,
            guard=self._guard,
            settings=settings,
            journal=journal,
        )
        step = replace(checks.step, collective=collective, poll=steering.within_a_step)
        recovery = Recovery(
            task=recipe.task,
            state=recipe.state,
            step=step,
            checks=replace(checks, step=step),
            checkpointer=checkpointer,
            exclusions=exclusions,
            guard=self._guard,
            settings=settings,
            journal=journal,
        )
        return Trainer(
            task=recipe.task,
            held_out=data.held_out,
            write_answers=recipe.write_answers and partial(recipe.write_answers, run),
            sample_losses=SampleLossWriter(run, data.sources, journal.warn_once) if data.sources else None,
            step=step,
            collective=collective,
            recovery=recovery,
            checkpointer=checkpointer,
            exclusions=exclusions,
            steering=steering,
            health=self._health,
            settings=settings,
            journal=journal,
        )

    def _accept(self, start: Start) -> None:
        """Refuse a checkpoint that is not this model's, which only the loaded model can tell."""
        if saved := start.saved:
            refuse_changes(saved.state.identity, self._recipe.identity, saved.checkpoint.path)
            if saved.step > (end := self._settings.training.total_steps(self._recipe.data.steps_per_epoch)):
                raise BadInput(f"The run is at step {saved.step}, past its end at {end}. Raise training.max_steps.")
        if start.may_be_refused:
            for archive in start.commit(self._session.job):
                self._journal.inform(f"Earlier work was moved to {archive}")

    def _begin(self, start: Start, checkpointer: Checkpointer, checks: Checks) -> None:
        """Restore the start's checkpoint if it has one, and tell the journal that the run is ready."""
        recipe, journal, saved = self._recipe, self._journal, start.saved
        step = saved.step if saved else recipe.first_step
        is_made_longer = saved and journal.state.completed and not journal.state.damage and step == journal.state.step
        news: list[events.Event | None] = []
        if saved:
            if saved.step:
                news += self._measure_the_untrained_model(checks, has_reference=bool(saved.state.history.reference))
            checkpointer.resume_from(saved)
            news.append(checkpointer.clear_measured_cuts())
        journal.emit(
            events.Ready(
                step=step,
                total_steps=self._settings.training.total_steps(recipe.data.steps_per_epoch),
                steps_per_epoch=recipe.data.steps_per_epoch,
                samples=recipe.data.samples,
                validation_samples=len(recipe.data.held_out),
                clamp_length=clamp_length_of(recipe.task),
                trainable_parameters=recipe.state.trained_values,
                precision=recipe.precision,
                resting_mb=round(self._guard.memory.used_mb(), 1),
                lr_scale=checkpointer.healing.lr_scale,
                certified=[each.step for each in self._store.certified()],
                fingerprints=recipe.data.fingerprints,
                held_out=recipe.data.held_out_fingerprint,
                streamed_layers=recipe.streamed_layers,
                shards=recipe.shards,
            )
        )
        # A new journal inherits the ledger.
        touched = [entry for entry in saved.state.touched if entry.step] if saved else []
        recorded = Counter(entry.step == 0 for entry in journal.state.data_loss.entries)
        for event in chain(islice(recipe.data.left_out(), recorded[True], None), touched[recorded[False] :], news):
            if event:
                journal.emit(event)
        if is_made_longer or not self._store.certified():  # the start counts as certified
            checkpointer.save()
            if saved:  # it may be another run's, and damaged
                checks.record()
            if checks.are_sound() is not False:
                self._store.certify(step)

    def _measure_the_untrained_model(self, checks: Checks, *, has_reference: bool) -> list[events.Event]:
        """Take the measurements of step 0 that a run from an older release, or a new journal, lacks."""
        if not has_reference:
            checks.note_untrained_weights()
        held_out, validations = self._recipe.data.held_out, self._journal.state.validations
        if not held_out or (validations and validations[0].step == 0):
            return []
        return validate(checks.step, 0, held_out, self._journal)


def poller(session: Session, health: HealthMonitor) -> Poll:
    """Return the function that a worker calls wherever it may be interrupted."""

    def poll() -> None:
        health.check()  # first, since a stop would save what a broken device holds
        session.inbox.collect()
        if session.job.run.was_deleted:  # and another worker leads, and saves what it can
            raise Leaving("The run directory was deleted.")

    return poll
