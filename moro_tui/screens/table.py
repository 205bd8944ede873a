"""A screen that is one table: kept current, fitted to the terminal's width, and filtered by text."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.content import Content
from textual.widgets import DataTable, Static

from moro_core.text import printable
from moro_tui import actions
from moro_tui.panes.pane import one_line
from moro_tui.screens.base import FilteredScreen

Cell = str | Content
_FRAME_AND_SCROLLBAR, _CELL_PADDING, _NARROWEST_TEXT, _MOST_LINES_OF_A_CELL = 3, 2, 18, 12


class Row(NamedTuple):
    item: Any  # what the row stands for. The cursor stays with it when the rows change.
    cells: Sequence[Cell]


class Table(DataTable[Text]):
    """A table that never scrolls sideways."""

    def __init__(self) -> None:
        super().__init__(cursor_type="row", cursor_foreground_priority="css")

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action not in {"select_cursor", "cursor_left", "cursor_right"}  # those keys are the screen's

    def show(self, columns: dict[str, int], rows: Iterable[Sequence[Cell]], *, wraps: bool) -> None:
        """Show some rows in columns of the given widths. A cell that is too long wraps, or else is cut."""
        self.clear(columns=True)
        for title, width in columns.items():
            self.add_column(Text(Content(title).truncate(width, ellipsis=True).plain), width=width)
        for row in rows:
            cells = [self._cell(cell, width, wraps) for cell, width in zip(row, columns.values(), strict=True)]
            self.add_row(*cells, height=max(cell.plain.count("\n") for cell in cells) + 1)

    def _cell(self, cell: Cell, width: int, wraps: bool) -> Text:
        """Return a cell as text, since a plain string would be read as markup. It takes the style of its start."""
        content = Content(one_line(cell)) if isinstance(cell, str) else cell
        lines = (
            content.wrap(width) if wraps and content.cell_length > width else [content.truncate(width, ellipsis=True)]
        )
        if len(lines) > _MOST_LINES_OF_A_CELL:
            lines[_MOST_LINES_OF_A_CELL - 1 :] = [Content("…")]
        words, colours = str(content.spans[0].style).split() if content.spans else [], self.app.theme_variables
        style = " ".join(colours[word[1:]] if word.startswith("$") else word for word in words)
        return Text("\n".join(line.plain for line in lines), style, no_wrap=True)


def widths_for(
    titles: Sequence[str], rows: Sequence[Sequence[Cell]], room: int, left_out_first: Sequence[str] = ()
) -> dict[str, int]:
    """Return the width of each column that is kept. Optional ones go before the widest gets too narrow."""
    widths = {
        title: max(Content(one_line(cell) if isinstance(cell, str) else cell.plain).cell_length for cell in column)
        for title, *column in ((title, title, *cells) for title, *cells in zip(titles, *rows, strict=True))
    }

    def excess(widest: int) -> int:
        return sum(min(each, widest) + _CELL_PADDING for each in widths.values()) - room + _FRAME_AND_SCROLLBAR

    for title in left_out_first:
        if excess(max(_NARROWEST_TEXT, room // 3)) > 0:
            widths.pop(title, None)
    widest = next((each for each in range(room, 3, -1) if excess(each) <= 0), 4)
    return {title: max(1, min(each, widest)) for title, each in widths.items()}


class TableScreen(FilteredScreen):
    AUTO_FOCUS = "Table"
    COLUMNS: ClassVar[tuple[str, ...]]
    LEFT_OUT_FIRST: ClassVar[tuple[str, ...]] = ()  # on a narrow screen
    WRAPS: ClassVar[bool] = True
    BINDINGS: ClassVar[list[BindingType]] = [actions.reused("filter", "find", "Show only rows with some text")]

    def __init__(self) -> None:
        super().__init__()
        self.table, self.items = Table(), list[Any]()
        self._note, self._shown = Static(id="empty", markup=False), object()

    def heading(self) -> str:
        raise NotImplementedError

    def rows(self) -> list[Row]:
        raise NotImplementedError

    def columns(self) -> Sequence[str]:
        return self.COLUMNS

    def if_empty(self) -> str:
        return ""

    def open_the_row(self) -> None:
        """Do what Enter does, for a click on the chosen row."""

    @property
    def chosen(self) -> Any:
        return self.items[self.table.cursor_row] if self.table.cursor_row < len(self.items) else None

    def framed_table(self) -> ComposeResult:
        yield Container(self.table, self._note, id="table")

    def on_mount(self) -> None:
        self.fill()
        self.set_interval(1, self.fill)
        self.app.theme_changed_signal.subscribe(self, lambda _: self.fill())

    def on_data_table_row_selected(self) -> None:
        self.open_the_row()

    def fill(self) -> None:
        if not self.is_attached or not self.is_current:
            return
        sought, room = self.finder.value.casefold(), self.app.size.width
        rows = [row for row in self.rows() if not sought or any(sought in str(cell).casefold() for cell in row.cells)]
        title = self.heading() + (f' · with "{self.finder.value}"' if sought else "")
        note, columns = "No row has that text." if sought else self.if_empty(), self.columns()
        if (shown := (rows, columns, title, note, room, self.app.theme)) == self._shown:
            return
        chosen, at, scrolled = self.chosen, self.table.cursor_row, self.table.scroll_y
        self._shown, self.items = shown, [row.item for row in rows]
        widths = widths_for(columns, [row.cells for row in rows], room, self.LEFT_OUT_FIRST)
        kept = [position for position, each in enumerate(columns) if each in widths]
        self.table.show(widths, ([row.cells[position] for position in kept] for row in rows), wraps=self.WRAPS)
        self.table.move_cursor(row=self.items.index(chosen) if chosen in self.items else at, scroll=False)
        self.table.scroll_y, self.table.border_title = scrolled, Content(one_line(title))
        self._note.update(printable(note))
        self._note.display = not rows
