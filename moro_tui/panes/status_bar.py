"""The top line: which run, how it is, and when it will end."""

from pathlib import PurePath

from textual.content import Content

from moro_core.errors import ExitCode
from moro_core.run.state import RunState
from moro_core.text import duration
from moro_tui.link import Link
from moro_tui.panes.pane import FAINT, Lines, OfARun, bar, fitted, one_line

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
_LEAST_FOR_THE_NAME = 16


def activity_of(state: RunState) -> str:
    if state.state == "done" and state.damage:
        return "damaged"
    was_refused = not state.finished or state.finished.exit_code == ExitCode.BAD_INPUT
    return "not started" if state.state == "crashed" and was_refused else state.state


def badge(activity: str) -> Content:
    mark, colour = _BADGES.get(activity, ("✗", "$error"))
    return Content.styled(f"{mark} {activity.replace('_', ' ').upper()}", f"bold {colour}")


class StatusBar(OfARun, Lines):
    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link

    def draw(self, width: int, height: int) -> list[Content]:
        state, notes = self.state, self._notes()
        parts = [*notes, badge(self._activity())]
        if state.total_steps:
            share, eta = state.step / state.total_steps, state.eta_seconds
            extras = [Content(f"{state.step:,}/{state.total_steps:,}"), bar(share, width // 4 - 12, "$primary")]
            extras += [Content(f"{int(share * 100)}%")]
            extras += [Content(f"ETA {duration(eta)}")] if eta and state.state in {"training", "healing"} else []
            while extras and sum(len(part) + 2 for part in parts + extras) > width - _LEAST_FOR_THE_NAME:
                extras.pop(min(1, len(extras) - 1))
            parts += extras
        right = Content("  ").join(parts)
        return [Content.assemble(" ", fitted(self._names(), max(1, width - right.cell_length - 4)), "  ", right)]

    def _names(self) -> Content:
        settings = self.state.settings
        if not settings:
            return Content.styled("moro", "bold $primary")
        method = f"LoRA r{settings.get('adapter.r')}" if settings.get("adapter.type") == "lora" else "all weights"
        details = one_line(f" · {PurePath(settings.get('model.name', '')).name} · {method}")
        return Content.assemble(
            ("moro  ", "bold $primary"), (one_line(settings.get("project.name")), "bold"), (details, FAINT)
        )

    def _notes(self) -> list[Content]:
        actions = ", ".join(dict.fromkeys(command.action for command in self.link.pending.values()))
        notes = ((actions and f"{actions} pending", "italic $warning"), (self.link.mode, "$accent"))
        return [Content.styled(text, style) for text, style in notes if text]

    def _activity(self) -> str:
        state, trainer = self.state, self.link.trainer
        if not state.ended and (self.link.stopping or (trainer and trainer.stop.reason)):
            return "stopping"
        return activity_of(state)
