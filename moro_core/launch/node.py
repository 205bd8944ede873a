"""The supervisor's policy for a machine with several workers, and the store at which they find each other."""

import errno
import ipaddress
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from moro_core.config.layout import Layout
from moro_core.device.network import resolve
from moro_core.errors import BadInput, ExitCode
from moro_core.launch.job import Job
from moro_core.launch.process import MORO, Exit, Launcher, Slot, WorkerProcess
from moro_core.run import events
from moro_core.run.commands import StopFlag
from moro_core.run.directory import RunDirectory
from moro_core.run.heartbeat import read_beat
from moro_core.run.journal import Listener, open_journal
from moro_core.run.loglines import log_line
from moro_core.run.members import Members
from moro_core.run.reader import RunReader, recorded_state
from moro_core.run.state import RunState

_SECONDS_TO_END = 30.0
_FOR_GOOD = {ExitCode.RETIRED, ExitCode.BAD_INPUT, None}
_CAUSES: dict[int | None, events.LossCause] = {ExitCode.STOPPED: "stopped", ExitCode.RETIRED: "evicted"}
_NOT_FOR_US = {errno.EADDRNOTAVAIL, errno.EADDRINUSE}  # another machine's address; a store that is there already


class _Loss(NamedTuple):
    """How a slot's last worker ended."""

    code: int | None = None
    why: str = ""
    was_drained: bool = False


class Node:
    """The policy for several workers. They recover by themselves, and their leader writes the journal."""

    def __init__(self, job: Job, layout: Layout, listener: Listener | None, stop: StopFlag, held: ExitStack) -> None:
        self._layout, self._listener, self._stop, self._members = layout, listener, stop, Members(job.run)
        self._reader = RunReader(job.run)
        self._reader.read_on()
        self._server = held.enter_context(closing(_StoreServer(job.run, layout))) if layout.port else None
        self._let_an_ended_launch_go(job.run)
        launch = held.enter_context(self._members.node(layout.flags, may_join=self._server is not None))
        held.enter_context(job.run.followed())
        store_folder = "" if self._server else held.enter_context(_private_folder(job.run))
        self._job = replace(job, launch=launch.id, store_folder=store_folder)
        numbers = range(layout.processes)
        self.slots = [Slot(replace(self._job, slot=each, is_spare=each >= layout.per_node)) for each in numbers]
        threads = max(1, len(os.sched_getaffinity(0)) // layout.per_node)
        environment = {"OMP_NUM_THREADS": str(threads), "TORCH_CPP_LOG_LEVEL": "ERROR", **os.environ}
        self.launcher = Launcher(environment=environment)
        self._losses = dict.fromkeys(self.slots, _Loss())
        self._only_if_short = set[Slot]()  # these get a worker only while the run is below its minimum
        self._ended_at: float | None = None

    def heartbeat_of(self, slot: Slot) -> Path:
        return self._members.path_of(slot.job.name)

    def poll(self) -> bool:
        if self._finished():
            self._ended_at = self._ended_at or time.monotonic()
        elif self._server:
            self._server.keep_up()
        must_stop = bool(self._ended_at or self._stop.reason)
        for slot in self.slots:
            if not slot.process and (must_stop or self._job.run.was_deleted):
                slot.vacate()
            elif slot.process and self._ended_at and time.monotonic() - self._ended_at > _SECONDS_TO_END:
                slot.process.kill()
        return must_stop

    def prepare_a_start(self, slot: Slot) -> bool:
        if slot in self._only_if_short:
            layout = replace(self._layout, least_shards=self._members.least_shards() or 0)
            if len(self._members.living()) >= layout.least_workers:
                return False
        slot.change_job(name=Members.new_name())
        return True

    def after_exit(self, slot: Slot, process: WorkerProcess, ending: Exit) -> None:
        """Leave the reason for the leader to record, and schedule a restart unless the worker has left for good."""
        status = beat.status if (beat := read_beat(self.heartbeat_of(slot))) else None
        has_spoken = ending.cause in {"crash", "device"} and (ending.code or 0) > 0
        why = (status.last_words if status and has_spoken else "") or ending.description
        cause = _CAUSES.get(ending.code, ending.cause)
        self._members.note_ending(slot.job.name, events.Ending(cause, why, ending.micro_batch))
        if status is None or status.worker.memory_mb:  # what others achieve while it fails to load is not its progress
            slot.note_progress(self._echo())
        if ending.code not in _FOR_GOOD and slot.is_out_of_restarts:
            why += f" {slot.no_progress}"
        elif ending.code not in _FOR_GOOD:
            slot.schedule_a_restart()
            slot.change_job(is_spare=slot.job.is_spare or (status is not None and status.worker.rank is not None))
            self._only_if_short.discard(slot)
            if self._job.settings.cluster.recovery == "elastic" and ending.code != ExitCode.RESTART:
                self._only_if_short.add(slot)
        self._losses[slot] = _Loss(ending.code, why, status is not None and status.is_drained)
        if slot.is_retired and ending.code != ExitCode.BAD_INPUT and not self._stop.reason and not self._finished():
            self._say("info", f"This node starts no worker in the place of one that has ended: {why}")

    def exit_code(self) -> int:
        """Return the run's exit code. If no worker has ended the run, the last node to go puts its end on record."""
        if finished := self._finished():
            return finished.exit_code
        worst = min(self._losses.values(), key=lambda loss: loss.code in {ExitCode.STOPPED, ExitCode.RETIRED})
        is_clean, run = bool(self._stop.reason) or worst.was_drained, self._job.run
        code = ExitCode.STOPPED
        if not is_clean:
            code = ExitCode.BAD_INPUT if worst.code == ExitCode.BAD_INPUT else ExitCode.GAVE_UP
        if not run.has_members():
            with suppress(BadInput), run.locked():
                if (state := recorded_state(run)).is_of(self._job.launch) and not state.finished:
                    with open_journal(run, state, self._job.settings, self._listener) as journal:
                        if self._stop.reason:
                            return journal.finish("stopped", code, self._job.stop_message(self._stop.reason, state))
                        return journal.finish("gave_up", code, f"No worker is left. The last: {worst.why}")
        if code == ExitCode.BAD_INPUT:
            raise BadInput(worst.why)
        if is_clean:
            self._say("info", "This node has left the run")
        else:
            self._say("warning", f"This node has left the run: {worst.why}")
        return code

    def _echo(self) -> RunState:
        """Show what has been added to the journal, and return the run's state."""
        if self._reader.was_started_over():
            self._reader = RunReader(self._reader.run)
        state = self._reader.state
        for event in (event for chunk in self._reader.new_chunks() for event in chunk):
            state.apply(event)
            if self._listener:
                self._listener(event, log_line(event, state))
        return state

    def _finished(self) -> events.Finished | None:
        state = self._echo()
        return state.finished if state.is_of(self._job.launch) else None

    def _let_an_ended_launch_go(self, run: RunDirectory) -> None:
        deadline = time.monotonic() + 2 * _SECONDS_TO_END
        while time.monotonic() < deadline and run.has_members():
            state, launch = self._echo(), self._members.launch()
            if launch and not (state.is_of(launch.id) and state.finished):
                return
            time.sleep(0.05)

    def _say(self, level: events.NoticeLevel, message: str) -> None:
        """Print a line on this node's terminal alone."""
        if self._listener:
            notice = events.Notice(level=level, message=message)
            self._listener(notice, log_line(notice, self._echo()))


def _private_folder(run: RunDirectory) -> TemporaryDirectory[str]:
    """Make the store's folder on one machine. Only this user can enter it, and it outlasts a full disk."""
    prefix = f"moro-{run.path.stat().st_dev}-{run.path.stat().st_ino}-"
    for stale in Path("/dev/shm").glob(f"{prefix}*"):  # of a supervisor of this run that was killed
        shutil.rmtree(stale, ignore_errors=True)
    try:
        return TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir="/dev/shm", ignore_cleanup_errors=True)
    except OSError as error:
        advice = "Make it writable, or give --rdzv-endpoint 127.0.0.1:29400 to use a port."
        raise BadInput(f"The workers' store cannot be made in /dev/shm: {error.strerror}. {advice}") from None


