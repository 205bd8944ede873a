"""The top line: which run, how it is, and when it will end."""

from pathlib import PurePath

from textual.content import Content

from moro_core.errors import ExitCode
from moro_core.text import duration, printable
from moro_tui.panes.pane import FAINT, Pane, bar, joined

_BADGES = {
    "starting": ("○", "$secondary"),
    "training": ("●", "$success"),
    "healing": ("▲", "$warning"),
    "paused": ("‖", "$secondary"),
    "restarting": ("↻", "$warning"),
    "stopping": ("■", "$warning"),
    "done": ("✓", "$success"),
    "stopped": ("■", "$warning"),
}


class StatusBar(Pane):
    def render(self) -> Content:
        right = Content("  ").join([*self._pending(), self._badge(), *self._progress()])
        room = max(0, self.size.width - right.cell_length - 2)
        left = self._names().truncate(room, ellipsis=True, pad=True)
        return Content.assemble(left, "  ", right)

    def _names(self) -> Content:
        settings = self.state.settings
        if not settings:
            return Content.styled("moro", "bold $primary")
        method = f"LoRA r{settings['adapter.r']}" if settings["adapter.type"] == "lora" else "all weights"
        details = printable(joined(PurePath(settings["model.name"]).name, method))
        name = printable(settings["project.name"]).replace("\n", " ")
        return Content.assemble(("moro  ", "bold $primary"), (name, "bold"), (f" · {details}", FAINT))

    def _pending(self) -> list[Content]:
        actions = dict.fromkeys(command.action for command in self._link.pending.values())
        return [Content.styled(f"{', '.join(actions)} pending", "italic $warning")] if actions else []

    def _badge(self) -> Content:
        trainer = self._link.trainer
        activity: str = "stopping" if trainer and trainer.stop.reason and not self.state.ended else self.state.state
        if (
            activity == "crashed"
            and (self.state.finished.exit_code if self.state.finished else 2) == ExitCode.BAD_INPUT
        ):
            activity = "not started"
        mark, colour = _BADGES.get(activity, ("✗", "$error"))
        return Content.styled(f"{mark} {activity.replace('_', ' ').upper()}", f"bold {colour}")

    def _progress(self) -> list[Content]:
        state = self.state
        if not state.total_steps:
            return []
        share, eta = state.step / state.total_steps, state.eta_seconds
        parts = [Content(f"{state.step:,}/{state.total_steps:,}"), Content(f"{int(share * 100):>3}%")]
        if not self._link.pending or self.size.width >= 100:
            parts.insert(1, bar(share, max(4, self.size.width // 4 - 12), "$primary"))
        return [*parts, Content(f"ETA {duration(eta)}")] if eta and state.state != "paused" else parts
