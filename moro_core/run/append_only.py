"""A file that is only added to, and that outlasts a full disk."""

import ctypes
import os
import shutil
from contextlib import suppress
from pathlib import Path

_KEEP_SIZE = 1
_fallocate = getattr(ctypes.CDLL(None), "fallocate", None)  # Python's own would make the file longer


class AppendOnlyFile:
    """A file with space reserved past its end.

    What still cannot be written is kept, and goes out with a later write.
    """

    def __init__(self, path: Path, reserve_bytes: int) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
        self._size = os.fstat(self._descriptor).st_size
        torn = self._size > 0 and os.pread(self._descriptor, 1, self._size - 1) != b"\n"
        self._unwritten = bytearray(b"\n" if torn else b"")
        self._reserve_bytes, self._renew_at = reserve_bytes, 0
        self.error: OSError | None = None  # why it is behind
        self.write(b"")

    def write(self, content: bytes) -> None:
        self._unwritten += content
        try:
            while self._unwritten:
                written = os.write(self._descriptor, self._unwritten)
                self._size += written
                del self._unwritten[:written]
            self.error = None
        except OSError as error:
            self.error = error
        if _fallocate and self._size >= self._renew_at:
            self._renew_at = self._size + self._reserve_bytes // 16
            _fallocate(self._descriptor, _KEEP_SIZE, ctypes.c_int64(self._size), ctypes.c_int64(self._reserve_bytes))

    def copy_to(self, path: Path) -> None:
        """Write all that it holds to a new file. That works even after it has been deleted."""
        with open(self._descriptor, "rb", closefd=False) as source, path.open("wb") as copy:
            source.seek(0)
            shutil.copyfileobj(source, copy)
            copy.write(self._unwritten)

    def sync(self) -> None:
        with suppress(OSError):
            os.fsync(self._descriptor)

    def close(self) -> None:
        self.write(b"")
        os.close(self._descriptor)
