"""A script's run: opening it, the parts of the engine's loop for the script's own loop to call, and its end."""

import atexit
import signal
import sys
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from msgspec.structs import replace
from torch.utils.data import IterableDataset
from tqdm import tqdm

from moro_core.checkpoints.identity import Identity
from moro_core.checkpoints.tensors import are_finite
from moro_core.device.choice import open_memory
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.step import Proposal
from moro_core.engine.trainer import Trainer
from moro_core.errors import BadInput, ExitCode
from moro_core.integrations.first_batches import FirstBatches
from moro_core.integrations.generation import HealedGeneration, cannot_sample
from moro_core.integrations.options import Options, job_of, runs_ended, with_its_start
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.script import Loss, Script, bytes_of
from moro_core.integrations.state import ScriptState
from moro_core.integrations.task import ScriptTask
from moro_core.launch.job import Job
from moro_core.launch.resume import Start
from moro_core.launch.session import Session, holding
from moro_core.launch.startup import Device, Worker, watching
from moro_core.recipes import DataSummary, Recipe
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.faults import Diverged, Halt, StopRequested
from moro_core.run.heartbeat import stacks_on_request
from moro_core.run.journal import Journal, open_journal
from moro_core.run.ledger import Origin
from moro_core.run.reader import recorded_state
from moro_core.run.supervision import Supervision
from moro_core.text import printable

READ_ONCE = (
    "A rollback and each epoch read the dataset again, so one that can be read only once will not do. "
    "Use a list, or an IterableDataset whose __iter__ starts from the beginning each time."
)
_NONE_LEFT = object()


@contextmanager
def script_run(script: Script, options: Options, resumes: bool | None) -> Iterator["ScriptRun"]:
    """Open a script's run, with the script as its recipe."""
    with opened(script, script.identity(), options, resumes) as (session, start, device), ExitStack() as held:
        held.enter_context(session.inbox.stop.take_signals(in_a_script=True))
        held.callback(device.store.wait)  # while a signal still cannot cut the last save short
        randomness, settings = Randomness(script.device, script.generators), session.job.settings
        task = ScriptTask(
            script.model,
            device.guard,
            settings,
            session.journal,
            precision=script.precision,
            is_compiled=script.is_compiled,
            training=True,
        )
        state = ScriptState(script, {**script.parts, "random": randomness}, held)
        first_batches = FirstBatches(task, script)
        recipe = Recipe(
            task=task,
            state=state,
            checkpointing=task.checkpointing,
            reference_rows=first_batches,
            data=DataSummary(script.samples, script.steps_per_epoch),
            identity=session.identity,
            precision=script.precision,
            first_step=script.first_step,
        )
        trainer = Worker(session, device, recipe).lead(start)
        with trainer.saving_on_error():
            run = held.enter_context(
                closing(ScriptRun(script, trainer, task, first_batches, state, randomness, device.guard))
            )
            try:
                yield run
            except GeneratorExit:  # the script has left its loop, perhaps for an error that has broken the model
                with suppress(Exception):
                    trainer.recovery.note_any_damage()
                raise


