"""Monitoring alone, for a set-up in which one process cannot repeat a step by itself."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from moro_core.checkpoints.folder import Identity
from moro_core.healing.detector import LossHistory
from moro_core.integrations.opening import opened
from moro_core.integrations.options import Options
from moro_core.integrations.script import Script
from moro_core.run import events
from moro_core.training.inbox import Inbox
from moro_core.training.surroundings import Surroundings


@contextmanager
def watched(script: Script, options: Options, obstacle: str) -> Iterator["Watch"]:
    """In one process of the run. It calls no collective, so it cannot hold up the others."""
    with opened(script, Identity({}, [], script.model_name), options, resumes=False) as (session, _, around):
        around.journal.warn(f"moro cannot heal {obstacle}. It only monitors this run, which takes no commands")
        around.journal.emit(
            events.Ready(
                step=script.first_step,
                total_steps=script.total_steps,
                steps_per_epoch=script.steps_per_epoch,
                samples=script.samples,
                validation_samples=0,
                clamp_length=0,
                trainable_parameters=sum(each.numel() for each in script.model.parameters() if each.requires_grad),
                precision=script.precision,
                resting_mb=round(around.budget.memory.used_mb(), 1),
                lr_scale=1.0,
                certified=[],
                fingerprints={},
            )
        )
        with around.journal.heartbeat.opaque():
            yield Watch(script, around, session.inbox, obstacle)


class Watch:
    def __init__(self, script: Script, around: Surroundings, inbox: Inbox, obstacle: str) -> None:
        self.journal, self._memory, self._inbox, self._obstacle = around.journal, around.budget.memory, inbox, obstacle
        self._batch_size, self._history, self._began = script.batch_size, LossHistory(), time.monotonic()
        self._recomputes = bool(script.settings.get("training.gradient_checkpointing"))

    def begin_step(self) -> None:
        self._began = time.monotonic()
        self._memory.reset_peak()

    def report(self, step: int, loss: float, rate: float, grad_norm: float, tokens: int, world_size: int) -> None:
        """The loss and the tokens are this process's."""
        if is_finite := math.isfinite(loss):
            self._history = self._history.after(step, loss)
        else:
            self.journal.warn_once("The loss is not finite, and nothing is rolled back")
        self.journal.emit(
            events.Step(
                step=step,
                loss=loss if is_finite else None,
                lr=rate,
                grad_norm=grad_norm if math.isfinite(grad_norm) else 0.0,
                tokens=tokens,
                target_tokens=tokens,
                seconds=round(time.monotonic() - self._began, 6),
                memory_mb=round(self._memory.peak_mb(), 1),
                world_size=world_size,
                ema=self._history.ema,
                micro_batch=self._batch_size,
                recompute="on" if self._recomputes else "off",
            )
        )
        self.journal.pulse()
        self._inbox.refuse_all(f"moro only monitors {self._obstacle}")
