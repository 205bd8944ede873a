"""A script's run: the parts of the one loop, for the script's own loop to call."""

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any

from torch import nn
from torch.utils.data import IterableDataset

from moro_core.checkpoints.tensors import is_finite
from moro_core.healing.detector import Detector
from moro_core.integrations.console import stopping_on_signals
from moro_core.integrations.learner import ScriptLearner
from moro_core.integrations.loss import Loss
from moro_core.integrations.opening import opened
from moro_core.integrations.options import Options
from moro_core.integrations.randomness import OwnGenerators, Randomness
from moro_core.integrations.script import Script
from moro_core.integrations.streams import Stream
from moro_core.integrations.workload import Row, ScriptWorkload
from moro_core.run import events
from moro_core.run.faults import Diverged, OutOfMemory
from moro_core.training.leading import leading, saving_on_the_way_out
from moro_core.training.loop import Loop
from moro_core.training.step import Proposal
from moro_core.training.trainee import Trainee


@contextmanager
def script_run(script: Script, options: Options, resumes: bool | None) -> Iterator["ScriptRun"]:
    identity = script.identity()
    with opened(script, identity, options, resumes) as (session, start, around), ExitStack() as held:
        held.enter_context(stopping_on_signals(session.inbox.stop))
        randomness = Randomness(script.device, script.generators)
        workload = ScriptWorkload(
            script.model,
            around,
            is_compiled=script.is_compiled,
            steps_per_epoch=script.steps_per_epoch,
            around_a_check=_sparing_the_state_of(script),
        )
        learner = ScriptLearner(script, {**script.parts, "random": randomness}, held)
        detector = Detector(around.settings.healing)
        trainee = Trainee(
            workload,
            learner,
            detector,
            around,
            identity,
            workload,
            script.samples,
            first_step=script.first_step,
            data_may_drift=True,
        )
        loop = held.enter_context(leading(trainee, session.job, session.inbox, start))
        with saving_on_the_way_out(loop.timeline):
            run = ScriptRun(script, trainee, loop, workload, learner, randomness)
            held.callback(run.scripts_turn.close)
            try:
                yield run
            except GeneratorExit:  # the script has left its loop, perhaps for an error that has broken the model
                with suppress(Exception):
                    loop.recovery.note_any_damage()
                raise


def _sparing_the_state_of(script: Script) -> Callable[[], AbstractContextManager[None]]:
    """Return a context for a check, which undoes what the loss does to the script's own generators and parts."""
    generators = OwnGenerators([script.loss_function, *script.model.modules()])
    at_the_start = generators.now()
    parts = [each for each in script.also if not isinstance(each, nn.Module)]  # a copy of a model may not fit

    @contextmanager
    def sparing() -> Iterator[None]:
        drawn, states = generators.now(), [copy.deepcopy(part.state_dict()) for part in parts]
        generators.return_to(at_the_start)  # so that every check draws the same
        try:
            yield
        finally:
            generators.return_to(drawn)
            for part, state in zip(parts, states, strict=True):
                part.load_state_dict(state)

    return sparing


