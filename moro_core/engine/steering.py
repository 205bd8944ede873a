"""Carrying out commands on a running trainer."""

import re
import time
from dataclasses import dataclass
from typing import Any

from moro_core.checkpoints.folder import Saved
from moro_core.config.changes import apply_changes, check_live
from moro_core.config.settings import Settings
from moro_core.config.sources import from_assignment
from moro_core.device.budget import Budget
from moro_core.engine.attempt import Poll
from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.collective import Collective
from moro_core.engine.exclusions import Exclusions
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.task import Task, clamp_length_of
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.commands import ACTIONS, Command, Inbox
from moro_core.run.journal import Journal
from moro_core.text import counted, first_line, size

_PAUSED_POLL_SECONDS = 0.1


@dataclass(kw_only=True)
class Steering:
    """Carries out the commands that the monitor and `moro ctl` send, and answers each one."""

    inbox: Inbox
    poll: Poll
    task: Task[Any]
    collective: Collective
    checkpointer: Checkpointer
    exclusions: Exclusions
    guard: MemoryGuard
    settings: Settings
    journal: Journal

    def __post_init__(self) -> None:
        self._paused = self.journal.state.paused_by_command
        self._has_saved_to_wait = False

    def within_a_step(self) -> None:
        """Let a stop interrupt a step, and save if it waits for memory.

        A single worker also takes changes of settings, which may end an OOM.
        """
        self.poll()
        if self.guard.is_waiting and not self._has_saved_to_wait:
            self.checkpointer.save()
        self._has_saved_to_wait = self.guard.is_waiting
        if self.collective.world_size > 1:
            return
        for command in [command for command in self.inbox.waiting if command.action == "set"]:
            self.inbox.waiting.remove(command)
            self._carry_out(command)

    def between_steps(self) -> None:
        """Carry out all the commands that are waiting, and return when the run is not paused."""
        while True:
            self.poll()
            self.collective.between_steps()
            while self.inbox.waiting:
                self._carry_out(self.inbox.waiting.popleft())
                self.collective.between_steps()
            self.exclusions.keep_in_the_ledger()
            if not self._paused:
                return
            time.sleep(_PAUSED_POLL_SECONDS)
            self.guard.refresh()

    def _carry_out(self, command: Command) -> None:
        try:
            message, details = self._obey(command)
        except BadInput as refusal:
            self.inbox.answer(command, "refused", str(refusal).removeprefix("set: "))
        except Exception as error:
            self.inbox.answer(command, "refused", f"it was cut short: {first_line(error)}")
            raise
        else:
            self.inbox.answer(command, "applied", message, **details)
            if command.action == "set":
                self.guard.refresh()
                if cleared := self.checkpointer.clear_measured_cuts():
                    self.journal.emit(cleared)

    def _obey(self, command: Command) -> tuple[str, dict[str, Any]]:
        match command.action:
            case "pause" | "resume":
                return self._set_paused(command.action == "pause"), {}
            case "checkpoint":
                return self._checkpoint(), {}
            case "rollback":
                return self._go_back_to(self._ready_a_checkpoint(command.arguments)), {}
            case "exclude":
                return self._exclude(command.arguments, command.back_to), {}
            case "drain":
                return self.collective.drain(_rank(command.arguments)), {}
            case "set":
                changes = self._change(command.arguments)
                message = "Set " + ", ".join(f"{key} = {value}" for key, value in changes.items())
                return message, {"changes": changes, "clamp_length": clamp_length_of(self.task)}
        raise BadInput(f"the commands are {', '.join(ACTIONS)}")

    def _set_paused(self, paused: bool) -> str:
        if paused == self._paused:
            raise BadInput("the run is already paused" if paused else "the run is not paused")
        self._paused = paused
        return f"{'Paused' if paused else 'Resumed'} after step {self.journal.state.step}"

    def _checkpoint(self) -> str:
        step = self.journal.state.step
        self.checkpointer.save()
        if not self.checkpointer.store.holds(step):
            raise BadInput(f"checkpoint {step} could not be written; the log says why")
        return f"Checkpoint {step} is on disk"

    def _exclude(self, places: list[str], back_to: int | None) -> str:
        """Exclude rows, and roll back if that is asked for. If either is refused, neither is done."""
        samples = self.exclusions.find(places)
        try:
            target = None if back_to is None else self._ready_a_checkpoint([str(back_to)])
        except BadInput:
            gone = f"checkpoint {back_to} has just been pruned, or is damaged"
            raise BadInput(f"{gone}, so nothing was done. Ask again, to go back further") from None
        rollback = f"{self._go_back_to(target)}. " if target else ""
        new = [sample for sample in samples if sample not in self.exclusions]
        self.exclusions.add(samples)
        if not new:
            return f"{rollback}{'That row was' if len(samples) == 1 else 'Those rows were'} excluded already"
        return f"{rollback}Excluded {counted(len(new), 'row')} from step {self.journal.state.step + 1} on"

    def _ready_a_checkpoint(self, arguments: list[str]) -> Saved:
        """Return the certified checkpoint that a command names, verified. Step 0 may have to be brought back first."""
        if arguments == ["0"]:
            self.checkpointer.store.bring_back_the_start()
        certified = [each.step for each in self.checkpointer.store.certified()]
        wanted = arguments[0] if arguments else str(max(certified, default=0))
        if wanted not in map(str, certified):
            raise BadInput(
                f"{wanted} is not a certified checkpoint. These are: {', '.join(map(str, certified)) or 'none'}"
            )
        found = self.checkpointer.last_certified(at_most=int(wanted))
        if found is None or (arguments and found.step != int(wanted)):
            raise BadInput(f"checkpoint {wanted} is damaged")
        return found

    def _go_back_to(self, target: Saved) -> str:
        self.checkpointer.restore(target)
        step, to_step, scale = self.journal.state.step, target.step, self.checkpointer.healing.lr_scale
        self.journal.emit(events.Rollback(step=step, to_step=to_step, lr_scale=scale, cause="command"))
        return f"Rolled back from step {step} to checkpoint {to_step}, learning rate unchanged"

    def _change(self, assignments: list[str]) -> dict[str, Any]:
        if not assignments:
            raise BadInput("write section.key=value, such as healing.spike_factor=4")
        changes = check_live(self.settings, (item for text in assignments for item in from_assignment(text, "set")))
        trial, memory = self.settings.model_copy(deep=True), self.guard.memory
        apply_changes(trial, changes)
        budget, ready = Budget.of(memory.budget.reading, trial.memory), self.journal.state.ready
        if ready and budget.usable_mb < min(ready.resting_mb, memory.budget.usable_mb):
            raise BadInput(f"that leaves {budget.explain()}, and the run holds {size(ready.resting_mb)} at rest")
        apply_changes(self.settings, changes)
        return changes


def _rank(arguments: list[str]) -> int:
    if len(arguments) != 1 or not re.fullmatch("[0-9]{1,9}", arguments[0]):
        raise BadInput("name one worker by its rank, such as 2. `moro status` lists them")
    return int(arguments[0])
