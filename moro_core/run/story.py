"""The story of a run: each fault, what was done about it, and what it cost."""

from collections import Counter
from dataclasses import dataclass, field

from moro_core.run import events
from moro_core.text import counted, duration

_PROGRESS = (events.Step, events.Ready, events.Validation, events.Answer, events.Started)
_NOT_FAULTS = {"command": "requested rollback", "drained": "drain"}
_FAULTS = (
    events.Oom,
    events.Divergence,
    events.Corruption,
    events.Restart,
    events.Cooling,
    events.Rollback,
    events.Started,
    events.Queued,
    events.WorkerLost,
)


@dataclass
class Incident:
    time: float
    step: int
    kind: str
    fault: str
    injected: bool = False
    remedies: list[str] = field(default_factory=list)
    samples: list[events.SampleTouched] = field(default_factory=list)
    seconds: float = 0.0  # from the last step before it, until the run is as far again
    steps_redone: int = 0
    file: str | None = None  # of the longest sample that was running
    line: int | None = None
    row: int | None = None

    @property
    def was_asked_for(self) -> bool:
        return self.kind in _NOT_FAULTS


class Story:
    def __init__(self) -> None:
        self.incidents: list[Incident] = []
        self.open: Incident | None = None
        self._over_at_step = 0
        self._since = 0.0  # when the run last made progress, or the open incident began

    def tally(self) -> str:
        """Sum up the faults, as in "2 faults and 1 drain cost 5s"."""
        names = Counter(_NOT_FAULTS.get(each.kind, "fault") for each in self.incidents)
        counts = " and ".join(counted(count, name) for name, count in names.most_common())
        return f"{counts} cost {duration(sum(each.seconds for each in self.incidents))}" if names else "No fault"

    def apply(self, event: events.Event, step: int, had_trainer: bool) -> None:
        """Add an event to the story. `step` and `had_trainer` are as they were before the event."""
        if isinstance(event, _FAULTS) and (fault := _fault(event, step, had_trainer)):
            self._begin(fault, event.steady_time)
        elif isinstance(event, events.Checkpoint) and event.status in {"damaged", "failed"}:
            self._note_checkpoint(event)
        if self.open:
            self._go_on(self.open, event, step)
        elif isinstance(event, _PROGRESS):
            self._since = event.steady_time

    def leave_out(self, seconds: float) -> None:
        """Leave time that the user chose to wait out of the cost of a fault."""
        self._since += seconds

    def _begin(self, incident: Incident, now: float) -> None:
        if self.open and _is_the_same_fault(self.open, incident):
            return
        if self.open:
            self._close(self.open, now)
        self.open, self._over_at_step = incident, max(self._over_at_step, incident.step)
        self.incidents.append(incident)

    def _go_on(self, incident: Incident, event: events.Event, step: int) -> None:
        now = event.steady_time
        incident.seconds = max(0.0, now - self._since)
        match event:
            case events.Heal(foreseen=False) if event.level > 1 or not incident.remedies:
                incident.remedies.append(event.message)
            case events.Regrouped() | events.Finding(kind="neighbour"):
                incident.remedies.append(event.message)
            case events.Rollback():
                incident.steps_redone += step - event.to_step
            case events.Ready():
                incident.steps_redone += max(0, step - event.step)
                incident.remedies.append(f"Resumed from checkpoint {event.step}")
            case events.SampleTouched() if event.step == incident.step and not event.is_excluded:
                incident.samples.append(event)
            case events.Step() if event.step >= self._over_at_step:
                self._close(incident, now - event.seconds)
                self._since, self._over_at_step = now, 0
            case events.Validation() if event.step >= self._over_at_step:
                self._close(incident, now)
            case events.Finished() if not event.restartable:  # otherwise its cost is known only after the resume
                self._close(incident, now)
                self._over_at_step = 0

    def _close(self, incident: Incident, end: float) -> None:
        incident.seconds, self.open, self._since = max(0.0, end - self._since), None, end

    def _note_checkpoint(self, event: events.Checkpoint) -> None:
        kind, last = f"checkpoint_{event.status}", self.incidents[-1] if self.incidents else None
        if event.status == "failed" and last and last.kind == kind:
            return
        fault = f"Checkpoint {event.step} {'is damaged' if event.status == 'damaged' else 'failed'}: {event.message}"
        remedy = "Passed over" if event.status == "damaged" else "Trained on, and tried again"
        self.incidents.append(Incident(event.time, event.step, kind, fault, remedies=[remedy]))


def _is_the_same_fault(earlier: Incident, later: Incident) -> bool:
    """Return whether two failures are one fault: an OOM's climb, or a bad row, which has to fail twice to be found."""
    if (earlier.kind, earlier.step) != (later.kind, later.step):
        return False
    return later.kind == "oom" or (later.kind == "nan" and earlier.injected == later.injected)


def _fault(event: events.Event, step: int, had_trainer: bool) -> Incident | None:
    match event:
        case events.Oom():
            rows = f"at {event.length:,} tokens" if event.length != 1 else f"with {counted(event.rows, 'sample')}"
            where = "in the optimizer update" if event.phase == "optimizer" else rows
            return Incident(
                event.time,
                event.step,
                "oom",
                f"Out of memory {where}",
                event.injected,
                file=event.file,
                line=event.line,
                row=event.row,
            )
        case events.Divergence():
            return Incident(event.time, event.step, event.kind, event.message.capitalize(), event.injected)
        case events.Corruption():
            return Incident(event.time, event.step, "corruption", event.message, event.injected, ["Step discarded"])
        case events.Restart():
            return Incident(event.time, step + 1, event.cause, event.message, event.injected, ["Worker restarted"])
        case events.Cooling(began=True):
            return Incident(event.time, step + 1, "heat", event.message, remedies=["Paused until it cooled"])
        case events.Rollback(cause="command"):
            remedy = f"Rolled back to checkpoint {event.to_step}"
            return Incident(event.time, step + 1, "command", "A rollback was asked for", remedies=[remedy])
        case events.Rollback(cause="mismatch"):
            remedy = f"Rolled back to checkpoint {event.to_step}"
            return Incident(event.time, step + 1, "mismatch", "The workers' weights differed", remedies=[remedy])
        case events.WorkerLost() if event.rank is not None:
            return Incident(event.time, step + 1, event.cause, f"Worker {event.rank}: {event.message}", event.injected)
        case events.Started() | events.Queued() if had_trainer:
            return Incident(event.time, step + 1, "died", "The trainer died without a word")
    return None
