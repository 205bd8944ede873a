"""NVML without a GPU: the real bindings' signatures, structures and error classes, over a card that a test controls."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml

MB = 2**20


@dataclass
class Card:
    """Set a value to None for one that the card does not support."""

    index: int = 0
    used_mb: int = 300
    temperature: int | None = 60
    reasons: int | None = 0
    corrected: int | None = 0
    uncorrected: int | None = 0
    capability: tuple[int, int] = (8, 9)
    error: int | None = None  # that every query raises
    xids: list[int] = field(default_factory=list)

    @property
    def uuid(self):
        return f"GPU-{self.index}"


def fake_nvml(monkeypatch, *cards, drivers_cuda=13000):
    def fake(name, behaviour):
        monkeypatch.setattr(pynvml, name, create_autospec(getattr(pynvml, name), side_effect=behaviour))

    def query(name, answer):
        def ask(card, *arguments, **options):
            if card.error or (value := answer(card, *arguments, **options)) is None:
                raise pynvml.NVMLError(card.error or pynvml.NVML_ERROR_NOT_SUPPORTED)
            return value

        fake(f"nvmlDeviceGet{name}", ask)

    def next_event(listened, _timeout):
        for card in listened.cards:
            if card.xids:
                return pynvml.c_nvmlEventData_t(
                    eventType=pynvml.nvmlEventTypeXidCriticalError, eventData=card.xids.pop(0)
                )
        raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)

    for name in ("nvmlInit", "nvmlShutdown", "nvmlEventSetFree"):
        fake(name, lambda *_: None)
    fake("nvmlDeviceGetCount", lambda: len(cards))
    fake("nvmlDeviceGetHandleByIndex", cards.__getitem__)
    fake("nvmlDeviceGetHandleByUUID", {card.uuid: card for card in cards}.__getitem__)
    fake("nvmlEventSetCreate", lambda: SimpleNamespace(cards=[]))
    fake("nvmlDeviceRegisterEvents", lambda card, _types, listened: listened.cards.append(card))
    fake("nvmlEventSetWait_v2", next_event)
    fake("nvmlSystemGetCudaDriverVersion_v2", lambda: drivers_cuda)
    query("CudaComputeCapability", lambda card: card.capability)
    query("Name", lambda _: "RTX 4080")
    query("UUID", lambda card: card.uuid)
    query("Index", lambda card: card.index)
    query("PciInfo", lambda card: pynvml.nvmlPciInfo_t(domain=0, bus=0xB0 + card.index, device=0))
    query("MemoryInfo", lambda card, version: pynvml.c_nvmlMemory_v2_t(total=16376 * MB, used=card.used_mb * MB))
    query("UtilizationRates", lambda _: pynvml.c_nvmlUtilization_t(gpu=96))
    query(
        "ComputeRunningProcesses",
        lambda _: [SimpleNamespace(pid=7, usedGpuMemory=200 * MB), SimpleNamespace(pid=8, usedGpuMemory=None)],
    )
    query("PowerUsage", lambda _: 250_400)
    query("EnforcedPowerLimit", lambda _: 320_000)
    query("Temperature", lambda card, _sensor: card.temperature)
    query("TemperatureThreshold", lambda _card, _which: 95)
    query("CurrentClocksEventReasons", lambda card: card.reasons)
    query("CurrentClocksThrottleReasons", lambda card: card.reasons)
    query("TotalEccErrors", lambda card, kind, _counter: (card.corrected, card.uncorrected)[kind])