class ScriptRun:
    """The engine's trainer, for a script that has the loop and the data. The two take turns."""

    def __init__(
        self,
        script: Script,
        trainer: Trainer,
        task: ScriptTask,
        first_batches: FirstBatches,
        state: ScriptState,
        randomness: Randomness,
        guard: MemoryGuard,
    ) -> None:
        self._trainer = trainer
        self._task = task
        self._first_batches = first_batches
        self._given_lr = script.learning_rate
        self.state, self.randomness, self.guard = state, randomness, guard
        self.settings = trainer.settings
        self.journal = trainer.journal
        self.recovery = trainer.recovery
        self.generation = HealedGeneration(task, guard, self.settings, self.journal)
        self.as_oom = trainer.step.as_oom
        is_a_stream = isinstance(script.dataset, IterableDataset)
        self.stream = Stream(script.dataset, self.journal, randomness) if is_a_stream else None
        self._scripts_turn = ExitStack()  # it cannot report its progress, so a silence is put up with for longer
        self._scripts_turn.enter_context(self.journal.heartbeat.opaque())
        self._is_warm = False
        self._handed_back_at: float | None = None
        self._scripts_seconds = 0.0  # since the last update: its loader, its callbacks, its evaluation

    @property
    def step(self) -> int:
        """The last step that has been applied."""
        return self.journal.state.step

    @property
    def is_at_its_end(self) -> bool:
        return self.step >= self.journal.state.total_steps

    def between_steps(self) -> None:
        self.randomness.mark()
        self._count_the_scripts_time()
        self._trainer.between_steps()
        self._handed_back_at = time.monotonic()
        self.guard.memory.lift()

    def propose(
        self, batches: Sequence[Any], loss: Loss, generate: Callable[[Any], Any] | None = None
    ) -> Proposal | None:
        """Compute the next step from its batches, and leave its gradient on the weights. None means a rollback.

        With `generate`, the batches are prompts. What it makes of each is kept for all attempts at the step.
        """
        step, proposal = self.step + 1, None
        self.state.note_thawed_weights()
        if self.stream:
            self.stream.note_batches(step, batches)
        if generate and not (batches := self._generated_from(batches, generate)):
            return None
        self._count_the_scripts_time()
        with self._task.given(step, batches, loss), self._moros_turn():
            self._first_batches.collect(step)
            try:
                while not self.state.was_restored and not (proposal := self._trainer.propose()):
                    pass
            except BaseException:
                if not self.state.was_restored:
                    self._task.begin_attempt(step)  # what is saved now must not hold half a step
                raise
        changed_live = self.settings.learning_rate / self._given_lr
        self.state.scale_learning_rate(changed_live * self._trainer.lr_scale)
        seconds, self._scripts_seconds = self._scripts_seconds, 0.0
        if not proposal:
            return None
        self.state.mark_dirty()  # until the step is committed, nothing is saved
        return proposal.later_by(-seconds)

    def apply(self, proposal: Proposal) -> events.Step | None:
        """Make the update and commit the step. None means a rollback."""
        return self._hand_back(self._trainer.apply(proposal, self.state.learning_rate))

    def commit(self, proposal: Proposal, learning_rate: float) -> None:
        """Commit a step whose update the script has made."""
        self._hand_back(self._trainer.commit(proposal, learning_rate))

    def reject_a_spoilt_gradient(self) -> None:
        """Roll back if the script has made a proposal's gradient infinite or NaN."""
        if not are_finite(self.state.gradients()):
            self.state.discard_gradients()
            self.recovery.roll_back_from(
                self.step + 1, Diverged("nan", "a callback left a gradient that is not finite")
            )

    def finish(self) -> bool:
        """Check and save the last step. Return False if the run has rolled back instead."""
        if holds := self.recovery.last_update_holds():
            self.recovery.save_the_last_step()
        return holds

    def close(self) -> None:
        self._scripts_turn.close()

    def _generated_from(self, prompts: Sequence[Any], generate: Callable[[Any], Any]) -> list[Any]:
        """Return the batches to train on, or none after a rollback."""
        try:
            return [generate(each) for each in prompts]
        except RuntimeError as error:
            if not cannot_sample(error) or not self._task.has_batches:
                raise
        if self.recovery.last_update_holds():
            self.recovery.roll_back_from(
                self.step + 1, Diverged("nan", "the probabilities to sample from are not finite")
            )
        return []

    def _hand_back(self, report: events.Step | None) -> events.Step | None:
        self.state.mark_clean()
        self.randomness.mark()
        self._handed_back_at = time.monotonic()
        return report

    def _count_the_scripts_time(self) -> None:
        """Add what the script has done since its last call to the time of the step, so that it is not lost time."""
        if self._handed_back_at is not None:
            self._scripts_seconds += time.monotonic() - self._handed_back_at
        self._handed_back_at = None

    @contextmanager
    def _moros_turn(self) -> Iterator[None]:
        """Expect regular heartbeats, except in the first step, which may take minutes to compile."""
        if self._is_warm:
            self._scripts_turn.close()
        try:
            yield
        finally:
            if self._is_warm:
                self._scripts_turn.enter_context(self.journal.heartbeat.opaque())
            self._is_warm = True


