"""How often a worker has been started again since the run last made progress."""

from moro_core.run.state import RunState

_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60.0


def wait_before(restart: int) -> float:
    """`restart` counts from 1, since the last progress."""
    return min(_LONGEST_WAIT_SECONDS, _FIRST_WAIT_SECONDS * 2.0 ** min(restart - 1, 10))


class Restarts:
    def __init__(self) -> None:
        self.count = 0
        self._furthest_step = self._newest_checkpoint = -1

    def note_progress(self, state: RunState) -> None:
        newest = max(state.checkpoints, default=-1)
        if state.step > self._furthest_step or newest > self._newest_checkpoint:
            self.count = 0
        self._furthest_step = max(self._furthest_step, state.step)
        self._newest_checkpoint = max(self._newest_checkpoint, newest)

    def take_one(self) -> float:
        """Returns the seconds to wait before it."""
        self.count += 1
        return wait_before(self.count)
