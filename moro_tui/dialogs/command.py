"""A `moro` command while it runs, and then what it has printed."""

import time
from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.screen import ModalScreen
from textual.widgets import Static

from moro_core.text import LABEL_WIDTH, duration, printable
from moro_tui.dialogs.frame import Body, Frame, Hints, text_width
from moro_tui.process import MoroProcess, command_line

_WIDTH = 110


class CommandDialog(ModalScreen[None]):
    AUTO_FOCUS = "Body"
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "stop"), ("enter", "close")]

    def __init__(self, title: str, arguments: Sequence[str], then: Callable[[], object] | None = None) -> None:
        """With `then`, the dialog closes by itself when the command has succeeded, and calls that."""
        super().__init__()
        self._heading, self._arguments, self._then = title, arguments, then
        self._text, self._hints = Static(classes="section"), Hints({"escape": "stop it"})
        self._began, self._was_interrupted, self._shown = time.monotonic(), False, Content()

    def compose(self) -> ComposeResult:
        with Frame(self._heading, classes="-report"):
            yield Body(self._text)
            yield self._hints

    def on_mount(self) -> None:
        self._process = MoroProcess(self._arguments, text_width(self.app, _WIDTH))
        self._timer = self.set_interval(0.2, self._poll)
        self._poll()

    def on_unmount(self) -> None:
        self._process.close()

    def action_stop(self) -> None:
        """Interrupt the command, which may then report what it has so far. A second press ends it at once."""
        if self._process.code is not None:
            self.dismiss()
        elif self._was_interrupted:
            self._process.kill()
        else:
            self._was_interrupted = True
            self._process.interrupt()
            self._hints.show({"escape": "end it at once"})

    def action_close(self) -> None:
        if self._process.code is not None:
            self.dismiss()

    def _poll(self) -> None:
        (process := self._process).poll()
        if process.code == 0 and self._then and self.is_active:
            self._timer.stop()
            self.dismiss()
            self._then()
            return
        parts = [command_line(self._arguments, text_width(self.app, _WIDTH)), Content(), *self._report()]
        if not (text := Content("\n").join(parts)).is_same(self._shown):
            self._shown = text
            self._text.update(text)
        if process.code is None:
            self.query_one(Body).scroll_end(animate=False)
        elif process.code or not self._then:
            self._timer.stop()
            self.query_one(Body).scroll_home(animate=False)
            self._hints.show({"up": "scroll", "escape": "close"})

    def _report(self) -> list[Content]:
        process = self._process
        output = _wrapped(printable(process.output.rstrip()), text_width(self.app, _WIDTH))
        messages = [Content.styled(printable(line), "$faint") for line in process.messages]
        if process.code is None:
            bar = printable(process.progress) or "Working..."
            return [
                *messages[-4:],
                *output,
                Content.styled(f"{bar}  {duration(int(time.monotonic() - self._began) + 1)}", "bold"),
            ]
        if self._was_interrupted:
            return [*output, Content.styled("It was stopped.", "$warning")]
        if process.code:
            return [*output, Content.styled(f"✗ {printable(process.problem)}", "$error")]
        return [Content.styled("✓ Done", "bold $success"), *output, Content(), *messages]


def _wrapped(text: str, width: int) -> list[Content]:
    """Return the lines of a report, in which the text after a label stays in its column."""
    lines = []
    for line in text.splitlines():
        label = line[:LABEL_WIDTH] if line.startswith("  ") else ""
        first, *rest = Content(line.removeprefix(label)).wrap(max(1, width - len(label))) or [Content()]
        lines += [Content(label) + first, *(each.pad_left(len(label)) for each in rest)]
    return lines
