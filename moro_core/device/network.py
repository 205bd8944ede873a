"""This machine's way to the other workers, and how well it carries."""

import socket
from contextlib import suppress
from pathlib import Path

import psutil

from moro_core.errors import BadInput
from moro_core.run.events import Link


def resolve(host: str) -> tuple[socket.AddressFamily, str]:
    try:
        family, *_, address = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError):
        raise BadInput(f"--rdzv-endpoint: this machine does not know the name {host}. Give its address.") from None
    return family, str(address[0])


def address_toward(host: str, port: int) -> str:
    family, address = resolve(host)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, port))  # only asks for the route
        return str(probe.getsockname()[0])


class LinkSensor:
    def __init__(self, address: str) -> None:
        addresses = psutil.net_if_addrs().items()
        self.interface = next((name for name, own in addresses if address in (each.address for each in own)), "")
        self._at_first = self._drops(), _retransmits()

    def read(self) -> Link | None:
        if not self.interface:
            return None
        drops, retransmits = (
            None if now is None or then is None else max(0, now - then)
            for now, then in zip((self._drops(), _retransmits()), self._at_first, strict=True)
        )
        up = False
        with suppress(OSError, KeyError):
            up = psutil.net_if_stats()[self.interface].isup
        return Link(interface=self.interface, up=up, drops=drops, retransmits=retransmits)

    def _drops(self) -> int | None:
        with suppress(OSError, KeyError):
            counts = psutil.net_io_counters(pernic=True)[self.interface]
            return int(counts.dropin + counts.dropout + counts.errin + counts.errout)
        return None


def _retransmits() -> int | None:
    with suppress(OSError, ValueError):
        lines = Path("/proc/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("RetransSegs")])
    return None
