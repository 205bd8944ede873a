"""Checksums, locks, and writing so that a crash leaves the old content or the new."""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `path` once it is whole and on disk."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for written in (*partial.rglob("*"), partial):
            sync(written)
        replace_folder(partial, path)
        sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def replace_folder(new: Path, path: Path) -> None:
    """Put `new` at `path`. What was there is deleted only after that has worked, and is put back if it has not."""
    if not path.exists():
        new.rename(path)
        return
    old = path.with_name(f".{path.name}.replaced{PARTIAL_SUFFIX}")
    shutil.rmtree(old, ignore_errors=True)
    path.rename(old)
    try:
        new.rename(path)
    except BaseException:
        old.rename(path)
        raise
    shutil.rmtree(old, ignore_errors=True)


def follow_the_umask(path: Path) -> None:
    """Give a file the mode of any other new one. safetensors writes for its owner's eyes only."""
    probe = path.with_name(f".{path.name}.mode")
    probe.touch()
    shutil.copymode(probe, path)
    probe.unlink()


def remove_folder(path: Path) -> None:
    """Remove a folder. It is renamed first, so that a crash never leaves half of it under its real name."""
    if path.exists():
        doomed = path.with_name(f".{path.name}.removed{PARTIAL_SUFFIX}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed), ignore_errors=True)


def set_aside(paths: Iterable[Path], parent: Path) -> Path | None:
    """Move what exists of `paths` into a new folder under `parent/earlier`, and return that folder."""
    present = [path for path in paths if path.exists()]
    if not present:
        return None
    archive = next(folder for number in count(1) if not (folder := parent / "earlier" / f"{number:03}").exists())
    archive.mkdir(parents=True)
    for path in present:
        path.rename(archive / path.name)
    return archive


class FollowedFolder:
    """A folder that is found again after a move, and is never mistaken for a new one of the same name."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        self._identity = os.fstat(self._descriptor)
        self.inode = self._identity.st_ino

    def find(self) -> Path | None:
        """Return where the folder is now, or None if it has been deleted."""
        if not self._is_at(self._path):
            with suppress(OSError):
                if self._is_at(moved := Path(f"/proc/self/fd/{self._descriptor}").readlink()):
                    self._path = moved
                    return moved
            return None
        return self._path

    def close(self) -> None:
        os.close(self._descriptor)

    def _is_at(self, path: Path) -> bool:
        try:
            return os.path.samestat(path.stat(), self._identity)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # a failing disk is no sign that it has gone
            return True


def try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_locked(path: Path) -> bool:
    """Return whether a process holds a file's lock.

    Asking takes a shared lock, so viewers need no write access and never mistake each other for the holder.
    """
    try:
        with path.open() as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False
