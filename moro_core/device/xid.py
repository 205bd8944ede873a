"""Xid errors, which NVIDIA's driver writes to the kernel log, and what each calls for.

The groups follow the immediate actions of NVIDIA's Xid catalogue. A code that is in neither is only recorded.
"""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from moro_core.run.events import Finding, Severity

_RESTART_THE_PROCESS = {
    *(8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 82, 83, 84, 85, 86, 88, 89, 94),
    *range(96, 106),
    *range(126, 136),
    139,
}
_RESET_OR_SERVICE_THE_GPU = {
    *(46, 48, 54, 62, 64, 74, 78, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158),
    *(171, 172),  # details of a 48
}
_NVLINK_5 = range(144, 151)  # the line itself says whether it is fatal
_RECOVERY_ACTION = 154  # the line names the action
_MEANINGS = {
    13: "a graphics engine exception",
    31: "a memory page fault",
    43: "a process stopped on the GPU",
    45: "clean-up after another fault",
    48: "an uncorrectable memory error",
    54: "auxiliary power is not connected",
    63: "a memory row will be remapped at the next reset",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "the GPU has fallen off the bus",
    92: "many corrected memory errors",
    94: "a contained memory error",
    95: "an uncontained memory error",
    109: "a context switch timed out",
    119: "the GPU's firmware does not answer",
    120: "an error in the GPU's firmware",
    140: "an unrecovered memory error",
}
ADVICE = {
    "info": "",
    "restart": " The process that it hit needs a restart.",
    "hardware": " The GPU needs a reset or service.",
}

_ADDRESS = r"(?P<domain>[0-9a-f]{4,8}):(?P<bus>[0-9a-f]{2}):(?P<device>[0-9a-f]{2})(?:\.\d)?"
_XID = re.compile(rf"NVRM: Xid \((?:PCI:)?{_ADDRESS}[^)]{{0,20}}\): (?P<code>\d{{1,4}})\b(?P<detail>.*)", re.I)
_SWITCH = re.compile(r"SXid \([^)]{1,40}\): (\d{1,6})")
_GPU_NAMED = re.compile(rf"NVRM: (?:The NVIDIA GPU|GPU(?: at)?) (?:PCI:)?{_ADDRESS}", re.I)
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_LINES_OF_A_MESSAGE = 3


def pci_address(domain: int, bus: int, device: int) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}"


def xid_finding(code: int, pci: str, detail: str = "") -> Finding:
    severity: Severity = "info"
    if code in _RESTART_THE_PROCESS:
        severity = "restart"
    elif (
        code in _RESET_OR_SERVICE_THE_GPU
        or (code in _NVLINK_5 and re.search(r"(?<![\w-])Fatal\b", detail))
        or (code == _RECOVERY_ACTION and re.search(r"to 0x\w+ \([^)]*(Reset|Reboot)", detail))
    ):
        severity = "hardware"
    meaning, pid = f": {_MEANINGS[code]}" if code in _MEANINGS else "", re.match(r", pid=(\d{1,9})\b", detail)
    message = f"Xid {code} on the GPU at {pci}{meaning}.{ADVICE[severity]}"
    return Finding(severity=severity, kind="xid", message=message, xid=code, pci=pci, pid=int(pid[1]) if pid else None)


@dataclass
class KernelLogParser:
    """Finds the driver's errors in the kernel log. It keeps some state, because one message runs over three lines."""

    _named: str = ""
    _lines_since_named: int = 0

    def findings(self, lines: Iterable[str]) -> Iterator[Finding]:
        for raw in lines:
            self._lines_since_named += 1
            if "NVRM" not in raw and "SXid" not in raw:
                continue
            line = " ".join(_COLOUR_CODE.sub("", raw).split())
            if named := _GPU_NAMED.search(line):
                self._named, self._lines_since_named = _address_in(named), 0
            if xid := _XID.search(line):
                yield xid_finding(int(xid["code"]), _address_in(xid), xid["detail"])
            elif switch := _SWITCH.search(line):
                yield Finding(severity="info", kind="sxid", message=f"An NVSwitch reported the error {switch[1]}.")
            elif "fallen off the bus" in line:
                pci = self._named if self._lines_since_named <= _LINES_OF_A_MESSAGE else ""
                message = f"The GPU {f'at {pci} ' if pci else ''}has fallen off the bus.{ADVICE['hardware']}"
                yield Finding(severity="hardware", kind="lost", message=message, pci=pci or None)


def _address_in(match: re.Match[str]) -> str:
    return pci_address(*(int(match[part], 16) for part in ("domain", "bus", "device")))


class KernelLog:
    """Raises `OSError` where the log may not be read, as in most containers."""

    def __init__(self, *, from_now: bool, path: str = "/dev/kmsg") -> None:
        self._descriptor, self._parser = os.open(path, os.O_RDONLY | os.O_NONBLOCK), KernelLogParser()
        if from_now:
            os.lseek(self._descriptor, 0, os.SEEK_END)

    def new_findings(self) -> list[Finding]:
        return list(self._parser.findings(self._new_lines()))

    def close(self) -> None:
        os.close(self._descriptor)

    def _new_lines(self) -> Iterator[str]:
        while True:
            try:
                record = os.read(self._descriptor, 16384)
            except BrokenPipeError:  # older records were overwritten before they were read
                continue
            except OSError:
                return
            if not record:
                return
            yield from record.decode(errors="replace").splitlines()
