"""Which encoding a text was saved in."""

from io import BytesIO, TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import IO

# What editors, spreadsheets and Windows save. Given more choices, chardet misreads more cp1252 files.
CODE_PAGES = [*(f"cp{number}" for number in (*range(1250, 1257), 932, 949)), "gb18030", "big5hkscs"]
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", *CODE_PAGES]
_PRIOR: dict[str | None, int] = {"cp1252": 2}  # the commonest, and a lone "ï" would fit cp1250 as well
_BLOCK_BYTES, _BLOCKS_SEARCHED, _SAMPLE_BYTES = 1 << 8, 1 << 18, 1 << 14


def encoding_of(content: IO[bytes]) -> str:
    """Return chardet's guess, which it makes from where the content first goes beyond ASCII."""
    import chardet  # it takes a twentieth of a second, which `--help` need not wait for

    blocks = islice(iter(lambda: content.read(_BLOCK_BYTES), b""), _BLOCKS_SEARCHED)
    start = next(blocks, b"")
    first_beyond_ascii = next((block for block in chain([start], blocks) if not block.isascii()), start)
    sample = first_beyond_ascii + content.read(_SAMPLE_BYTES)
    guesses = chardet.detect_all(sample, ignore_threshold=True, include_encodings=_ENCODINGS, compat_names=False)
    best = max(guesses, key=lambda guess: guess["confidence"] * _PRIOR.get(guess["encoding"], 1))["encoding"]
    return "utf-8" if best is None or best == "ascii" else best


def read_text(path: Path) -> str:
    content = path.read_bytes()
    return TextIOWrapper(BytesIO(content), encoding_of(BytesIO(content))).read()
