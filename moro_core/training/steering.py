"""Carrying out commands on a running trainer."""

import re
import time
from typing import Any

from moro_core.config.changes import apply_changes, check_live
from moro_core.config.sources import from_assignment
from moro_core.device.budget import Budget
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.commands import ACTIONS, Command
from moro_core.text import first_line, size
from moro_core.training.inbox import Inbox
from moro_core.training.timeline import Timeline
from moro_core.training.trainee import Trainee

_PAUSED_POLL_SECONDS = 0.1


class Steering:
    def __init__(self, inbox: Inbox, timeline: Timeline, trainee: Trainee[Any]) -> None:
        around = trainee.surroundings
        self._inbox, self._timeline, self._workload, self._peers = inbox, timeline, trainee.workload, trainee.step.peers
        self._budget, self._settings, self._journal = around.budget, around.settings, around.journal
        self._health, self._paused = around.health, around.journal.state.paused_by_command

    def pulse(self) -> None:
        """Within a step, only a stop or a change of settings can take effect, and that only on a lone worker."""
        self._check_in()
        if self._peers.world_size > 1:
            return
        for command in [command for command in self._inbox.waiting if command.action == "set"]:
            self._inbox.waiting.remove(command)
            self._carry_out(command)

    def between_steps(self) -> None:
        """Returns when the run is not paused."""
        while True:
            self._check_in()
            self._peers.between_steps()
            while self._inbox.waiting:
                self._carry_out(self._inbox.waiting.popleft())
                self._peers.between_steps()
            if not self._paused:
                return
            time.sleep(_PAUSED_POLL_SECONDS)
            self._budget.refresh()

    def _check_in(self) -> None:
        self._health.check()  # first: a stop would save what a broken device holds
        self._inbox.collect()

    def _carry_out(self, command: Command) -> None:
        try:
            message, details = self._obey(command)
        except BadInput as refusal:
            self._inbox.answer(command, "refused", str(refusal).removeprefix("set: "))
        except Exception as error:
            self._inbox.answer(command, "refused", f"it was cut short: {first_line(error)}")
            raise
        else:
            self._inbox.answer(command, "applied", message, **details)
            if command.action == "set":
                self._budget.refresh()
                if cleared := self._timeline.clear_measured_cuts():
                    self._journal.emit(cleared)

    def _obey(self, command: Command) -> tuple[str, dict[str, Any]]:
        match command.action:
            case "pause" | "resume":
                return self._set_paused(command.action == "pause"), {}
            case "checkpoint":
                return self._checkpoint(), {}
            case "rollback":
                return self._roll_back(command.arguments), {}
            case "drain":
                return self._peers.drain(_rank(command.arguments)), {}
            case "set":
                changes = self._change(command.arguments)
                message = "Set " + ", ".join(f"{key} = {value}" for key, value in changes.items())
                return message, {"changes": changes, "clamp_length": self._workload.clamp_length}
        raise BadInput(f"the commands are {', '.join(ACTIONS)}")

    def _set_paused(self, paused: bool) -> str:
        if paused == self._paused:
            raise BadInput("the run is already paused" if paused else "the run is not paused")
        self._paused = paused
        return f"{'Paused' if paused else 'Resumed'} after step {self._journal.state.step}"

    def _checkpoint(self) -> str:
        step = self._journal.state.step
        self._timeline.save()
        if not self._timeline.store.holds(step):
            raise BadInput(f"checkpoint {step} could not be written; the log says why")
        return f"Checkpoint {step} is on disk"

    def _roll_back(self, arguments: list[str]) -> str:
        step, certified = self._journal.state.step, [each.step for each in self._timeline.store.certified()]
        wanted = arguments[0] if arguments else str(max(certified, default=0))
        if wanted not in map(str, certified):
            raise BadInput(
                f"{wanted} is not a certified checkpoint. These are: {', '.join(map(str, certified)) or 'none'}"
            )
        found = self._timeline.last_certified(at_most=int(wanted))
        if found is None or (arguments and found[1].step != int(wanted)):
            raise BadInput(f"checkpoint {wanted} is damaged")
        self._timeline.restore(*found)
        to_step, scale = found[1].step, self._timeline.lessons.lr_scale
        self._journal.emit(events.Rollback(step=step, to_step=to_step, lr_scale=scale, cause="command"))
        return f"Rolled back from step {step} to checkpoint {to_step}, rate unchanged"

    def _change(self, assignments: list[str]) -> dict[str, Any]:
        if not assignments:
            raise BadInput("write section.key=value, such as healing.spike_factor=4")
        changes = check_live(self._settings, (item for text in assignments for item in from_assignment(text, "set")))
        trial, memory = self._settings.model_copy(deep=True), self._budget.memory
        apply_changes(trial, changes)
        budget, ready = Budget.of(memory.budget.reading, trial.memory), self._journal.state.ready
        if ready and budget.usable_mb < min(ready.resting_mb, memory.budget.usable_mb):
            raise BadInput(f"that leaves {budget.explain()}, and the run holds {size(ready.resting_mb)} at rest")
        apply_changes(self._settings, changes)
        return changes


def _rank(arguments: list[str]) -> int:
    if len(arguments) != 1 or not re.fullmatch("[0-9]{1,9}", arguments[0]):
        raise BadInput("name one worker by its rank, such as 2. `moro status` lists them")
    return int(arguments[0])
