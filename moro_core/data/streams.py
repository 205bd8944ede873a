"""A data file as bytes or as text, whatever its compression and encoding."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any

import zstandard

from moro_core.charsets import encoding_of
from moro_core.data.rows import MAX_ROW_CHARACTERS, too_large
from moro_core.data.zstd import open_zstd
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin

_COMPRESSIONS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": open_zstd,  # pzstd begins with a skippable frame
}
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def plain_suffix(path: Path) -> str:
    """Return a file's suffix without that of its compression, such as `.jsonl` for chats.JSONL.gz."""
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSED_SUFFIXES else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            start = file.peek(8)
            unpack = next((opener for mark, opener in _COMPRESSIONS.items() if re.match(mark, start)), None)
            yield unpack(file) if unpack else file
    except (EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError, OSError) as error:
        if reason := getattr(error, "strerror", None):
            raise BadInput(f"{path}: cannot read the data: {reason}.") from None
        raise BadInput(f"{path}: the file is damaged or cut short ({error}). Copy it again.") from None


@contextmanager
def open_text(path: Path, encoding: str = "auto") -> Iterator[TextIOWrapper]:
    """Open a file as text. A byte that the encoding lacks comes as a surrogate, to be reported with its row."""
    with open_bytes(path) as content:
        if encoding == "auto":
            encoding = encoding_of(content)
            content.seek(0)
        try:
            with TextIOWrapper(content, encoding, errors="surrogateescape") as text:
                yield text
        except UnicodeError:
            raise BadInput(f"{path}: this is not {encoding} text throughout. Save the file as UTF-8.") from None


def bounded_lines(text: IO[str], file: str) -> Iterator[str]:
    """Yield lines of a bounded length, without the byte order marks that concatenated files have."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(Origin(file, number))
        yield line.lstrip("\ufeff")
