"""All the samples of a run, split into training and validation, and the order in which they are trained."""

import hashlib
import math
from array import array
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import DatasetSettings
from moro_core.data.examples import read_examples
from moro_core.data.records import BrokenRow, Origin
from moro_core.data.samples import Sample
from moro_core.data.survey import Survey
from moro_core.data.tokens import Encoded, Encoder
from moro_core.errors import BadInput

_SPLIT_STREAM = 2**32 - 1  # no epoch has this number


class Corpus:
    """Tokens lie end to end in flat arrays, at five bytes each."""

    def __init__(self, rows: Iterable[tuple[Origin, Encoded]], dataset: DatasetSettings, seed: int) -> None:
        ids, targets, digests, ends = bytearray(), bytearray(), bytearray(), array("q", [0])
        self._origins: list[Origin] = []
        for origin, (row_ids, row_targets) in rows:
            ids += row_ids.tobytes()
            targets += row_targets.tobytes()
            digests += hashlib.blake2b(row_ids.tobytes() + row_targets.tobytes(), digest_size=8).digest()
            ends.append(len(targets))
            self._origins.append(origin)
        self._ids, self._targets = np.frombuffer(ids, np.int32), np.frombuffer(targets, np.bool_)
        self._ends = np.array(ends)

        everything = np.arange(len(self._origins))
        _, firsts, copies = np.unique(np.frombuffer(digests, np.uint64), return_index=True, return_counts=True)
        kept = np.sort(firsts) if dataset.deduplicate else everything
        without_twin = kept if dataset.deduplicate else np.sort(firsts[copies == 1])
        held_out = math.floor(dataset.validation_ratio * len(kept))
        self.validation = np.sort(_shuffled(without_twin, seed, _SPLIT_STREAM)[:held_out])
        self.training = np.setdiff1d(kept, self.validation)
        self.duplicates = np.setdiff1d(everything, kept)

    @classmethod
    def read(
        cls, survey: Survey, dataset: DatasetSettings, encoder: Encoder, seed: int, on_row: Callable[[int], None]
    ) -> "Corpus":
        def rows() -> Iterable[tuple[Origin, Encoded]]:
            for done, example in enumerate(read_examples(survey.fingerprints, dataset)):
                if isinstance(example, BrokenRow):
                    raise BadInput(str(example))
                on_row(done)
                yield example.origin, encoder.encode(example)

        return cls(rows(), dataset, seed)

    def sample(self, index: int) -> Sample:
        tokens = slice(self._ends[index], self._ends[index + 1])
        return Sample(int(index), self._ids[tokens], self._targets[tokens])

    def origin(self, index: int) -> Origin:
        return self._origins[index]

    @property
    def largest_id(self) -> int:
        return int(self._ids.max())

    def without_target_within(self, length: int) -> int:
        """How many training samples have nothing to learn in their first `length` tokens."""
        return sum(not self.sample(index).targets[:length].any() for index in self.training)

    def length_at(self, percentile: float) -> int:
        """The length of a real training sample that this share of them do not exceed."""
        return int(np.percentile(np.diff(self._ends)[self.training], percentile, method="inverted_cdf"))


class SampleOrder:
    """A step's samples depend only on the data, the seed, the step and the effective batch."""

    def __init__(self, indexes: NDArray[np.intp], seed: int, effective_batch: int) -> None:
        self._indexes, self._seed, self._batch = indexes, seed, effective_batch
        self.steps_per_epoch = math.ceil(len(indexes) / effective_batch)
        self._epoch, self._order = -1, indexes

    def at(self, step: int) -> list[int]:
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, _shuffled(self._indexes, self._seed, epoch)
        return [int(index) for index in self._order[position * self._batch : (position + 1) * self._batch]]


def _shuffled(indexes: NDArray[np.intp], seed: int, stream: int) -> NDArray[np.intp]:
    # The legacy generator is the one whose stream numpy keeps frozen, so an upgrade cannot reorder a resumed run.
    return np.random.RandomState([seed, stream]).permutation(indexes)
