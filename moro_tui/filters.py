"""For terminals without Unicode: applied to every line on its way out."""

import locale
import os

from rich.cells import cell_len
from rich.segment import Segment
from textual.color import Color
from textual.filter import LineFilter

_LOOKALIKES = {
    "+": "╭╮╰╯┌┐└┘├┤✓",
    "-": "─–—░╌▃▄",
    "=": "━▅▆",
    "_": "▁▂",
    "~": "…",
    "|": "│┃╎▏▕▊▎‖",
    "#": "█■▇▀▔▉▋▌▍◆",
    ":": "▒┊",
    "@": "★",
    "[": "⟦",
    "]": "⟧",
    "/": "▓",
    "%": "▚",
    "*": "●•↻",
    "o": "○◇",
    "v": "▼↓",
    "^": "▲↑",
    ">": "→▶›",
    "<": "←‹",
    "x": "×✗",
    ".": "·",
    " ": "°",
}
_UPPER_DOTS, _LOWER_DOTS = 0b00011011, 0b11100100


class _Table(dict[int, str]):
    def __missing__(self, code: int) -> str:
        if 0x2800 <= code <= 0x28FF:
            return (" '", ".|")[bool(code & _LOWER_DOTS)][bool(code & _UPPER_DOTS)]
        return chr(code) if code < 128 else "?" * cell_len(chr(code))


_TO_ASCII = _Table({ord(each): plain for plain, fancy in _LOOKALIKES.items() for each in fancy})


class AsciiOnly(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [
            each if each.text.isascii() else each._replace(text=each.text.translate(_TO_ASCII)) for each in segments
        ]


def locale_has_unicode() -> bool:
    """Return whether the locale is a UTF-8 one. Where none is named, as in a container, the terminal mostly is.

    In the C locale, Python sets LC_CTYPE to C.UTF-8 for itself and for all that it starts. That says nothing.
    """
    named = [os.environ.get(name, "") for name in ("LC_ALL", "LC_CTYPE", "LANG")]
    if named[1] == "C.UTF-8":
        del named[1]
    first = next(filter(None, named), "C.UTF-8")
    return "utf" in first.lower() or (
        "." not in first and first not in {"C", "POSIX"} and locale.getencoding() == "UTF-8"
    )
