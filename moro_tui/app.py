"""The application: wiring only."""

from textual.app import App

from moro_tui.link import Link
from moro_tui.screens.monitor import Monitor
from moro_tui.themes import bundled_themes


class MoroApp(App[None]):
    CSS_PATH = "moro.tcss"
    TITLE = "moro"
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (100, "-wide")]  # noqa: RUF012 (Textual's own declaration)
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, link: Link) -> None:
        super().__init__()
        self.link = link
        self.animation_level = "none"  # every frame of one would cross the connection
        self._monitor = Monitor(link)
        for theme in bundled_themes():
            self.register_theme(theme)
        self.theme = "dark"

    def get_default_screen(self) -> Monitor:
        return self._monitor

    def on_ready(self) -> None:
        """After the first frame, because importing torch holds the interpreter for seconds."""
        if self.link.trainer:
            self.link.trainer.start()

    async def action_quit(self) -> None:
        if self.screen is self._monitor:
            self._monitor.action_leave()
