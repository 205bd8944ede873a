"""Building the engine around a script."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from moro_core.checkpoints.identity import Identity
from moro_core.engine.oom import RetryOnOom
from moro_core.integrations.first_batches import FirstBatches
from moro_core.integrations.opening import opened
from moro_core.integrations.options import Options
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.run import Decide, ScriptRun, decide_unless
from moro_core.integrations.script import Script
from moro_core.integrations.state import ScriptState
from moro_core.integrations.task import ScriptTask
from moro_core.launch.session import Session
from moro_core.launch.startup import Device, Worker
from moro_core.recipes import DataSummary, Recipe

T = TypeVar("T", bound=ScriptTask)


@dataclass(frozen=True)
class ScriptParts:
    """A script in the forms that the engine takes."""

    script: Script
    task: ScriptTask
    state: ScriptState
    first_batches: FirstBatches
    randomness: Randomness

    def recipe(self, identity: Identity) -> Recipe:
        return Recipe(
            task=self.task,
            state=self.state,
            checkpointing=self.task.checkpointing,
            reference_rows=self.first_batches,
            data=DataSummary(self.script.samples, self.script.steps_per_epoch),
            identity=identity,
            precision=self.script.precision,
            first_step=self.script.first_step,
        )

    def run(self, retry: RetryOnOom[Any], decide: Decide) -> ScriptRun:
        return ScriptRun(
            script=self.script,
            decide=decide,
            task=self.task,
            first_batches=self.first_batches,
            state=self.state,
            randomness=self.randomness,
            guard=retry.guard,
            settings=retry.settings,
            journal=retry.journal,
        )


@contextmanager
def script_run(script: Script, options: Options, resumes: bool | None) -> Iterator[ScriptRun]:
    """Open the run of a script that has one process, with the script as its recipe."""
    if (processes := os.environ.get("WORLD_SIZE", "1")) != "1":  # first, since it explains a run that is taken
        print(
            f"[WARN] The launcher has started {processes} processes, but the script has not connected them, so each "
            "trains a model of its own and needs a run directory of its own. To train one model together, a plain loop "
            "needs init_process_group and DDP or FSDP2, and a Trainer without GPUs needs use_cpu=True.",
            file=sys.stderr,
        )
    with opened(script, script.identity(), options, resumes) as (session, start, device), ExitStack() as held:
        hold_off_signals(session, device, held)
        randomness, task = Randomness(script.device, script.generators), task_of(script, ScriptTask, session, device)
        state = ScriptState(script, {**script.parts, "random": randomness}, held)
        parts = ScriptParts(script, task, state, FirstBatches(task, script), randomness)
        worker = Worker(session, device, parts.recipe(session.identity))
        trainer = worker.lead(start)
        run = parts.run(worker.retry, lambda decision, fault=None: decide_unless(fault, trainer, decision))
        with trainer.saving_on_error(), closing(run), checking_an_early_end(trainer.recovery.note_any_damage):
            yield run


def task_of(script: Script, kind: Callable[..., T], session: Session, device: Device) -> T:
    return kind(
        script.model,
        device.guard,
        session.job.settings,
        session.journal,
        precision=script.precision,
        is_compiled=script.is_compiled,
        training=True,
    )


def hold_off_signals(session: Session, device: Device, held: ExitStack) -> None:
    """Turn signals into a clean stop until `held` is closed, and the last save has been written."""
    held.enter_context(session.inbox.stop.take_signals(in_a_script=True))
    held.callback(device.store.wait)


@contextmanager
def checking_an_early_end(check: Callable[[], object]) -> Iterator[None]:
    """Check the weights if the script leaves its loop, perhaps for an error that has broken the model."""
    try:
        yield
    except GeneratorExit:
        with suppress(Exception):
            check()
        raise
