"""A `moro` command in a process of its own. The screen polls it, and so never imports torch or waits for it."""

import codecs
import os
import re
import shlex
import signal
import subprocess
import tty
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from textual.content import Content

from moro_core.launch.process import MORO
from moro_core.text import printable

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def command_line(arguments: Sequence[str], width: int) -> Content:
    """Return a command as it could be typed, with no line break between a flag and its value."""
    parts = ["$ moro"]
    for earlier, word in zip(["", *arguments], map(shlex.quote, arguments), strict=False):
        if earlier.startswith("--") and not word.startswith("--"):
            parts[-1] += f" {word}"
        else:
            parts.append(word)
    lines = parts[:1]
    for part in parts[1:]:
        if len(lines[-1]) + len(part) + 3 <= width:
            lines[-1] += f" {part}"
        else:
            lines[-1:] = f"{lines[-1]} \\", f"  {part}"
    return Content.styled(printable("\n".join(lines)), "$accent")


def as_typed(path: Path | str) -> str:
    """Return a path as a user here would type it."""
    path, here = Path(path).absolute(), Path.cwd()
    text = str(path.relative_to(here) if path.is_relative_to(here) else path)
    return f"./{text}" if text.startswith("-") else text


class _Stream:
    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self.descriptor, self.text = descriptor, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def read(self) -> None:
        with suppress(OSError):  # nothing has come, or the process has ended
            while content := os.read(self.descriptor, 1 << 16):
                self.text += self._decoder.decode(content)


class MoroProcess:
    """It has a session of its own, so that an export outlasts a dropped connection."""

    def __init__(self, arguments: Sequence[str], columns: int) -> None:
        terminal, its_end = os.openpty()  # a command draws its progress only on a terminal
        tty.setraw(its_end)
        environment = os.environ | {"COLUMNS": str(columns), "PYTHONIOENCODING": "utf-8"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": its_end}
        try:
            self._process = subprocess.Popen([*MORO, *arguments], env=environment, start_new_session=True, **pipes)  # type: ignore[call-overload]
        except OSError:
            os.close(terminal)
            raise
        finally:
            os.close(its_end)
        self._output, self._messages = _Stream(self._process.stdout.fileno()), _Stream(terminal)
        self.code: int | None = None

    def poll(self) -> None:
        code = self._process.poll()  # asked first, so that its last words are read
        self._output.read()
        self._messages.read()
        self.code = code

    @property
    def output(self) -> str:
        return self._output.text

    @property
    def messages(self) -> list[str]:
        """The finished lines of its standard error."""
        lines = _ESCAPES.sub("", self._messages.text).split("\n")[:-1]
        return [text for line in lines if (text := line.rstrip("\r").rpartition("\r")[2].rstrip())]

    @property
    def progress(self) -> str:
        """The bar that it shows now, if any."""
        return _ESCAPES.sub("", self._messages.text.rpartition("\n")[2]).rstrip("\r").rpartition("\r")[2]

    @property
    def problem(self) -> str:
        """Why it has failed."""
        _, found, error = "\n".join(self.messages).rpartition("[ERROR] ")
        return error if found else "\n".join([*self.messages[-3:], f"The command ended with code {self.code}."])

    def send(self, line: str) -> None:
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode(errors="replace"))
            self._process.stdin.flush()

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Let go of it. If it still runs, it goes on to its end."""
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(OSError):
                pipe.close()
        os.close(self._messages.descriptor)