class _StoreServer:
    """Runs torch's TCP store for several machines, on the one node that has its address."""

    def __init__(self, run: RunDirectory, layout: Layout) -> None:
        self._run, self._layout = run, layout
        self._process: subprocess.Popen[bytes] | None = None
        self._family, self._address = resolve(layout.host)
        if ipaddress.ip_address(self._address).is_loopback and layout.host not in {self._address, "localhost"}:
            raise BadInput(
                f"--rdzv-endpoint: on this machine {layout.host} means {self._address}, which no other can reach. "
                "Give the address of its network interface."
            )
        self._listener = self._bind()

    def keep_up(self) -> None:
        """Start the store unless it runs. It is a process of its own, and ends with the run's last member anywhere."""
        if self._process and self._process.poll() is None:
            return
        with suppress(BadInput):
            self._listener = self._listener or self._bind()
        if listener := self._listener:
            self._process = subprocess.Popen(
                [
                    *MORO,
                    "store",
                    "--",
                    str(self._run.path),
                    self._address,
                    str(self._layout.port),
                    str(listener.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            self.close()

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def _bind(self) -> socket.socket | None:
        try:
            return socket.create_server((self._address, self._layout.port), family=self._family, backlog=4096)
        except OSError as error:
            if error.errno in _NOT_FOR_US:
                return None
            raise BadInput(f"Cannot listen on {self._layout.endpoint}: {error.strerror}. Choose another.") from None
