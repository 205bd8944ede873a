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
    kind: str
    step: int

    @classmethod
    def parse(cls, text: str) -> "Drill":
        kind, _, step = text.partition("@")
        if kind not in KINDS:
            raise BadInput(f"--inject {text}: the drills are {', '.join(KINDS)}.{did_you_mean(kind, KINDS)}")
        if not step.isdecimal() or not 1 <= len(step) <= 12 or int(step) < 1:
            raise BadInput(f"--inject {text}: write KIND@STEP, such as {kind}@20. Steps count from 1.")
        if kind == "spike" and int(step) == 1:
            raise BadInput(f"--inject {text}: a spike is measured against earlier steps. Choose step 2 or later.")
        return cls(kind, int(step))


class Drills:
    """Each fires once in a run: the journal remembers it across rollbacks and restarts."""

    def __init__(self, journal: Journal) -> None:
        self._drills, self._journal = set[Drill](), journal

    def fire(self, kind: str, step: int) -> bool:
        if Drill(kind, step) not in self._drills or (kind, step) in self._journal.state.drills_fired:
            return False
        self._journal.emit(events.Drill(step=step, kind=kind))
        return True

    def strike_the_process(self, step: int) -> None:
        """These two are real: only a supervisor, or the user, gets the run going again."""
        if self.fire("crash", step):
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        if self.fire("hang", step):
            threading.Event().wait()

    def arm(self, drills: Iterable[Drill]) -> None:
        """In the process that writes the journal."""
        self._drills, state = set(drills), self._journal.state
        if (
            state.started
            and not state.started.supervisor_pid
            and {"hang", "crash"} & {each.kind for each in self._drills}
        ):
            self._journal.warn("Nothing will restart this run after its drill. `moro launch` would")
        for drill in sorted(self._drills, key=lambda drill: drill.step):
            if not state.step < drill.step <= state.total_steps and (drill.kind, drill.step) not in state.drills_fired:
                self._journal.warn(f"The drill {drill.kind}@{drill.step} is outside the steps that are left to train")
