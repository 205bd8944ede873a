"""The parts of the engine's loop, for a script's own loop to call."""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

from torch.utils.data import IterableDataset

from moro_core.checkpoints.tensors import are_finite
from moro_core.config.settings import Settings
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.step import Proposal, as_oom, update
from moro_core.engine.trainer import Trainer
from moro_core.errors import BadInput
from moro_core.integrations.first_batches import FirstBatches
from moro_core.integrations.generation import HealedGeneration, cannot_sample
from moro_core.integrations.model import local_part
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.script import Loss, Script, bytes_of
from moro_core.integrations.state import ScriptState
from moro_core.integrations.task import ScriptTask
from moro_core.run import events
from moro_core.run.faults import Diverged, OutOfMemory
from moro_core.run.journal import Journal
from moro_core.run.ledger import Origin

READ_ONCE = (
    "A rollback and each epoch read the dataset again, so one that can be read only once will not do. "
    "Use a list, or an IterableDataset whose __iter__ starts from the beginning each time."
)
_NONE_LEFT = object()
T = TypeVar("T")
Fault = OutOfMemory | Diverged
"""What has spoilt the update of a step, after its gradient was found sound."""


class Decide(Protocol):
    """Has the engine's trainer decide something. With several ranks only the first has one, and all get its result."""

    def __call__(self, decision: Callable[[Trainer], T], fault: Fault | None = None, /) -> T | None:
        """Return the result of `decision`, or None if a fault on any rank has rolled the run back instead."""


def decide_unless(fault: Fault | None, trainer: Trainer, decision: Callable[[Trainer], T]) -> T | None:
    """Return the result of a decision, or recover from a fault in its place."""
    step = trainer.journal.state.step + 1
    match fault:
        case None:
            return decision(trainer)
        case OutOfMemory():
            trainer.recovery.after_failed_update(step, fault)
        case Diverged():
            trainer.recovery.roll_back_from(step, fault)
    return None


class ScriptRun:
    """The engine's trainer, for a script that has the loop and the data. The two take turns."""

    def __init__(
        self,
        *,
        script: Script,
        decide: Decide,
        task: ScriptTask,
        first_batches: FirstBatches,
        state: ScriptState,
        randomness: Randomness,
        guard: MemoryGuard,
        settings: Settings,
        journal: Journal,
    ) -> None:
        self._decide = decide
        self._task = task
        self._first_batches = first_batches
        self._given_lr = script.learning_rate
        self.state, self.randomness, self.guard = state, randomness, guard
        self.settings, self.journal = settings, journal
        self.generation = HealedGeneration(task, guard, settings, journal)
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
        self._decide(Trainer.between_steps)
        self._handed_back_at = time.monotonic()
        self.guard.memory.lift()

    def propose(
        self, batches: Sequence[Any], loss: Loss, generate: Callable[[Any], Any] | None = None
    ) -> Proposal | None:
        """Compute the next step from its batches, and leave its gradient on the weights. None means a rollback.

        With `generate`, the batches are prompts. What it makes of each is kept for all attempts at the step.
        """
        step = self.step + 1
        self.state.note_thawed_weights()
        if self.stream:
            self.stream.note_batches(step, batches)
        if generate and not (batches := self._generated_from(batches, generate)):
            return None
        self._count_the_scripts_time()
        with self._task.given(step, batches, loss), self._moros_turn():
            self._first_batches.collect(step)
            try:
                proposal, lr_scale = self._decide(self._propose) or (None, self.state.lr_scale)
            except BaseException:
                if not self.state.was_restored:
                    self._task.begin_attempt(step)  # what is saved now must not hold half a step
                raise
        self.state.scale_learning_rate(lr_scale)
        seconds, self._scripts_seconds = self._scripts_seconds, 0.0
        if not proposal:
            return None
        self.state.mark_dirty()  # until the step is committed, nothing is saved
        return proposal.later_by(-seconds)

    def apply(self, proposal: Proposal) -> events.Step | None:
        """Make the update and commit the step. None means a rollback."""
        learning_rate = self.state.learning_rate
        return self.commit(proposal, learning_rate, update(self.state, proposal, learning_rate, self.guard.memory))

    def commit(self, proposal: Proposal, learning_rate: float, fault: Fault | None = None) -> events.Step | None:
        """Commit a step whose update has been made. None means a rollback, for a fault of the update on any rank."""
        return self._hand_back(self._decide(lambda trainer: trainer.commit(proposal, learning_rate), fault))

    def as_oom(self, error: Exception) -> OutOfMemory:
        """Return the fault for an OOM in the script's update, and raise any other error again."""
        return as_oom(error, self.guard.memory)

    def roll_back_from(self, fault: Fault | None) -> None:
        """Roll back if this rank or another has a fault."""
        self._decide(lambda _: None, fault)

    def reject_a_spoilt_gradient(self) -> None:
        """Roll back if the script has made a proposal's gradient infinite or NaN."""
        fault = None
        if not are_finite(map(local_part, self.state.gradients())):
            self.state.discard_gradients()
            fault = Diverged("nan", "a callback left a gradient that is not finite")
        self.roll_back_from(fault)

    def weights_are_finite(self) -> bool:
        """Return whether every trained value is a number, and roll back if not."""
        return bool(self._decide(lambda trainer: trainer.recovery.weights_are_finite()))

    def last_update_holds(self) -> bool:
        """Check the weights that the run is about to end with. False means a rollback."""
        return bool(self._decide(lambda trainer: trainer.recovery.last_update_holds()))

    def finish(self) -> bool:
        """Check and save the last step. Return False if the run has rolled back instead."""
        if holds := self.last_update_holds():
            self._decide(lambda trainer: trainer.recovery.save_the_last_step())
        return holds

    def close(self) -> None:
        self._scripts_turn.close()

    def _propose(self, trainer: Trainer) -> tuple[Proposal | None, float]:
        """Return the next step, or None after a rollback, and the factor for the script's learning rate."""
        proposal = None
        while not self.state.was_restored and not (proposal := trainer.propose()):
            pass
        changed_live = self.settings.learning_rate / self._given_lr
        return proposal, changed_live * trainer.lr_scale

    def _generated_from(self, prompts: Sequence[Any], generate: Callable[[Any], Any]) -> list[Any]:
        """Return the batches to train on, or none after a rollback."""
        try:
            return [generate(each) for each in prompts]
        except RuntimeError as error:
            if not cannot_sample(error) or not self._task.has_batches:
                raise
        if self.last_update_holds():
            self.roll_back_from(Diverged("nan", "the probabilities to sample from are not finite"))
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
