"""A script's data as a stream, which may be unable to give the same samples again after a rollback."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from moro_core.data.rows import Origin
from moro_core.errors import BadInput
from moro_core.integrations.data_fingerprint import bytes_of
from moro_core.integrations.randomness import Randomness
from moro_core.run.journal import Journal

READ_ONCE = (
    "A rollback and each epoch read the dataset again, so one that can be read only once will not do. "
    "Use a list, or an IterableDataset whose __iter__ starts from the beginning each time."
)
_NONE_LEFT = object()


class Stream:
    def __init__(self, dataset: Iterable[Any], journal: Journal, randomness: Randomness) -> None:
        self._dataset, self._journal, self._randomness = dataset, journal, randomness
        self._checksums: dict[int, int] = {}  # of each step's batches

    def note_batches(self, step: int, batches: Sequence[Any]) -> None:
        """Put it in the ledger if a step that is trained again has other samples than the first time."""
        checksum = zlib.crc32(b"".join(bytes_of(batches)))
        if self._checksums.setdefault(step, checksum) != checksum:
            last = max(self._checksums)
            reason = f"the dataset gave other samples after the rollback, so those of steps {step} to {last} are lost"
            self._journal.emit(Origin(f"step {step}", 1, 1).touched(step, "skip", reason, tokens=1, dropped=0))
            self._checksums = {earlier: each for earlier, each in self._checksums.items() if earlier < step}
            self._checksums[step] = checksum

    def refuse_if_used_up(self) -> None:
        """Explain an empty loader, if a rollback has emptied it."""
        if self._journal.state.rewinds > 1:  # the start is the first
            before = self._randomness.now()
            first = next(iter(self._dataset), _NONE_LEFT)
            self._randomness.return_to(before)
            if first is _NONE_LEFT:
                raise BadInput(f"The dataset gives no more samples. {READ_ONCE}") from None
