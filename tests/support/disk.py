"""A small disk that can really fill."""

import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


@contextmanager
def small_disk(mount, megabytes):
    """A tmpfs in a private namespace, reached through the process that holds it."""
    mount.mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m disk "$0" && echo mounted && read -r _'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, mount]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        yield Path(f"/proc/{holder.pid}/root{mount}")


def fill(disk):
    with (disk / "ballast").open("ab", buffering=0) as ballast, suppress(OSError):
        while True:
            ballast.write(bytes(1 << 20))  # a short write takes the last pages


def free(disk):
    (disk / "ballast").unlink(missing_ok=True)
