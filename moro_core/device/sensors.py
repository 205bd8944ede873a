"""The health of GPUs, through NVML, and of the host. What cannot be read is None, never zero."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pynvml

from moro_core.device.budget import MB
from moro_core.device.ram import Ram
from moro_core.device.xid import pci_address, xid_finding
from moro_core.run import events

_THROTTLE_REASONS = {
    pynvml.nvmlClocksThrottleReasonSwPowerCap: "power_cap",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "hardware_slowdown",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown: "warm",
    pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "overheated",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "power_brake",
}
_MOST_EVENTS_AT_ONCE = 100


@contextmanager
def nvml() -> Iterator[bool]:
    """Start NVML, and yield whether it works here. It counts its users, so this may be nested."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def find_card(uuid: str) -> Any | None:
    """Find a GPU by its UUID, since NVML and CUDA number them differently."""
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return None


def all_gpus() -> list[events.Gpu]:
    gpus, count = [], 0
    with suppress(pynvml.NVMLError):
        count = pynvml.nvmlDeviceGetCount()
    for index in range(count):
        try:
            gpus.append(GpuSensor(pynvml.nvmlDeviceGetHandleByIndex(index)).read())
        except pynvml.NVMLError_GpuIsLost:
            gpus.append(events.Gpu(name=f"GPU {index}", index=index, lost=True))
        except pynvml.NVMLError:  # such as one that this user may not see
            continue
    return gpus


def read_health(gpus: list[events.Gpu], folders: Iterable[Path]) -> events.Health:
    ram, free_mb = Ram().read(own_mb=0), []
    for folder in folders:
        with suppress(OSError):
            free_mb.append(round(shutil.disk_usage(folder).free / MB, 1))
    return events.Health(
        gpus=gpus,
        ram_total_mb=round(ram.total_mb),
        ram_available_mb=round(ram.total_mb - ram.others_mb),
        disk_free_mb=min(free_mb, default=None),
    )


class GpuSensor:
    def __init__(self, card: Any) -> None:
        self._card, self._lost, self._events = card, False, None
        pci = self._ask(pynvml.nvmlDeviceGetPciInfo)
        self.pci = None if pci is None else pci_address(pci.domain, pci.bus, pci.device)
        self._name, self._uuid = self._ask(pynvml.nvmlDeviceGetName), self._ask(pynvml.nvmlDeviceGetUUID)

    def read(self) -> events.Gpu:
        ask = self._ask
        memory = ask(pynvml.nvmlDeviceGetMemoryInfo, pynvml.nvmlMemory_v2)
        use = ask(pynvml.nvmlDeviceGetUtilizationRates)
        processes = ask(pynvml.nvmlDeviceGetComputeRunningProcesses)
        reasons = ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons)
        if reasons is None:  # drivers before 535 have only the older name
            reasons = ask(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        corrected, uncorrected = (
            ask(pynvml.nvmlDeviceGetTotalEccErrors, kind, pynvml.NVML_VOLATILE_ECC)
            for kind in (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED)
        )
        return events.Gpu(
            name=self._name or "GPU",
            index=ask(pynvml.nvmlDeviceGetIndex),
            uuid=self._uuid,
            pci=self.pci,
            total_mb=None if memory is None else round(memory.total / MB),
            used_mb=None if memory is None else round(memory.used / MB),
            processes=None if processes is None else {each.pid: _in(MB, each.usedGpuMemory) for each in processes},
            use_percent=None if use is None else use.gpu,
            power_w=_in(1000, ask(pynvml.nvmlDeviceGetPowerUsage)),
            power_limit_w=_in(1000, ask(pynvml.nvmlDeviceGetEnforcedPowerLimit)),
            temperature_c=ask(pynvml.nvmlDeviceGetTemperature, pynvml.NVML_TEMPERATURE_GPU),
            slowdown_c=ask(pynvml.nvmlDeviceGetTemperatureThreshold, pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN),
            throttled=None if reasons is None else [name for bit, name in _THROTTLE_REASONS.items() if reasons & bit],
            ecc_corrected=corrected,
            ecc_uncorrected=uncorrected,
            lost=self._lost,
        )

    def listen(self) -> None:
        """Listen for Xid events, which reach even a container that cannot read the kernel log."""
        with suppress(pynvml.NVMLError):
            self._events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(self._card, pynvml.nvmlEventTypeXidCriticalError, self._events)

    def new_findings(self) -> list[events.Finding]:
        findings: list[events.Finding] = []
        with suppress(pynvml.NVMLError):  # a timeout says that none is left
            while self._events is not None and len(findings) < _MOST_EVENTS_AT_ONCE:
                findings.append(xid_finding(pynvml.nvmlEventSetWait_v2(self._events, 1).eventData, self.pci or "?"))
        return findings

    def close(self) -> None:
        if self._events is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlEventSetFree(self._events)

    def _ask(self, query: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return query(self._card, *arguments)
        except pynvml.NVMLError_GpuIsLost:
            self._lost = True
        except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
            pass
        return None


def _in(unit: int, value: int | None) -> int | None:
    return None if value is None else round(value / unit)
