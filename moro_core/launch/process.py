"""The processes of a supervisor: a worker as seen from outside, the slot that it runs in, and the standby."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from moro_core.device.ram import Ram, kills_for_memory
from moro_core.errors import BadInput, ExitCode
from moro_core.launch.job import Job
from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import OPAQUE_TIMEOUT_SECONDS, STACKS_SIGNAL, Beat, read_beat
from moro_core.run.state import RunState
from moro_core.text import counted, date_and_time, duration

MORO = (sys.executable, "-m", "moro_core")
_KILL_TIMEOUT_SECONDS = 120
_READINGS_OF_KILLS = 15  # a second apart: a large process takes a while to die, but not longer
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 60.0
_FREE_MB_FOR_A_STANDBY, _FREE_MB_TO_KEEP_IT, _SECONDS_BEFORE_ANOTHER = 4096, 2048, 60
_SET_PARENT_DEATH_SIGNAL = 1
_prctl = getattr(ctypes.CDLL(None), "prctl", None)  # Linux only


@dataclass(frozen=True)
class Launcher:
    """Starts a supervisor's processes. Without a `script`, each is a worker that reads its job from a pipe."""

    script: Sequence[str] = ()
    inherited: Sequence[int] = ()  # file descriptors
    environment: Mapping[str, str] | None = None

    def start(self, *flags: str) -> subprocess.Popen[bytes]:
        supervisor = os.getpid()

        def die_with_the_supervisor() -> None:
            if _prctl:
                _prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
            if os.getppid() != supervisor:
                os._exit(ExitCode.CRASH)

        try:
            return subprocess.Popen(
                self.script or [*MORO, "worker", *flags],
                stdin=None if self.script else subprocess.PIPE,
                pass_fds=self.inherited,
                env=self.environment,
                start_new_session=True,  # so that Ctrl-C reaches it once, through the supervisor
                preexec_fn=die_with_the_supervisor,
            )
        except OSError as error:
            if not self.script:
                raise
            raise BadInput(f"Cannot run {self.script[0]}: {error.strerror}.") from None


@dataclass(frozen=True)
class Exit:
    """How a worker's process has ended."""

    code: int | None  # negative for a signal; None if the process cannot be killed
    cause: events.RestartCause
    description: str
    micro_batch: events.MicroBatchShape | None = None  # that was running at a kill for lack of RAM


def hand_over(job: Job, process: subprocess.Popen[bytes]) -> None:
    """Give a process its job through its standard input."""
    if process.stdin:
        with suppress(BrokenPipeError), process.stdin as pipe:  # if it has died, its exit code will say so
            pipe.write(job.encode())


class WorkerProcess:
    """Watches a worker's heartbeat, and kills it if it falls silent."""

    def __init__(self, job: Job, process: subprocess.Popen[bytes], heartbeat: Callable[[], Path]) -> None:
        """`heartbeat` says where that file is now, since the run directory may move."""
        self._job, self._process, self._heartbeat = job, process, heartbeat
        self.pid = self._trainer_pid = process.pid  # a script may be started through a shell
        self.started_at, self.has_trained = time.time(), False
        self._heard, self._timeout, self._silence = 0.0, OPAQUE_TIMEOUT_SECONDS, 0.0
        self._polled_at = self._counted_at = time.monotonic()
        self._told_to_stop = False
        self._kills = deque([kills_for_memory()], maxlen=_READINGS_OF_KILLS)
        hand_over(job, process)

    def poll(self, *, must_stop: bool) -> Exit | None:
        """Return the worker's exit if it has ended, by itself or because it hung."""
        if (code := self._process.poll()) is not None:
            return self._explain(code)
        now, timeout = time.monotonic(), self._job.settings.cluster.heartbeat_timeout
        self._silence += min(now - self._polled_at, 1.0)  # time in which the supervisor stood still is not counted
        self._polled_at = now
        if now - self._counted_at >= 1:
            self._counted_at = now
            self._kills.append(kills_for_memory())
        if (beat := self._last_beat()) and beat.time != self._heard:
            self._heard, self._timeout, self._silence, self._trainer_pid = beat.time, beat.timeout, 0.0, beat.pid
            self.has_trained = beat.has_trained
        elif self._job.script and not self._heartbeat().is_symlink():
            self._silence, self._trainer_pid = 0.0, self.pid
        if must_stop and not self._told_to_stop:
            self._told_to_stop = True
            self._signal(signal.SIGTERM)
        if self._silence > self._timeout or (self._silence > timeout and self._is_frozen()):
            return self._kill_the_silent(self._silence)
        return None

    def kill(self) -> None:
        """Kill the worker and whatever it has started."""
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
            running = beat.piece if (beat := self._last_beat()) else None
            return Exit(code, "memory", "The kernel killed the worker for lack of RAM.", running)
        if code < 0:
            return Exit(code, "crash", f"The worker died of signal {-code} ({signal.strsignal(-code)}).")
        if code == ExitCode.RESTART:
            return Exit(code, "device", "The worker has asked for a new process.")
        return Exit(code, "crash", f"The worker exited with code {code}.")


