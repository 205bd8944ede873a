"""Fire drills: faults on request, to show that healing works before it is needed."""

import resource
import signal
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.journal import Journal
from moro_core.text import did_you_mean

KINDS = ("oom", "nan", "spike", "hang", "crash", "corrupt")


@dataclass(frozen=True)
class Drill:
    """A fault of some kind that is to strike at some step."""

    kind: str
    step: int

    @classmethod
    def parse(cls, text: str, argument: str = "--inject") -> "Drill":
        """Read a drill as the user writes it, such as `oom@20`. `argument` is what an error calls it."""
        kind, _, step = text.partition("@")
        if kind not in KINDS:
            raise BadInput(f"{argument} {text}: the drills are {', '.join(KINDS)}.{did_you_mean(kind, KINDS)}")
        if not step.isdecimal() or not 1 <= len(step) <= 12 or int(step) < 1:
            raise BadInput(f"{argument} {text}: write KIND@STEP, such as {kind}@20. Steps count from 1.")
        if kind == "spike" and int(step) == 1:
            raise BadInput(f"{argument} {text}: a spike is measured against earlier steps. Choose step 2 or later.")
        return cls(kind, int(step))

    def __str__(self) -> str:
        return f"{self.kind}@{self.step}"


class Drills:
    """Fires each drill once in a run, on the worker that writes the journal. The journal remembers which have."""

    def __init__(self, drills: Iterable[Drill], journal: Journal) -> None:
        self._drills, self._journal = set(drills), journal

    def fire(self, kind: str, step: int) -> bool:
        """Return whether such a drill is due, and put it on record if so."""
        is_due = Drill(kind, step) in self._drills and (kind, step) not in self._journal.state.drills_fired
        if not is_due or not self._journal.is_writing:
            return False
        self._journal.emit(events.Drill(step=step, kind=kind))
        return True

    def strike_the_process(self, step: int) -> None:
        """Really crash or freeze this process, if such a drill is due."""
        if self.fire("crash", step):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        if self.fire("hang", step):
            threading.Event().wait()

    def warn_of_pitfalls(self) -> None:
        """Warn of drills that will never fire, and of those from which nothing would restart the run."""
        state, is_fatal = self._journal.state, any(each.kind in {"hang", "crash"} for each in self._drills)
        if is_fatal and state.started and not state.started.supervisor_pid:
            self._journal.warn("Nothing will restart this run after its drill. `moro launch` would")
        for drill in sorted(self._drills, key=lambda drill: drill.step):
            if not state.step < drill.step <= state.total_steps and (drill.kind, drill.step) not in state.drills_fired:
                self._journal.warn(f"The drill {drill} is outside the steps that are left to train")
