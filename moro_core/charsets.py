"""Which encoding a text was saved in."""

import codecs
import re
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import IO

UTF_8 = "utf-8-sig"
# UTF-32 first: its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), UTF_8),
)
_WESTERN, _TURKISH = "cp1252", "cp1254"
_CODE_PAGES = [_WESTERN, _TURKISH, "cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp932", "gbk", "cp949", "cp950"]
_CHUNK_BYTES, _CHUNKS_SEARCHED, _SAMPLE_BYTES = 1 << 20, 64, 1 << 16
UNDECODED = re.compile("[\ud800-\udfff]")
"""What `surrogateescape` leaves of a byte that the encoding does not have."""


def encoding_of(content: IO[bytes]) -> str:
    start = content.read(_CHUNK_BYTES)
    if declared := next((name for marks, name in _BYTE_ORDER_MARKS if start.startswith(marks)), None):
        return declared
    if unmarked := re.match(rb"([^\0]\0){4}|(\0[^\0]){4}", start):
        return "utf-16-le" if unmarked[1] else "utf-16-be"
    sample = _lines_beyond_ascii(start, content)
    text = sample.decode(errors="surrogateescape")
    undecoded = len(UNDECODED.findall(text))
    decoded = len(text) - len(text.encode("ascii", "ignore")) - undecoded
    return UTF_8 if undecoded <= decoded else _code_page(sample)  # a few damaged bytes do not change the encoding


def read_text(path: Path, errors: str = "strict") -> str:
    content = path.read_bytes()
    return TextIOWrapper(BytesIO(content), encoding_of(BytesIO(content)), errors).read()


def is_guess(encoding: str) -> bool:
    return encoding in _CODE_PAGES


def _lines_beyond_ascii(chunk: bytes, rest: IO[bytes]) -> bytes:
    sample = b""
    for _ in range(_CHUNKS_SEARCHED):
        if not chunk.isascii():
            sample += b"".join(line for line in chunk.splitlines(keepends=True) if not line.isascii())
        if len(sample) >= _SAMPLE_BYTES or not (chunk := rest.read(_CHUNK_BYTES)):
            break
    return sample


def _code_page(sample: bytes) -> str:
    """The Latin code pages are hard to tell apart, so the commonest wins wherever it is plausible."""
    from charset_normalizer import from_bytes

    matches = from_bytes(sample, cp_isolation=_CODE_PAGES)
    best = matches[0].encoding if matches else _WESTERN
    could_be_western = any(_WESTERN in match.could_be_from_charset for match in matches)
    return _WESTERN if could_be_western and best != _TURKISH else best
