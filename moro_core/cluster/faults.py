"""What can happen to a team."""

from moro_core.run.faults import Leaving, NeedsRestart


class Broken(Exception):
    """The team has lost a worker or a link, and has to meet again."""


class TimedOut(Broken):
    """Nobody has been at work for the whole of the collective timeout."""


class AllStartAgain(NeedsRestart):
    def __init__(self) -> None:
        super().__init__("A worker is lost, so all start again.", weights_intact=True)


class RunIsOver(Leaving):
    """Another worker has ended the run."""