class ScriptRun:
    def __init__(
        self,
        script: Script,
        trainee: Trainee[Row],
        loop: Loop[Any],
        workload: ScriptWorkload,
        learner: ScriptLearner,
        randomness: Randomness,
    ) -> None:
        self._step, self._loop, self._workload, self.learner = trainee.step, loop, workload, learner
        self.surroundings, self.randomness, self._given_rate = trainee.surroundings, randomness, script.learning_rate
        self._journal, self._state = trainee.surroundings.journal, trainee.surroundings.journal.state
        self.scripts_turn = ExitStack()  # it cannot report its progress, so a silence is put up with for longer
        self.scripts_turn.enter_context(self._journal.heartbeat.opaque())
        is_a_stream = isinstance(script.dataset, IterableDataset)
        self.stream = Stream(script.dataset, self._journal, randomness) if is_a_stream else None
        self._is_warm = False
        self._handed_back_at: float | None = None
        self._scripts_seconds = 0.0  # since the last update: its loader, its callbacks, its evaluation

    @property
    def step(self) -> int:
        """The last that has been applied."""
        return self._state.step

    @property
    def is_at_its_end(self) -> bool:
        return self._state.step >= self._state.total_steps

    def has_gone_back(self) -> bool:
        """To a checkpoint, since this was last asked."""
        was_restored, self.learner.was_restored = self.learner.was_restored, False
        return was_restored

    def between_steps(self) -> None:
        self.randomness.mark()
        self._take_over()
        self._loop.between_steps()
        self._handed_back_at = time.monotonic()
        self.surroundings.budget.memory.lift()

    def propose(self, batches: Sequence[Any], loss: Loss) -> Proposal | None:
        """Leaves the step's gradient on the weights. None if the run has gone back instead."""
        self._take_over()
        self.learner.note_thawed_weights()
        if self.stream:
            self.stream.note_batches(self.step + 1, batches)
        proposal = None
        with self._workload.offered(self.step + 1, batches, loss), self._moros_turn():
            try:
                while not self.learner.was_restored and not (proposal := self._loop.propose()):
                    pass
            except BaseException:
                if not self.learner.was_restored:
                    self._workload.begin(self.step + 1)  # what is saved now must not hold half a step
                raise
        scale = self.surroundings.settings.learning_rate / self._given_rate
        self.learner.rate_scale = scale * self._loop.timeline.lessons.lr_scale
        self.learner.torn |= proposal is not None  # until it is committed, nothing is saved
        seconds, self._scripts_seconds = self._scripts_seconds, 0.0
        return proposal and proposal.later_by(-seconds)

    def apply(self, proposal: Proposal) -> events.Step | None:
        """None if the run has gone back instead."""
        return self._committed(self._loop.apply(proposal, self.learner.rate))

    def commit(self, proposal: Proposal, rate: float) -> None:
        """After an update that the script has made."""
        self._committed(self._loop.commit(proposal, rate))

    def reject_a_spoilt_gradient(self) -> None:
        """For a script that has had its hands on a proposal's."""
        if not all(
            is_finite(each.coalesce().values() if each.is_sparse else each) for each in self.learner.gradients()
        ):
            self.learner.discard_gradients()
            self._loop.recovery.roll_back_from(
                self.step + 1, Diverged("nan", "a callback left a gradient that is not finite")
            )

    def as_shortage(self, error: Exception) -> OutOfMemory:
        """Raises `error` if it is anything else."""
        return self._step.as_shortage(error)

    def after_failed_update(self, fault: OutOfMemory) -> None:
        self._loop.recovery.after_failed_update(self.step + 1, fault)

    def weights_are_finite(self) -> bool:
        """Return whether every trained value is finite, and roll back if not."""
        return self._loop.recovery.weights_are_finite()

    def last_update_holds(self) -> bool:
        """Check the weights that the script is about to end with. If they are damaged, the run goes back."""
        return self._loop.recovery.last_update_holds()

    def finish(self) -> bool:
        """False if the run has gone back instead."""
        if holds := self.last_update_holds():
            self._loop.recovery.save_the_last_step()
        return holds

    def _committed(self, report: events.Step | None) -> events.Step | None:
        self.learner.torn = False
        self.randomness.mark()
        self._handed_back_at = time.monotonic()
        return report

    def _take_over(self) -> None:
        """What the script does between two updates is part of a step's time, and not lost."""
        if self._handed_back_at is not None:
            self._scripts_seconds += time.monotonic() - self._handed_back_at
        self._handed_back_at = None

    @contextmanager
    def _moros_turn(self) -> Iterator[None]:
        """The first step may be compiled, which takes minutes."""
        if self._is_warm:
            self.scripts_turn.close()
        try:
            yield
        finally:
            if self._is_warm:
                self.scripts_turn.enter_context(self._journal.heartbeat.opaque())
            self._is_warm = True
