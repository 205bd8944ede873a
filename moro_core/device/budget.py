"""How much memory a run may use."""

from dataclasses import dataclass

from moro_core.config.settings import MemorySettings
from moro_core.text import size

MB = 1024 * 1024


@dataclass(frozen=True)
class Reading:
    total_mb: float
    others_mb: float


@dataclass(frozen=True)
class Budget:
    reading: Reading
    declared_mb: float | None
    margin_mb: float

    @classmethod
    def of(cls, reading: Reading, settings: MemorySettings) -> "Budget":
        return cls(reading, settings.declared_mb, settings.safety_margin_mb)

    @property
    def usable_mb(self) -> float:
        available = self.reading.total_mb - self.reading.others_mb
        return max(0.0, min(self.declared_mb or available, available) - self.margin_mb)

    @property
    def allowed_mb(self) -> float:
        """What would be usable if no other process were there."""
        return min(self.declared_mb or self.reading.total_mb, self.reading.total_mb) - self.margin_mb

    def explain(self) -> str:
        available = self.reading.total_mb - self.reading.others_mb
        if self.declared_mb and self.declared_mb <= available:
            start = f"{size(self.declared_mb)} declared"
        else:
            start = f"{size(self.reading.total_mb)}, less {size(self.reading.others_mb)} held by other processes"
        return f"{size(self.usable_mb)} usable ({start}, less the margin of {size(self.margin_mb)})"
