"""Starting torch's store, on the one node that has its address."""

import errno
import ipaddress
import socket
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

from moro_core.config.layout import Layout
from moro_core.device.network import resolve
from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory

_NOT_FOR_US = {errno.EADDRNOTAVAIL, errno.EADDRINUSE}  # another machine's address; a store that is there already


class StoreHost:
    def __init__(self, run: RunDirectory, layout: Layout) -> None:
        self._run, self.layout = run, layout
        self._process: subprocess.Popen[bytes] | None = None
        self._family, self._address = resolve(layout.host)
        if ipaddress.ip_address(self._address).is_loopback and layout.host not in {self._address, "localhost"}:
            raise BadInput(
                f"--rdzv-endpoint: on this machine {layout.host} means {self._address}, which no other can reach. "
                "Give the address of its network interface."
            )
        self._listener = self._bind()
        if self._listener:
            self.layout = replace(layout, port=self._listener.getsockname()[1])

    def keep_up(self) -> None:
        """While the run has members. The store ends with the last of them, whichever node that is on."""
        if self._process and self._process.poll() is None:
            return
        with suppress(BadInput):
            self._listener = self._listener or self._bind()
        if listener := self._listener:
            arguments = [str(self._run.path), self._address, str(self.layout.port), str(listener.fileno())]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "moro_core", "store", "--", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            self.close()

    def close(self) -> None:
        if self._listener:
            self._listener.close()
        self._listener = None

    def _bind(self) -> socket.socket | None:
        try:
            return socket.create_server((self._address, self.layout.port), family=self._family, backlog=4096)
        except OSError as error:
            if error.errno in _NOT_FOR_US:
                return None
            raise BadInput(f"Cannot listen on {self.layout.endpoint}: {error.strerror}. Choose another.") from None
