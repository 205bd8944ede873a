"""One worker process, as its supervisor sees it."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from moro_core.device.ram import kills_for_memory
from moro_core.errors import ExitCode
from moro_core.launch.job import Job
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import OPAQUE_TIMEOUT_SECONDS, STACKS_SIGNAL, Beat, read_beat
from moro_core.text import date_and_time, duration

_POLL_SECONDS = 0.1
_KILL_TIMEOUT_SECONDS = 120
_READINGS_OF_KILLS = 15  # a second apart: a large process takes a while to die, but not longer
_SET_PARENT_DEATH_SIGNAL = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Linux only


@dataclass(frozen=True)
class Exit:
    code: int | None  # negative for a signal; None if the process cannot be killed
    cause: events.RestartCause
    description: str
    piece: events.MicroBatchShape | None = None


def hand_over(job: Job, process: subprocess.Popen[bytes]) -> None:
    if process.stdin:
        with suppress(BrokenPipeError), process.stdin as pipe:  # if it has died, its exit code will say so
            pipe.write(job.encode())


class Worker:
    def __init__(
        self,
        job: Job,
        heartbeat: Callable[[], Path],
        *,
        locks: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """`heartbeat` says where that file is now, since the run directory may move."""
        self._job, self._heartbeat, supervisor = job, heartbeat, os.getpid()
        self._heard, self._patience, self._silence = 0.0, OPAQUE_TIMEOUT_SECONDS, 0.0
        self._polled_at = self._counted_at = time.monotonic()
        self._told_to_stop = False
        self._kills = deque([kills_for_memory()], maxlen=_READINGS_OF_KILLS)

        def die_with_the_supervisor() -> None:
            if _prctl:
                _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            if os.getppid() != supervisor:
                os._exit(ExitCode.CRASH)

        # In a session of its own, so that Ctrl-C reaches it once, through the supervisor.
        self._process = subprocess.Popen(
            job.script or [sys.executable, "-m", "moro_core", "worker"],
            stdin=None if job.script else subprocess.PIPE,
            pass_fds=locks,
            env=environment,
            start_new_session=True,
            preexec_fn=die_with_the_supervisor,
        )
        self.pid = self._trainer_pid = self._process.pid  # a script may be started through a shell
        hand_over(job, self._process)

    def watch(self, stop: StopFlag) -> Exit:
        """Until it has ended, by itself or because it hung."""
        while not (ending := self.poll(stop)):
            time.sleep(_POLL_SECONDS)
        return ending

    def poll(self, stop: StopFlag) -> Exit | None:
        if (code := self._process.poll()) is not None:
            return self._explain(code)
        now, timeout = time.monotonic(), self._job.settings.cluster.heartbeat_timeout
        self._silence += min(now - self._polled_at, 1.0)  # time in which the supervisor stood still is not counted
        self._polled_at = now
        if now - self._counted_at >= 1:
            self._counted_at = now
            self._kills.append(kills_for_memory())
        if (beat := self._last_beat()) and beat.time != self._heard:
            self._heard, self._patience, self._silence, self._trainer_pid = beat.time, beat.timeout, 0.0, beat.pid
        elif self._job.script and not self._heartbeat().is_symlink():
            self._silence, self._trainer_pid = 0.0, self.pid
        if stop.reason and not self._told_to_stop:
            self._told_to_stop = True
            self._signal(signal.SIGTERM)
        if self._silence > self._patience or (self._silence > timeout and self._is_frozen()):
            return self._kill_the_silent(self._silence)
        return None

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._trainer_pid, number)

    def _last_beat(self) -> Beat | None:
        beat = read_beat(self._heartbeat())
        return beat if beat and (beat.pid == self.pid or self._job.script) else None

    def _is_frozen(self) -> bool:
        try:
            return psutil.Process(self._trainer_pid).status() in {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}
        except psutil.Error:
            return False

    def _kill_the_silent(self, silence: float) -> Exit:
        stacks = (RunDirectory(self._heartbeat().resolve().parents[1]) if self._job.script else self._job.run).stacks
        with suppress(OSError), stacks.open("a") as file:
            print(f"\n{date_and_time(time.time())} Worker {self.pid} is silent:", file=file)
        # A stopped process cannot write its stacks, and writing them crashes while all its threads are waking up.
        for number in (signal.SIGCONT, STACKS_SIGNAL):
            self._signal(number)
            time.sleep(0.25)
        self._signal(signal.SIGKILL)
        self.kill()
        description = f"The worker was silent for {duration(silence)}, and was killed; its stacks are in {stacks.name}."
        try:
            return Exit(self._process.wait(_KILL_TIMEOUT_SECONDS), "hang", description)
        except subprocess.TimeoutExpired:
            return Exit(None, "hang", f"Worker {self.pid} hangs in the kernel, and cannot be killed.")

    def _explain(self, code: int) -> Exit:
        if code == -signal.SIGKILL and kills_for_memory() > self._kills[0]:
            piece = beat.piece if (beat := self._last_beat()) else None
            return Exit(code, "memory", "The kernel killed the worker for lack of RAM.", piece)
        if code < 0:
            return Exit(code, "crash", f"The worker died of signal {-code} ({signal.strsignal(-code)}).")
        if code == ExitCode.RESTART:
            return Exit(code, "device", "The worker has asked for a new process.")
        return Exit(code, "crash", f"The worker exited with code {code}.")