class Stream:
    """A script's data as a stream, which may be unable to give the same samples again after a rollback."""

    def __init__(self, dataset: Iterable[Any], journal: Journal, randomness: Randomness) -> None:
        self._dataset, self._journal, self._randomness = dataset, journal, randomness
        self._checksums: dict[int, int] = {}  # of each step's batches

    def note_batches(self, step: int, batches: Sequence[Any]) -> None:
        """Put it in the ledger if a step that is trained again has other samples than the first time."""
        checksum = zlib.crc32(b"".join(bytes_of(batches)))
        if self._checksums.setdefault(step, checksum) != checksum:
            last = max(self._checksums)
            reason = f"the dataset gave other samples after the rollback, so those of steps {step} to {last} are lost"
            self._journal.emit(Origin(f"step {step}", 1, 1).touched(step, "skip", reason, tokens=1, dropped=0))
            self._checksums = {earlier: each for earlier, each in self._checksums.items() if earlier < step}
            self._checksums[step] = checksum

    def refuse_if_used_up(self) -> None:
        """Explain an empty loader, if a rollback has emptied it."""
        if self._journal.state.rewinds > 1:  # the start is the first
            before = self._randomness.now()
            first = next(iter(self._dataset), _NONE_LEFT)
            self._randomness.return_to(before)
            if first is _NONE_LEFT:
                raise BadInput(f"The dataset gives no more samples. {READ_ONCE}") from None


@contextmanager
def opened(
    script: Script, identity: Identity, options: Options, resumes: bool | None
) -> Iterator[tuple[Session, Start, Device]]:
    """Take a script's run, and record how it ends. A stop, or a failure that moro can explain, exits the script."""
    supervision = Supervision.of_this_process()
    with ExitStack() as held:
        try:
            session, start = _begin(job_of(script, options, supervision), identity, resumes, supervision, held)
        except BadInput as problem:
            print(f"[ERROR] {printable(str(problem))}", file=sys.stderr)
            raise SystemExit(ExitCode.BAD_INPUT.value) from None
        job, journal = session.job, session.journal
        try:
            with closing(session.inbox), watching(open_memory(script.device, job.settings.memory), session) as device:
                device.guard.memory.lift()
                yield session, start, device
        except GeneratorExit:
            journal.finish("stopped", ExitCode.STOPPED, f"The script left its loop after step {journal.state.step}.")
            runs_ended[job.run.path] += 1
            atexit.register(_finish_unless_the_script_failed, job, journal.state.finished)
            raise
        except (StopRequested, Halt, BadInput) as error:
            code = session.finish(error)
            is_ctrl_c = isinstance(error, StopRequested) and session.inbox.stop.signal == signal.SIGINT
            raise (KeyboardInterrupt if is_ctrl_c else SystemExit(int(code))) from None
        except BaseException as error:
            session.finish(error if isinstance(error, Exception) else StopRequested("by the script"))
            raise
        journal.finish("done", ExitCode.DONE)
        runs_ended[job.run.path] += 1


def show(event: events.Event, line: str | None) -> None:
    """Print a run's log lines, except the routine ones, for which the script has its own."""
    is_routine = isinstance(event, events.Step) or getattr(event, "status", "") in {"saved", "certified"}
    if line and not is_routine:
        tqdm.write(line, file=sys.stderr)


def _begin(
    job: Job, identity: Identity, resumes: bool | None, supervision: Supervision | None, held: ExitStack
) -> tuple[Session, Start]:
    run = job.run
    if run.config.exists() and not run.events.exists():
        raise BadInput(f"{run.path} is not a run, and its {run.config.name} would be replaced. Choose another folder.")
    held.enter_context(holding(run, for_a_supervisor=_is_held_by_a_supervisor(run)))
    past = recorded_state(run)
    identity = replace(identity, reading={"run of its process": runs_ended[run.path] + 1})
    session = held.enter_context(closing(Session(with_its_start(job, identity, past, resumes), identity, show)))
    start = session.begin(past)
    if supervision:
        held.enter_context(stacks_on_request(run, and_on_a_crash=False))
        session.journal.heartbeat.beat(at_once=True)
        supervision.announce(run)
        held.callback(supervision.withdraw)

        def announce_a_move(event: events.Event, _line: str | None) -> None:
            if isinstance(event, events.Notice) and (known := supervision.run) and known.path != run.path:
                supervision.announce(run)

        session.journal.subscribe(announce_a_move)
    return session, start


def _is_held_by_a_supervisor(run: RunDirectory) -> bool:
    supervision = Supervision.of_this_process()
    return supervision is not None and supervision.held == str(run.path)


def _finish_unless_the_script_failed(job: Job, left: events.Finished | None) -> None:
    """Record a run as done that its script has left by `break`. Only the process's end tells that from an error."""
    if hasattr(sys, "last_value") or not job.run.events.exists():
        return
    with suppress(BadInput, OSError), holding(job.run, for_a_supervisor=_is_held_by_a_supervisor(job.run)):
        if (state := recorded_state(job.run)).finished == left:
            with open_journal(job.run, state, job.settings, None) as journal:
                journal.finish("done", ExitCode.DONE)
