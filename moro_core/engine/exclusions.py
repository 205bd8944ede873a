"""Samples that the user has taken out of a run. Each leaves a gap in its steps, so no other sample moves."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from moro_core.engine.checkpointer import Checkpointer
from moro_core.engine.task import Locating, Task
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.journal import Journal


@dataclass(kw_only=True)
class Exclusions:
    """Those of the settings, and those of commands, which are kept with the healing state and outlast a rollback."""

    task: Task[Any]
    held_out: Sequence[int]
    given: Collection[int]  # by dataset.exclude
    checkpointer: Checkpointer
    journal: Journal

    def __post_init__(self) -> None:
        self._recorded_at: int | None = None  # the run's count of rewinds

    def __contains__(self, sample: int) -> bool:
        return sample in self.given or sample in self.checkpointer.healing.excluded

    def find(self, places: Sequence[str]) -> list[int]:
        """Return the samples at some FILE:LINE, or raise `BadInput` if any of them cannot be excluded."""
        if not isinstance(self.task, Locating):
            raise BadInput("a script's samples have no file and line. Take them out of its dataset")
        if not places:
            raise BadInput("name the rows as FILE:LINE, such as train.jsonl:12")
        found = {sample: place for place in places for sample in self.task.locate(place)}
        if held_out := found.keys() & self.held_out:
            raise BadInput(f"{found[min(held_out)]} is held out for validation, and is never trained")
        return list(found)

    def add(self, samples: Sequence[int]) -> None:
        self.checkpointer.healing.excluded.update(samples)
        self.checkpointer.save_healing_state()
        self._recorded_at = None

    def record(self) -> None:
        """Put each excluded sample in the ledger, even one that has no step left. Going back can take entries out."""
        run = self.journal.state
        if self._recorded_at == run.rewinds:
            return
        self._recorded_at = run.rewinds
        for sample in sorted({*self.given, *self.checkpointer.healing.excluded}):
            if (entry := self.entry(sample, run.step + 1)).place not in run.data_loss.excluded:
                self.journal.emit(replace(entry, tokens_dropped=0))

    def entry(self, sample: int, step: int) -> events.SampleTouched:
        """Return the ledger's entry for a step that goes without an excluded sample."""
        origin, tokens = self.task.describe(sample)
        return replace(origin.touched(step, "skip", "it was excluded", tokens, dropped=tokens), excluded=True)
