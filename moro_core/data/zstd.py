"""The content of a zstd file, as a stream that can seek and that notices a missing end.

zstandard's own reader does neither: it takes a file that was cut short for a shorter file.
"""

import io
import sys
from collections.abc import Iterator
from typing import IO, Any

import zstandard

_LONGEST_WINDOW = 1 << 31  # that of `zstd --long=31`
_PACKED_BYTES_AT_ONCE = 1 << 10  # they unpack to 32 MB at most


def open_zstd(file: IO[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Unpacked(file))


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield the content of all the frames of a file, from its start."""
    file.seek(0)
    decompressor = zstandard.ZstdDecompressor(max_window_size=_LONGEST_WINDOW)
    frame = decompressor.decompressobj()
    while packed := frame.unused_data or file.read(_PACKED_BYTES_AT_ONCE):
        if frame.eof:
            frame = decompressor.decompressobj()
        if block := frame.decompress(packed):
            yield block
    if not frame.eof:
        raise EOFError("it ends in the middle of a zstd frame")


class _Unpacked(io.RawIOBase):
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._rewind()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        content = self._take(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Go to a position by unpacking all that comes before it, as gzip does."""
        if whence == io.SEEK_END:
            self._skip_to(sys.maxsize)
        target = offset if whence == io.SEEK_SET else self._position + offset
        if target < self._position:
            self._rewind()
        self._skip_to(target)
        return self._position

    def _rewind(self) -> None:
        self._blocks, self._block, self._position = _blocks(self._file), io.BytesIO(), 0

    def _skip_to(self, target: int) -> None:
        while self._position < target and self._take(target - self._position):
            pass

    def _take(self, at_most: int) -> bytes:
        if not (content := self._block.read(at_most)):
            self._block = io.BytesIO(next(self._blocks, b""))
            content = self._block.read(at_most)
        self._position += len(content)
        return content
