"""The row of a run's screens, each with its key."""

from collections.abc import Callable

from textual import events
from textual.content import Content

from moro_tui import actions
from moro_tui.panes.pane import FAINT, Clickable

MONITOR = "monitor"
_NAMES = [MONITOR, *(str(binding.id) for binding in actions.TABS)]
_SHORTER: tuple[dict[str, str], ...] = ({}, {"checkpoints": "saves"}, {"checkpoints": "saves", MONITOR: ""})


class Tabs(Clickable):
    def __init__(self, current: str, key_of: Callable[[str], str]) -> None:
        super().__init__()
        self._current, self._key_of = current, key_of

    def draw(self, width: int, height: int) -> list[Content]:
        """Draw the roomiest form that fits. The last has names only for the tabs that there is room for."""
        for titles in _SHORTER:
            for gap in (" │ ", "  ", " "):
                if (row := self._row(titles, gap)).cell_length <= width:
                    return [row]
        titles = dict(_SHORTER[-1])
        for name in ("health", "config", "ledger", "checkpoints", "summary"):
            if name != self._current and self._row(titles, " ").cell_length > width:
                titles[name] = ""
        return [self._row(titles, " ")]

    async def on_click(self, event: events.Click) -> None:
        if (position := self.clicked(event)) is not None:
            name = _NAMES[position]
            await self.screen.run_action(actions.BY_NAME[name].action if name != MONITOR else f"open({MONITOR!r})")

    def _row(self, titles: dict[str, str], gap: str) -> Content:
        labels = [self._label(name, titles.get(name, name).capitalize()) for name in _NAMES]
        gaps = [" ", *(gap if label else "" for label in labels[:-1])]
        return self.in_a_row([Content.styled(each, FAINT) + label for each, label in zip(gaps, labels, strict=True)])

    def _label(self, name: str, title: str) -> Content:
        key = "" if name == MONITOR else self._key_of(name)
        if name == self._current:
            return Content.styled(f"{key} {title}".strip(), "bold reverse $primary")
        return Content.assemble((key, "bold $accent"), (f" {title}" if key and title else title, FAINT))
