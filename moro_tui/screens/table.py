"""A screen that is one table, kept current."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.screen import Screen
from textual.widgets import DataTable, Footer, Static

from moro_tui.actions import QUIT
from moro_tui.panes.pane import one_line

Row = tuple[str | Content, ...]


class TableScreen(Screen[None]):
    HEADING: ClassVar[str]
    COLUMNS: ClassVar[tuple[str, ...]]
    IF_EMPTY: ClassVar[str] = ""
    BINDINGS: ClassVar[list[BindingType]] = [QUIT]

    def __init__(self) -> None:
        super().__init__()
        self.table: DataTable[object] = DataTable(cursor_type="row", cursor_foreground_priority="css")
        self._shown: list[Row] | None = None

    def rows(self) -> list[Row]:
        raise NotImplementedError

    def compose(self) -> ComposeResult:
        self.table.border_title = self.HEADING
        yield self.table
        yield Static(self.IF_EMPTY, id="empty")
        yield Footer(show_command_palette=False)

    def on_mount(self) -> None:
        self.fill()
        self.set_interval(1, self.fill)

    def fill(self) -> None:
        if (rows := self.rows()) == self._shown or not self.is_attached:
            return
        self._shown, cursor, scrolled = rows, self.table.cursor_row, self.table.scroll_y
        self.table.clear(columns=True).add_columns(*self.COLUMNS)
        self.table.add_rows([self._cell(cell) for cell in row] for row in rows)
        self.table.move_cursor(row=cursor, scroll=False)
        self.table.scroll_y = scrolled
        self.query_one("#empty").display = not rows

    def _cell(self, cell: str | Content) -> Text:
        """Wrap a cell's text, since a plain string would be read as markup."""
        if isinstance(cell, str):
            return Text(one_line(cell))
        words = " ".join(str(span.style) for span in cell.spans).split()
        colours = self.app.theme_variables
        return Text(cell.plain, " ".join(colours[word[1:]] if word.startswith("$") else word for word in words))
