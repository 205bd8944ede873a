"""A chat with one of a run's checkpoints. `moro chat` answers, in a process of its own."""

import json
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Input, Static

from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState
from moro_core.text import printable
from moro_tui.dialogs.field import Field
from moro_tui.dialogs.frame import Hints
from moro_tui.process import MoroProcess, as_typed, command_line


class Chat(Screen[None]):
    AUTO_FOCUS = "Field"
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "stop"), ("ctrl+b", "ask_the_other")]

    def __init__(self, run: RunDirectory, state: RunState, step: int) -> None:
        super().__init__()
        self._arguments = ["chat", as_typed(run.path), "--step", str(step)]
        self._transcript, self._hints = VerticalScroll(can_focus=False, id="transcript"), Hints({})
        self._transcript.border_title = Content(
            printable(f"Chat with {run.name}, step {step:,} of {state.total_steps:,}")
        )
        self._field = Field(placeholder="Your message. /help lists the commands.", compact=True, id="message")
        self._status = Static("Loading the model...", id="status", markup=False)
        self._unsent: list[str] = []
        self._side, self._is_ready, self._has_loaded = "tuned", False, False
        self._lines_read = self._messages_read = 0
        self._answer: tuple[Static, Content] | None = None  # that is being written

    def compose(self) -> ComposeResult:
        yield from (self._transcript, self._status, self._field, self._hints)

    def on_mount(self) -> None:
        self._process = MoroProcess([*self._arguments, "--json-lines"], self.app.size.width)
        self._add(command_line(self._arguments, self.app.size.width - 4))
        self._transcript.anchor()
        self._timer = self.set_interval(0.1, self._poll)
        self._show_the_keys()

    def on_unmount(self) -> None:
        self._process.kill()
        self._process.close()

    def on_key(self, event: events.Key) -> None:
        if rows := {"up": -1, "down": 1, "pageup": -10, "pagedown": 10}.get(event.key):
            self._transcript.scroll_relative(y=rows, animate=False)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if text := event.value.rstrip().rstrip("\\"):
            self._field.value = ""
            self._unsent.append(text)
            self._transcript.anchor()
            self._poll()

    def action_ask_the_other(self) -> None:
        self._unsent += ["/base" if self._side == "tuned" else "/tuned", "/retry"]

    def action_stop(self) -> None:
        if self._answer and self._process.code is None:
            self._process.interrupt()
        else:
            self.dismiss()

    def _poll(self) -> None:
        (process := self._process).poll()
        lines, messages = process.output.split("\n")[:-1], process.messages
        for line in lines[self._lines_read :]:
            self._take(line)
        for message in messages[self._messages_read :]:
            if self._has_loaded or message.startswith("[WARN]"):
                self._add(Content.styled(printable(message), "$faint"))
        self._lines_read, self._messages_read = len(lines), len(messages)
        if process.code is not None:
            self._end()
        elif self._is_ready and self._unsent:
            self._is_ready, text = False, self._unsent.pop(0)
            if not text.startswith("/"):
                self._add(Content.assemble(("you\n", "bold $primary"), printable(text)))
            process.send(text)
        status = "Answering..." if self._has_loaded else "Loading the model..."
        if self._is_ready or process.code is not None:
            status = ""
        if status != self._status.content:
            self._status.update(status)

    def _take(self, line: str) -> None:
        match json.loads(line) if line.startswith("{") else None:
            case {"ready": str(side)}:
                self._side, self._is_ready, self._has_loaded, self._answer = side, True, True, None
                self._show_the_keys()
            case {"text": str(piece)}:
                name = Content.styled(f"{self._side}\n", "bold $success" if self._side == "tuned" else "bold $warning")
                widget, text = self._answer or (self._add(name), name)
                self._answer = widget, text + printable(piece.expandtabs(4))
                widget.update(self._answer[1])

    def _end(self) -> None:
        self._timer.stop()
        if self._process.code:
            self._add(Content.styled(f"✗ {printable(self._process.problem)}", "$error"))
        elif self.is_active:
            self.dismiss()

    def _add(self, text: Content) -> Static:
        self._transcript.mount(widget := Static(text, classes="section"))
        return widget

    def _show_the_keys(self) -> None:
        other = "base" if self._side == "tuned" else "tuned"
        self._hints.show({"enter": "send", "ctrl+b": f"ask the {other} model", "escape": "stop, or leave"})
