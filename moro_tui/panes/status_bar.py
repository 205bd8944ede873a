"""The top line: which run, how it is, and when it will end."""

from pathlib import PurePath

from textual.content import Content

from moro_core.errors import ExitCode
from moro_core.run.state import RunState
from moro_core.text import duration, when
from moro_tui.link import Link
from moro_tui.panes.pane import FAINT, Lines, OfARun, as_many_as_fit, bar, fitted, one_line

_BADGES = {
    "queued": ("○", "$secondary"),
    "starting": ("○", "$secondary"),
    "training": ("●", "$success"),
    "healing": ("▲", "$warning"),
    "paused": ("‖", "$secondary"),
    "restarting": ("↻", "$warning"),
    "stopping": ("■", "$warning"),
    "done": ("✓", "$success"),
    "stopped": ("■", "$warning"),
}
_LEAST_FOR_THE_NAME, _WIDTH_FOR_THE_TIME_LEFT = 16, 120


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
            if eta and state.last_step and state.state in {"training", "healing"}:
                left = f", in {duration(eta)}" if width >= _WIDTH_FOR_THE_TIME_LEFT else ""
                extras.append(Content(f"ends {when(state.last_step.time + eta)}{left}"))
            while extras and sum(len(part) + 2 for part in parts + extras) > width - _LEAST_FOR_THE_NAME:
                extras.pop(min(1, len(extras) - 1))
            parts += extras
        right = Content("  ").join(parts)
        room = max(1, width - right.cell_length - 4)
        return [Content.assemble(" ", fitted(self._names(room), room), "  ", right)]

    def _names(self, width: int) -> Content:
        settings = self.state.settings
        if not settings:
            return Content.styled("moro", "bold $primary")
        method = f"LoRA r{settings.get('adapter.r')}" if settings.get("adapter.type") == "lora" else "all weights"
        name = Content.styled(one_line(settings.get("project.name")), "bold")
        if name.cell_length + len("moro  ") <= width:
            name = Content.assemble(("moro  ", "bold $primary"), name)
        details = (PurePath(str(settings.get("model.name", ""))).name, method)
        return as_many_as_fit([name, *(Content.styled(one_line(text), FAINT) for text in details)], " · ", width)

    def _notes(self) -> list[Content]:
        actions = ", ".join(dict.fromkeys(command.action for command in self.link.pending.values()))
        notes = ((actions and f"{actions} pending", "italic $warning"), (self.link.mode, "$accent"))
        return [Content.styled(text, style) for text, style in notes if text]

    def _activity(self) -> str:
        state, trainer = self.state, self.link.trainer
        if not state.ended and (self.link.stopping or (trainer and trainer.stop.reason)):
            return "stopping"
        return activity_of(state)
