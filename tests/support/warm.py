"""Real processes that start in milliseconds, because they are forks of one that has done the imports.

Whatever Python command such a process starts is a fork too, so a supervisor's workers are still its own children.
A test of the start itself, such as of what is imported, uses `subprocess` instead.
"""

import atexit
import ctypes
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack
from itertools import pairwise
from multiprocessing import resource_tracker
from multiprocessing.reduction import DupFd
from pathlib import Path

from moro_core import heap

BIN = Path(sys.executable).parent
MORO, MORO_TUI = str(BIN / "moro"), str(BIN / "moro-tui")
_MODULES = {MORO: "moro_core", MORO_TUI: "moro_tui"}
_Popen = subprocess.Popen

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(["tests.support.preload"])


class Process:
    """What tests use of `subprocess.Popen`. A stream is a file or a descriptor, and `prepare` runs in the child."""

    def __init__(self, command, *, stdin=None, stdout=None, stderr=None, env=None, prepare=None):
        with Path(os.devnull).open("r+") as nothing:
            streams = [_Descriptor(nothing if each is None else each) for each in (stdin, stdout, stderr)]
            arguments = [*map(str, command)], streams, dict(env or os.environ), prepare
            self._process = forks.Process(target=_start, args=arguments)
            self._process.start()
        self.pid, self.returncode = self._process.pid, None

    def poll(self):
        self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self._process.terminate()

    def kill(self):
        self._process.kill()


def run(*command, env=None):
    """As `subprocess.run`, with the output captured as text."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err, ExitStack() as cleanup:
        process = Process(command, stdout=out, stderr=err, env=env)
        cleanup.callback(process.kill)
        code = process.wait()
        out.seek(0)
        err.seek(0)
        return subprocess.CompletedProcess(command, code, out.read(), err.read())


class _Descriptor:
    def __init__(self, stream):
        self._number = stream if isinstance(stream, int) else stream.fileno()

    def __reduce__(self):
        return _received, (DupFd(self._number),)


def _received(duplicate):
    return duplicate.detach()


def _start(command, streams, environment, prepare):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
    if prepare:
        prepare()
    if command[0] == "nsenter":
        command = _enter_namespaces(command)
    subprocess.Popen, heap.restart_with_a_tight_heap = _ForkingPopen, lambda: None
    _become(command, environment, ())


def _enter_namespaces(command):
    for kind in ("user", "net"):
        with Path(f"/proc/{command[command.index('--target') + 1]}/ns/{kind}").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    return command[command.index("--preserve-credentials") + 1 :]


class _ForkingPopen(_Popen):
    def __init__(self, args, *, preexec_fn=None, **options):
        def instead_of_exec():
            if preexec_fn:
                preexec_fn()
            _become([*args], dict(options.get("env") or os.environ), options.get("pass_fds", ()))

        is_python = not isinstance(args, str) and args[0] == sys.executable
        super().__init__(args, preexec_fn=instead_of_exec if is_python else preexec_fn, **options)


def _become(command, environment, kept_descriptors):
    """Leave behind what `exec` would, run the command, and never return."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Popen has reset these, which a new Python would ignore again
        signal.signal(number, signal.SIG_IGN)
    gc.freeze()  # no finalizer may close a descriptor that has been given out anew
    gc.enable()
    edges = [2, *sorted(kept_descriptors), os.sysconf("SC_OPEN_MAX")]
    for below, above in pairwise(edges):
        os.closerange(below + 1, above)
    resource_tracker._resource_tracker.__init__()  # or it would close its old descriptor, which is by then another's
    os.environ.clear()
    os.environ.update(environment)
    replaced = sys.stdin, sys.stdout, sys.stderr, sys.__stdin__, sys.__stdout__, sys.__stderr__  # noqa: F841 (kept open)
    for number, (name, mode) in enumerate({"stdin": "r", "stdout": "w", "stderr": "w"}.items()):
        stream = os.fdopen(number, mode, 1, closefd=False)
        vars(sys).update({name: stream, f"__{name}__": stream})
    atexit._clear()
    code = _exit_code_of(command)
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(code)


def _exit_code_of(command):
    try:
        if "MEDDLING" in os.environ:
            runpy.run_path(str(Path(__file__).with_name("meddling") / "sitecustomize.py"))
        _run_as_main(command)
    except SystemExit as ending:
        return ending.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


# A fork's stack is deeper than a new process's, and Python 3.11 breaks if it cannot extend that under a test's
# RLIMIT_DATA. One large frame makes it take enough room at once.
_exit_code_of.__code__ = _exit_code_of.__code__.replace(co_stacksize=2**15)


def _run_as_main(command):
    words = ["-m", _MODULES[command[0]], *command[1:]] if command[0] in _MODULES else command[1:]
    match [word for word in words if word != "-u"]:
        case "-m", module, *arguments:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__")
        case "-c", code, *arguments:
            sys.argv = ["-c", *arguments]
            exec(code, {"__name__": "__main__"})
        case script, *arguments:
            sys.argv = [script, *arguments]
            runpy.run_path(script, run_name="__main__")
