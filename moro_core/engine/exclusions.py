"""Samples that the user has taken out of a run. Each leaves a gap in its steps, so no other sample moves."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from moro_core.engine.task import Locating, Task
from moro_core.errors import BadInput
from moro_core.run import events
from moro_core.run.journal import Journal


@dataclass(kw_only=True)
class Exclusions:
    """Their only record is the journal, in which they outlast any rollback and resume."""

    task: Task[Any]
    held_out: Sequence[int]
    given: Collection[int]  # by dataset.exclude
    journal: Journal

    def __post_init__(self) -> None:
        self._run = self.journal.state
        self._recorded_at: int | None = None  # the run's count of rewinds

    def __contains__(self, sample: int) -> bool:
        return sample in self._run.exclusions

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

    def add(self, samples: Iterable[int]) -> None:
        """Exclude samples from the next step on. Each goes into the ledger now, since it may have no step left."""
        for sample in sorted(set(samples) - self._run.data_loss.excluded):
            self.journal.emit(replace(self.entry(sample, self._run.step + 1), tokens_dropped=0))

    def keep_in_the_ledger(self) -> None:
        """Add those of the settings at a start, and again all that going back has taken out of the ledger."""
        if self._recorded_at != self._run.rewinds:
            self._recorded_at = self._run.rewinds
            self.add([*self.given, *self._run.exclusions])

    def entry(self, sample: int, step: int) -> events.SampleTouched:
        """Return the ledger's entry for a step that goes without an excluded sample."""
        origin, tokens, _ = self.task.describe(sample)
        return replace(origin.touched(step, "skip", "it was excluded", tokens, dropped=tokens), excluded_sample=sample)
