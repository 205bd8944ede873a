"""The main screen: four panes, and the keys that steer the run."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical
from textual.screen import Screen
from textual.widgets import Footer

from moro_core.errors import BadInput
from moro_core.text import counted, duration, printable
from moro_tui.dialogs.confirm import Confirm
from moro_tui.dialogs.message import Message
from moro_tui.dialogs.thresholds import Thresholds
from moro_tui.link import Link
from moro_tui.panes.chart import LossChart
from moro_tui.panes.gauge import MemoryGauge
from moro_tui.panes.heal_log import HealLog
from moro_tui.panes.ladder import LadderPane
from moro_tui.panes.pane import Pane
from moro_tui.panes.status_bar import StatusBar

_POLL_SECONDS = 0.2
_MARGIN_STEP_MB = 128
_KEYS = (
    Binding("p", "pause", "pause", id="pause", tooltip="Pause after this step, or resume"),
    Binding("r", "roll_back", "roll back", id="roll_back", tooltip="Go back to the last certified checkpoint"),
    Binding("c", "checkpoint", "checkpoint", id="checkpoint", tooltip="Save a checkpoint after this step"),
    Binding("t", "thresholds", "thresholds", id="thresholds", tooltip="Edit the healing thresholds"),
    Binding(
        "plus,equals_sign",
        "margin(1)",
        "margin",
        key_display="+/-",
        id="margin_up",
        tooltip="Move the safety margin by 128 MB",
    ),
    Binding("minus", "margin(-1)", show=False, id="margin_down"),
    Binding("question_mark", "help", "help", key_display="?", id="help", tooltip="Show these keys"),
    Binding("ctrl+c", "leave", show=False),
    Binding("q", "leave", "quit", id="quit", tooltip="Quit; asks first if that stops the run"),
)


class Monitor(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = list(_KEYS)

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._ending_shown = False

    def compose(self) -> ComposeResult:
        yield StatusBar(self._link)
        with Horizontal(id="top"):
            with Vertical():
                yield LossChart(self._link)
                yield MemoryGauge(self._link)
            yield LadderPane(self._link)
        yield HealLog()
        yield Footer()

    def on_mount(self) -> None:
        self._poll()
        self.set_interval(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        trainer = self._link.trainer
        trainer_ended = trainer is not None and trainer.ended  # asked first, so that its last events are read
        news = self._link.poll()
        if news.changed:
            for pane in self.query(Pane):
                pane.redraw()
        self.query_one(HealLog).extend(news.entries)
        for answer in news.answers:
            if answer.status == "refused":
                self._complain(f"Refused {answer.action}: {answer.message}")
        if trainer and trainer_ended:
            if trainer.stop.reason:
                self.app.exit()
            elif not self._ending_shown and (trainer.failed or trainer.closing_line.startswith("[INFO]")):
                self._ending_shown = True
                title = "The run could not go on" if trainer.failed else "Nothing to train"
                text = trainer.closing_line.partition("] ")[2]
                self.app.push_screen(Message(title, text, is_error=trainer.failed))

    def action_pause(self) -> None:
        self._send("resume" if self._link.pausing else "pause")

    def action_checkpoint(self) -> None:
        self._send("checkpoint")

    def action_margin(self, direction: int) -> None:
        margin = int(float(self._link.setting("memory.safety_margin_mb") or 0))
        self._send("set", f"memory.safety_margin_mb={max(0, margin + direction * _MARGIN_STEP_MB)}")

    def action_roll_back(self) -> None:
        state = self._link.state
        if state.ended or not state.certified:
            self._complain("The run has ended." if state.ended else "No checkpoint is certified yet.")
            return
        target = state.certified[-1]
        cost = f"{counted(state.step - target, 'step')}, about {duration(state.curve.seconds_after(target))}"
        question = Confirm(f"Roll back to step {target}?", f"That undoes {cost}. The learning rate stays.", "roll back")
        self.app.push_screen(question, lambda agreed: self._send("rollback", str(target)) if agreed else None)

    def action_thresholds(self) -> None:
        state = self._link.state
        if state.ended or not state.settings:
            self._complain("The run has ended." if state.ended else "The run has not started yet.")
            return
        self.app.push_screen(Thresholds(state.settings), lambda edits: self._send("set", *edits) if edits else None)

    def action_help(self) -> None:
        keys = [f"{key.key_display or key.key[0]:>5}  {key.tooltip}" for key in _KEYS if key.show]
        self.app.push_screen(Message("Keys", "\n".join([*keys, "  ↑ ↓  Scroll the heal log; End follows it again"])))

    def action_leave(self) -> None:
        trainer = self._link.trainer
        if trainer is None or not trainer.is_alive():
            self.app.exit()
            return

        def stop(agreed: bool | None) -> None:
            if agreed:
                trainer.stop.reason = "on request"
                self.query_one(StatusBar).redraw()

        detail = "A checkpoint is saved first, so the run can be resumed from this step."
        self.app.push_screen(Confirm("Stop training and quit?", detail, "save and quit"), stop)

    def _send(self, action: str, *arguments: str) -> None:
        try:
            self._link.send(action, *arguments)
        except BadInput as problem:
            self._complain(str(problem))
        self.query_one(StatusBar).redraw()

    def _complain(self, text: str) -> None:
        self.notify(printable(text), severity="warning", markup=False)
