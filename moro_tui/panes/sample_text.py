"""A sample's text, with its trained tokens marked."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from textual.content import Content

from moro_core.text import printable
from moro_tui.panes.pane import FAINT

if TYPE_CHECKING:
    from moro_core.data.passages import Passage


def marked(passages: Iterable["Passage"], most_characters: int = 0) -> Content:
    """Join passages, with the trained ones in brackets. One that is over `most_characters` loses its middle."""
    parts = []
    for passage in passages:
        text, half = printable(passage.text.expandtabs(4)), most_characters // 2
        if half and len(text) > 3 * half:
            text = f"{text[:half]} … {text[-half:]}"
        parts.append((f"⟦{text}⟧", "bold $success") if passage.trained else (text, FAINT))
    return Content.assemble(*parts)
