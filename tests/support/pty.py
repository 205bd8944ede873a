"""A real pseudo-terminal with a program in it, and a picture of its screen."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time

import pyte

from tests.support import warm
from tests.support.warm import MORO_TUI


def _take_the_terminal():
    os.setsid()
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


class Pty:
    def __init__(self, *arguments, size=(120, 40), program=(MORO_TUI,), cold=False, **environment):
        self.master, self.slave = os.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))
        self.modes_before, self.output = termios.tcgetattr(self.slave), b""
        self.screen = pyte.Screen(*size)
        self._stream, self._shown = pyte.ByteStream(self.screen), 0
        inherited = {key: value for key, value in os.environ.items() if key not in {"LINES", "COLUMNS", "NO_COLOR"}}
        start, preparation = (subprocess.Popen, "preexec_fn") if cold else (warm.Process, "prepare")
        self.process = start(
            [*program, *map(str, arguments)],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            env=inherited | {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"} | environment,
            **{preparation: _take_the_terminal},
        )

    def read(self, seconds=0.05):
        """Returns as soon as something has come."""
        if select.select([self.master], [], [], seconds)[0]:
            self.output += os.read(self.master, 1 << 20)

    @property
    def text(self):
        self._stream.feed(self.output[self._shown :])
        self._shown = len(self.output)
        return "\n".join(self.screen.display)

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (condition in self.text if isinstance(condition, str) else condition()):
            assert time.monotonic() < deadline, self.text
            self.read()

    def press(self, keys):
        os.write(self.master, keys.encode())

    def wait(self):
        self.until(lambda: self.process.poll() is not None)
        self.read()
        return self.process.returncode

    @property
    def is_restored(self):
        left_the_full_screen = self.output.rfind(b"\x1b[?1049l") > self.output.rfind(b"\x1b[?1049h")
        return left_the_full_screen and termios.tcgetattr(self.slave) == self.modes_before

    def hang_up(self):
        os.close(self.master)
        self.master = None

    def close(self):
        self.process.kill()
        self.process.wait()
        for descriptor in filter(None, (self.master, self.slave)):
            os.close(descriptor)
