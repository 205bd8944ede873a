"""What level 5 has decided so far. A rollback restores everything but this."""

import math

import msgspec


class Cut(msgspec.Struct, frozen=True):
    """One cut of the learning rate."""

    step: int  # whose failure caused it
    factor: float
    injected: bool = False
    measured_at: float | None = None  # the value of training.learning_rate, for a cut that was measured

    def is_a_backoff_at(self, step: int) -> bool:
        return self.step == step and not self.injected and not self.measured_at


class HealingState(msgspec.Struct):
    """The cuts of the learning rate, the rollbacks since the last progress, and the samples that are skipped."""

    cuts: list[Cut] = []
    rollbacks: int = 0  # since the last progress
    without_a_cut: int = 0  # of those
    furthest_failure: int = 0
    skipped: dict[int, str] = {}  # sample: reason
    hard: set[int] = set()  # the samples that have been named
    hard_steps: int = 0

    @property
    def lr_scale(self) -> float:
        return math.prod((cut.factor for cut in self.cuts), start=1.0)

    @property
    def last_fault(self) -> int | None:
        """The furthest step at which a real fault has caused a cut."""
        return max((cut.step for cut in self.cuts if not cut.injected), default=None)

    @property
    def last_cut_failed(self) -> bool:
        """Whether the run has made no progress since its last cut."""
        return self.rollbacks > 0 and self.last_fault == self.furthest_failure

    def count_a_hard_step(self) -> int:
        """Count one more step whose loss spiked with sound weights, and return how many there have been."""
        self.hard_steps += 1
        return self.hard_steps

    def failed_before(self, step: int) -> bool:
        return any(cut.is_a_backoff_at(step) for cut in self.cuts)

    def note_rollback(self, step: int, cut: Cut | None) -> None:
        self.rollbacks += 1
        self.furthest_failure = max(self.furthest_failure, step)
        if cut:
            self.cuts.append(cut)
        else:
            self.without_a_cut += 1

    def blame_data(self, step: int) -> None:
        """Undo the cuts that `step` caused and forgive their rollbacks, since the data was at fault."""
        kept = [cut for cut in self.cuts if not cut.is_a_backoff_at(step)]
        self.rollbacks = max(0, self.rollbacks - (len(self.cuts) - len(kept)))
        self.cuts = kept

    def clear_cuts_measured_at_another(self, learning_rate: float) -> bool:
        """Drop the cuts that were measured for another setting than `learning_rate`. Return whether there were any."""
        kept = [cut for cut in self.cuts if cut.measured_at in (None, learning_rate)]
        if len(kept) == len(self.cuts):
            return False
        self.cuts = kept
        self.rollbacks = self.without_a_cut = self.furthest_failure = 0
        return True

    def give_up(self) -> None:
        """Take back the cuts that did not help, so that a start with better settings has a fresh chance."""
        self.cuts = self.cuts[: max(0, len(self.cuts) - self.rollbacks + self.without_a_cut)]
        self.rollbacks = self.without_a_cut = self.furthest_failure = 0

    def made_progress(self, step: int, healthy_steps: int) -> bool:
        """Forgive the rollbacks if the run has stayed healthy well past its last failure, and return whether so."""
        if self.rollbacks and step >= self.furthest_failure + healthy_steps:
            self.rollbacks = self.without_a_cut = self.furthest_failure = 0
            return True
        return False
