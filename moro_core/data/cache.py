"""Results of reading the data, kept between runs. It is only a cache: whatever is missing or damaged is made again."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from moro_core.files import PARTIAL_SUFFIX, replace_folder

_DAY = 24 * 3600
_KEPT_UNUSED_SECONDS = 30 * _DAY


@cache
def reader_version() -> str:
    """Return a checksum of the code that reads data, so that no change to it is served a stale result."""
    sources = [*sorted(Path(__file__).parent.rglob("*.py")), Path(__file__).parents[1] / "charsets.py"]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


def entry(kind: str, *key: object) -> Path:
    digest = hashlib.sha256(ascii((reader_version(), key)).encode()).hexdigest()[:32]
    folder = user_cache_path("moro") / "data" / f"{kind}-{digest}"
    with suppress(OSError):
        os.utime(folder)
    return folder


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that becomes the entry. Several processes may fill the same entry at once."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    _prune(folder.parent)
    draft = Path(tempfile.mkdtemp(PARTIAL_SUFFIX, ".", folder.parent))  # for its owner's eyes only
    try:
        yield draft
        with suppress(OSError):  # another process was faster
            replace_folder(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _prune(home: Path) -> None:
    for folder in home.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > (
                _DAY if folder.suffix == PARTIAL_SUFFIX else _KEPT_UNUSED_SECONDS
            ):
                shutil.rmtree(folder)