class Slot:
    """One place for a worker: its process, and when another is to follow it."""

    def __init__(self, job: Job) -> None:
        self.job, self.restarts = job, 0  # since the run last made progress
        self.process: WorkerProcess | None = None
        self._due_at: float | None = 0.0  # None: no process is to follow
        self._furthest_step = self._newest_checkpoint = -1

    @property
    def is_retired(self) -> bool:
        return self.process is None and self._due_at is None

    @property
    def is_due(self) -> bool:
        return self.process is None and self._due_at is not None and time.monotonic() >= self._due_at

    @property
    def is_out_of_restarts(self) -> bool:
        return self.restarts >= self.job.settings.cluster.max_restarts

    @property
    def no_progress(self) -> str:
        return f"{counted(self.restarts, 'restart')} brought no progress."

    def change_job(self, **changes: Any) -> None:
        self.job = replace(self.job, **changes)

    def occupy(self, process: WorkerProcess) -> None:
        self.process = process

    def vacate(self) -> None:
        """Let go of the process that has ended. No other follows unless a restart is scheduled."""
        self.process = self._due_at = None

    def note_progress(self, state: RunState) -> None:
        """Forget the restarts so far if the run has come further than ever, or has a newer checkpoint."""
        newest = max(state.checkpoints, default=-1)
        if state.step > self._furthest_step or newest > self._newest_checkpoint:
            self.restarts = 0
        self._furthest_step = max(self._furthest_step, state.step)
        self._newest_checkpoint = max(self._newest_checkpoint, newest)

    def schedule_a_restart(self) -> float:
        """Return the seconds until the next process, which double with each restart that brings no progress."""
        self.restarts += 1
        self.change_job(restarted=True)
        self._due_at = time.monotonic() + (seconds := wait_before(self.restarts))
        return seconds


def wait_before(restart: int) -> float:
    return min(_LONGEST_WAIT_SECONDS, _FIRST_WAIT_SECONDS * 2.0 ** min(restart - 1, 10))


class Standby:
    """A worker that has done its imports and waits for a job, so that a restart need not wait for them.

    It is started after the first step, which its imports would slow down, and only while RAM is plentiful.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._ram, self._due_at = Ram(), 0.0

    def keep_ready(self, launcher: Launcher) -> None:
        if time.monotonic() < self._due_at:
            return
        reading, self._due_at = self._ram.read(own_mb=0), time.monotonic() + 1
        free_mb = reading.total_mb - reading.others_mb
        if self._process and (self._process.poll() is not None or free_mb < _FREE_MB_TO_KEEP_IT):
            self.close()
            self._due_at += _SECONDS_BEFORE_ANOTHER
        elif not self._process and free_mb >= _FREE_MB_FOR_A_STANDBY:
            with suppress(OSError):  # a restart can do without
                self._process = launcher.start("--standby")

    def take(self) -> subprocess.Popen[bytes] | None:
        """Return the standby's process, to be given a job, if there is one."""
        if not self._process or self._process.poll() is not None:
            return None
        process, self._process = self._process, None
        return process

    def give_up(self) -> None:
        """Do without a standby from now on, because the kernel has killed a worker for lack of RAM."""
        self.close()
        self._due_at = float("inf")

    def close(self) -> None:
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=5)  # until it has let go of the run's lock
        self._process = None
