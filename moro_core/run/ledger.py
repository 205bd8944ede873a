"""What healing has cost the data."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import PurePath

import msgspec

from moro_core.run.events import Action, SampleTouched
from moro_core.text import counted, position


class Origin(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Where a sample is in the user's files."""

    file: str
    line: int
    row: int | None = None  # in a JSON array, whose rows may share a line, or in a file without lines

    def __str__(self) -> str:
        return f"{self.file}, {position(self.line, self.row)}"

    @property
    def brief(self) -> str:
        return f"{PurePath(self.file).name} {position(self.line, self.row)}"

    def file_and_line(self, files: Collection[str]) -> str:
        """Return FILE:LINE as `moro ctl exclude` takes it, with as much of the path as tells it from other files."""
        parts, others = PurePath(self.file).parts, [PurePath(each).parts for each in files if each != self.file]
        ends = (parts[-count:] for count in range(1, len(parts) + 1))
        file = PurePath(*next((end for end in ends if all(each[-len(end) :] != end for each in others)), parts))
        may_share_its_line = self.row is not None and (self.row != self.line or self.line == 1)
        return f"{file}:{self.line}:{self.row}" if may_share_its_line else f"{file}:{self.line}"

    def touched(
        self, step: int, action: Action, reason: str, tokens: int, *, dropped: int, clamp_length: int | None = None
    ) -> SampleTouched:
        """Return the ledger's entry for this sample."""
        return SampleTouched(
            step=step,
            action=action,
            file=self.file,
            line=self.line,
            row=self.row,
            reason=reason,
            tokens=tokens,
            clamp_length=clamp_length,
            tokens_dropped=dropped,
        )


@dataclass
class DataLoss:
    """The touched samples of the steps that were kept. A sample counts once; its tokens count in every epoch."""

    entries: list[SampleTouched] = field(default_factory=list)
    tokens_dropped: int = 0
    excluded: set[int] = field(default_factory=set)  # the numbers of those that the user has taken out
    _clamped: set[tuple[str, int, int | None]] = field(default_factory=set)
    _skipped: set[tuple[str, int, int | None]] = field(default_factory=set)

    @property
    def samples_clamped(self) -> int:
        return len(self._clamped)

    @property
    def samples_skipped(self) -> int:
        return len(self._skipped)

    def add(self, entry: SampleTouched) -> None:
        self.entries.append(entry)
        self.tokens_dropped += entry.tokens_dropped
        (self._skipped if entry.action == "skip" else self._clamped).add(entry.place)
        if entry.excluded_sample is not None:
            self.excluded.add(entry.excluded_sample)

    def has_clamped(self, entry: SampleTouched) -> bool:
        return entry.place in self._clamped

    def up_to(self, step: int) -> "DataLoss":
        kept = DataLoss()
        for entry in self.entries:
            if entry.step <= step:
                kept.add(entry)
        return kept

    def summary(self) -> str:
        if not self.entries:
            return "0 data loss"
        parts = [
            f"{counted(count, 'sample')} {what}"
            for count, what in ((self.samples_clamped, "clamped"), (self.samples_skipped, "skipped"))
            if count
        ]
        if self.tokens_dropped:
            return f"{', '.join(parts)}, {counted(self.tokens_dropped, 'token')} dropped"
        if self.samples_skipped:
            return ", ".join(parts)
        return f"{', '.join(parts)} (every target token trained, some with less context)"
