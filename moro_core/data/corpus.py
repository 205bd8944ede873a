"""All the samples of a run, split into training and validation, and the order in which they are trained."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moro_core.config.settings import DatasetSettings
from moro_core.data.places import samples_at
from moro_core.data.rows import Remarks, Skip
from moro_core.data.samples import Sample
from moro_core.data.survey import Survey
from moro_core.data.token_store import TokenStore
from moro_core.data.tokens import Encoded, Encoder
from moro_core.errors import BadInput
from moro_core.run.events import SampleTouched
from moro_core.run.ledger import Origin
from moro_core.run.progress import Progress
from moro_core.text import counted, listed

_SPLIT_STREAM, _TURNS_STREAM = 2**32 - 1, 2**32 - 2  # no epoch has these numbers
_PAIRS_NAMED, _MOST_UNEVEN = 20, 2
_HIDDEN = "the model's chat template leaves out the reasoning of earlier answers, or another part of one"


class Corpus:
    def __init__(self, store: TokenStore, survey: Survey, dataset: DatasetSettings, seed: int) -> None:
        self.store, self.target_tokens = store, store.rows["targets"] + store.rows["rejected_targets"]
        self.lengths = np.maximum(store.lengths, store.rows["rejected"])  # of a pair, with its longer answer
        self.largest_id, self.added_tokens = store.summary.largest_id, store.summary.added_tokens
        self.skips, self.remarks = survey.skips + store.summary.skips, survey.remarks + store.summary.remarks

        everything = np.arange(len(self.lengths))
        _, firsts, copies = np.unique(store.rows["digest"], return_index=True, return_counts=True)
        self.kept = np.sort(firsts) if dataset.deduplicate else everything
        self.repeats = len(everything) - len(firsts)
        self.validation = self._rows_of(survey.held_out)
        if dataset.validation_source and len(self.kept) and not len(self.validation):
            raise BadInput(f"{', '.join(survey.held_out)}: dataset.validation_source has no usable row of its own.")
        if not len(self.validation):
            without_twin = self.kept if dataset.deduplicate else np.sort(firsts[copies == 1])
            self.validation = self._drawn_from(
                without_twin, math.floor(dataset.validation_ratio * len(self.kept)), seed
            )
        self.training = np.setdiff1d(self.kept, self.validation)
        if not len(self.training) and len(self.validation):
            raise BadInput(f"{', '.join(dataset.source)}: there are no rows to train on.")
        if with_hidden := len(self._with_hidden_tokens()):
            self.remarks.append(f"In {counted(with_hidden, 'row')}, {_HIDDEN}")
        if same := [origin.brief for origin in store.summary.same_answers]:
            self.remarks.append(f"Nothing is learned where both answers are the same: {listed(same, _PAIRS_NAMED)}")
        self._seed, self._by_weight = seed, self._training_rows_by_weight(survey.weights)
        if survey.objective == "kto":
            self._remark_on_the_labels()
        if dataset.weights:
            parts = (f"{counted(len(rows), 'row')} x {weight:g}" for weight, rows in self._by_weight.items())
            samples = counted(self.order(1).samples_per_epoch, "sample")
            self.remarks.append(f"dataset.weights: an epoch trains {samples} ({', '.join(parts)})")

    @classmethod
    def read(cls, survey: Survey, dataset: DatasetSettings, tokenizer: Any, seed: int, progress: Progress) -> "Corpus":
        encoder = Encoder(tokenizer, train_on_prompt=dataset.train_on_prompt)

        def encoding(remarks: Remarks) -> Iterator[Encoded | Skip]:
            for done, row in enumerate(encoder.encode(survey.examples(dataset), remarks)):
                progress.advance(done, survey.usable)
                yield row

        key = survey.key(dataset), encoder.fingerprint, version("transformers"), version("tokenizers")
        return cls(TokenStore.cached(key, encoding, tokenizer.backend_tokenizer.to_str), survey, dataset, seed)

    def order(self, effective_batch: int) -> "SampleOrder":
        return SampleOrder(self._by_weight, self._seed, effective_batch)

    def sample(self, index: int) -> Sample:
        return self.store.sample(index)

    def origin(self, index: int) -> Origin:
        return self.store.origin(index)

    def locate(self, place: str) -> list[int]:
        """Return the samples at FILE:LINE, or raise `BadInput`."""
        return samples_at(place, self.store.rows, self.store.summary.files)

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(self.store.rows["digest"].tobytes()).hexdigest()

    @property
    def held_out_fingerprint(self) -> str:
        return hashlib.sha256(np.sort(self.store.rows["digest"][self.validation]).tobytes()).hexdigest()

    def left_out(self) -> Iterator[SampleTouched]:
        """Yield a ledger entry for each row, or part of one, that is missing from the start."""
        for index in np.setdiff1d(np.arange(len(self.lengths)), self.kept):
            tokens = int(self.lengths[index])
            yield self.origin(index).touched(0, "skip", "it repeats an earlier row", tokens, dropped=tokens)
        for skip in self.skips:
            yield skip.origin.touched(0, "skip", skip.reason, tokens=0, dropped=0)
        for index in self._with_hidden_tokens():
            hidden = int(self.store.rows["hidden"][index])
            tokens = int(self.lengths[index]) + hidden
            yield self.origin(index).touched(0, "truncate", _HIDDEN, tokens, dropped=hidden)

    def without_target_within(self, length: int) -> int:
        """Return how many training samples have nothing to learn in their first `length` tokens."""
        return int((self.store.rows["first_target"][self.training] >= length).sum())

    def length_at(self, percentile: float) -> int:
        """Return the length of a real training sample that this share of them do not exceed."""
        return int(np.percentile(self.lengths[self.training], percentile, method="inverted_cdf"))

    def _drawn_from(self, candidates: NDArray[np.intp], count: int, seed: int) -> NDArray[np.intp]:
        if len(candidates) < count:
            rows = f"{len(candidates):,} rows are held out for validation, not {count:,}"
            self.remarks.append(f"{rows}, since the others have duplicates. dataset.deduplicate would change that")
        return np.sort(_shuffled(candidates, seed, _SPLIT_STREAM)[:count])

    def _rows_of(self, files: list[str]) -> NDArray[np.intp]:
        if not files:
            return self.kept[:0]
        numbers = [number for number, file in enumerate(self.store.summary.files) if file in files]
        kept = self.store.rows[self.kept]
        is_held_out = np.isin(kept["file"], numbers)
        if leaked := int(np.isin(kept["digest"][is_held_out], kept["digest"][~is_held_out]).sum()):
            self.remarks.append(
                f"The training data also holds {counted(leaked, 'row')} of the validation data, which "
                "flatters the held-out loss. dataset.deduplicate leaves such rows out of the validation"
            )
        return self.kept[is_held_out]

    def _training_rows_by_weight(self, weights: dict[str, float]) -> dict[float, NDArray[np.intp]]:
        of_files = np.array([weights.get(file, 1.0) for file in self.store.summary.files])
        of_rows = of_files[self.store.rows["file"][self.training]]
        return {float(weight): self.training[of_rows == weight] for weight in np.unique(of_rows)}

    def _remark_on_the_labels(self) -> None:
        is_bad = self.store.rows["is_undesirable"]
        bad = round(sum(weight * int(is_bad[rows].sum()) for weight, rows in self._by_weight.items()))
        good = self.order(1).samples_per_epoch - bad
        if max(good, bad) > _MOST_UNEVEN * min(good, bad):
            self.remarks.append(
                f"An epoch has {good:,} good and {bad:,} bad answers, and KTO works best with about as many of each. "
                "Put them in two files, and even them out with dataset.weights"
            )

    def _with_hidden_tokens(self) -> NDArray[np.intp]:
        return self.kept[self.store.rows["hidden"][self.kept] > 0]


class SampleOrder:
    """A step's samples depend only on the data, the seed, the step and the effective batch."""

    def __init__(self, by_weight: Mapping[float, NDArray[np.intp]], seed: int, effective_batch: int) -> None:
        """An epoch trains each sample as often as its weight says. With a fraction, the samples take turns."""
        self._by_weight, self._seed, self._batch = by_weight, seed, effective_batch
        self._counts = {weight: max(1, round(weight * len(rows))) for weight, rows in by_weight.items()}
        self.samples_per_epoch = sum(self._counts.values())
        self.steps_per_epoch = math.ceil(self.samples_per_epoch / effective_batch)
        self._of_epoch = lru_cache(maxsize=2)(self._epoch)

    def at(self, step: int) -> list[int]:
        epoch, position = divmod(step - 1, self.steps_per_epoch)
        return [int(index) for index in self._of_epoch(epoch)[position * self._batch : (position + 1) * self._batch]]

    def last_of_the_first_epoch(self, count: int) -> list[int]:
        return list(dict.fromkeys(int(index) for index in self._of_epoch(0)[-count:]))

    def _epoch(self, epoch: int) -> NDArray[np.intp]:
        chosen = []
        for weight, rows in self._by_weight.items():
            times, extra = divmod(self._counts[weight], len(rows))
            chosen += [rows] * times
            if extra:
                turns = np.arange(epoch * extra, (epoch + 1) * extra)
                chosen.append(_shuffled(rows, self._seed, _TURNS_STREAM).take(turns % len(rows)))
        return _shuffled(np.concatenate(chosen), self._seed, epoch)


def _shuffled(indexes: NDArray[np.intp], seed: int, stream: int) -> NDArray[np.intp]:
    # The legacy generator is the one whose stream numpy keeps frozen, so an upgrade cannot reorder a resumed run.
    return np.random.RandomState([seed, stream]).permutation(indexes)
