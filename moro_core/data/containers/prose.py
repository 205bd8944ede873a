"""Text and Markdown files, divided into passages."""

import re
from collections.abc import Callable, Iterable, Iterator

from moro_core.data.rows import MAX_ROW_CHARACTERS, Record, too_large
from moro_core.run.ledger import Origin

Divided = Iterator[tuple[bool, str]]
"""Each line, and whether a passage begins with it."""

_MOST_LINES_IN_A_PARAGRAPH = 30  # on average; a list with a stray blank line has more


def division(start: str, *, is_markdown: bool) -> tuple[str, Callable[[Iterable[str]], Divided]]:
    """Return what a passage is in this file, in words and as a rule."""
    if is_markdown:
        return "Markdown, by section", _by_section
    paragraphs = re.split(r"\n\s*\n", start.strip())
    lines = sum(paragraph.count("\n") + 1 for paragraph in paragraphs)
    if len(paragraphs) > 1 and lines / len(paragraphs) <= _MOST_LINES_IN_A_PARAGRAPH:
        return "text, by paragraph", _by_paragraph
    return "text, by line", lambda lines: ((True, line) for line in lines)


def read(lines: Divided, file: str) -> Iterator[Record]:
    passage: list[str] = []
    origin, characters = Origin(file, 1), 0
    for number, (begins, line) in enumerate(lines, start=1):
        if begins and passage:
            yield Record(origin, {"text": "".join(passage).rstrip()})
            passage = []
        if not passage:
            origin, characters = Origin(file, number), 0
        if passage or line.strip():
            passage.append(line)
        if (characters := characters + len(line)) > MAX_ROW_CHARACTERS:
            raise too_large(origin)
    if passage:
        yield Record(origin, {"text": "".join(passage).rstrip()})


def _by_paragraph(lines: Iterable[str]) -> Divided:
    return ((not line.strip(), line) for line in lines)


def _by_section(lines: Iterable[str]) -> Divided:
    """Divide Markdown at its headings.

    A heading without text of its own stays with the next one, and a comment in a code block is no heading.
    """
    fence, has_text = "", False
    for line in lines:
        is_heading = not fence and bool(re.match(r"#{1,6}\s", line))
        if marks := re.match(r"\s*(`{3,}(?!.*`)|~{3,})", line):
            fence = marks[1] if not fence else "" if marks[1].startswith(fence) else fence
        yield is_heading and has_text, line
        has_text = not is_heading and (has_text or bool(line.strip()))
