"""A run's curves for experiment trackers. No failure of one holds up the trainer. Internal."""

import subprocess
import sys
import threading
from contextlib import closing, suppress

from moro_core.run.directory import RunDirectory
from moro_core.run.journal import Journal
from moro_core.run.trackers.tensorboard import TensorBoard

CLOSING_TIMEOUT_SECONDS = 20


def report_to(name: str, run: RunDirectory, journal: Journal) -> "closing[TensorBoard] | closing[_Relay]":
    """Start reporting a run to one of `training.report_to`, until the returned context ends."""
    if name != "tensorboard":
        return closing(_Relay(name, run, journal))
    journal.subscribe(board := TensorBoard(run.tensorboard))
    return closing(board)


class _Relay:
    """A process that follows the journal, and hands it to a tracker's client (`relay.py`).

    In the trainer's own process, a client would count against its memory, and could hang its exit.
    """

    def __init__(self, name: str, run: RunDirectory, journal: Journal) -> None:
        self._name, self._journal, self._is_closed = name, journal, False
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"{__name__}.relay", name, str(run.path)],
            stdin=subprocess.PIPE,  # its end tells the relay to finish, even if the trainer is killed
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a client may print its key
            start_new_session=True,
            encoding="utf-8",
        )
        self._listener = threading.Thread(target=self._pass_on_complaints, name=f"moro-{name}", daemon=True)
        self._listener.start()

    def close(self) -> None:
        """Give the relay a moment to catch up, since the machine may end with the trainer. It then goes on alone."""
        self._is_closed = True
        assert self._process.stdin
        self._process.stdin.close()
        if self._journal.state.ended:  # or else a supervisor waits for this worker, to start the next
            with self._journal.heartbeat.opaque():
                self._listener.join(CLOSING_TIMEOUT_SECONDS)
            if self._listener.is_alive():
                self._warn(f"{self._name} has not taken the last steps yet. moro keeps trying for a few minutes")

    def _pass_on_complaints(self) -> None:
        assert self._process.stdout
        with self._process.stdout as complaints:
            for complaint in complaints:
                self._warn(complaint.strip())
        if self._process.wait() and not self._is_closed:
            self._warn(f"Nothing more is reported to {self._name}, whose client has crashed")

    def _warn(self, message: str) -> None:
        if self._is_closed or self._journal.state.ended:  # the closing line stays the last of the log
            with suppress(OSError, ValueError):
                print(f"[WARN] {message}", file=sys.stderr)
        else:
            self._journal.warn(message)
