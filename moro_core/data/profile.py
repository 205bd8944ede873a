"""What a corpus holds, for a person to check before training."""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from moro_core.data.corpus import Corpus
from moro_core.data.passages import Passage, passages_of
from moro_core.data.survey import Survey
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin
from moro_core.text import counted

_BARS = 10


class Shown(msgspec.Struct):
    file: str
    line: int
    row: int | None
    tokens: int
    target_tokens: int
    passages: list[Passage]
    rejected: list[Passage] | None = None  # of a pair, with the prompt
    label: bool | None = None  # for KTO


class Skipped(msgspec.Struct):
    file: str
    line: int
    row: int | None
    reason: str
    broken: bool


class Bar(msgspec.Struct):
    up_to: int
    samples: int


class Profile(msgspec.Struct):
    """What `moro data --json` prints. A field may be added, but never renamed or removed."""

    files: list[str]
    containers: dict[str, int]
    shapes: dict[str, int]
    model: str | None  # None: a token is a byte
    rows: int
    samples: int
    validation_samples: int
    skipped: int
    duplicates: int
    tokens: int
    target_tokens: int
    lengths: dict[str, int]
    max_seq_length: int | None
    over_length: int
    histogram: list[Bar]
    skips: list[Skipped]
    remarks: list[str]
    sample: Shown


def profile(data: Survey, corpus: Corpus, tokenizer: Any, model: str | None, limit: int | None, shown: int) -> Profile:
    lengths = corpus.lengths[corpus.kept]
    if shown > len(lengths):
        raise BadInput(f"--sample {shown}: the data has {counted(len(lengths), 'sample')}.")
    ranks = {"shortest": 0, "median": 50, "p95": 95, "longest": 100}
    return Profile(
        files=list(data.fingerprints),
        containers=data.containers,
        shapes=data.shapes,
        model=model,
        rows=data.rows,
        samples=len(lengths),
        validation_samples=len(corpus.validation),
        skipped=data.rows - len(lengths),
        duplicates=corpus.repeats,
        tokens=int((corpus.store.lengths + corpus.store.rows["rejected"])[corpus.kept].sum()),
        target_tokens=int(corpus.target_tokens[corpus.kept].sum()),
        lengths={name: int(np.percentile(lengths, rank, method="inverted_cdf")) for name, rank in ranks.items()},
        max_seq_length=limit,
        over_length=int((lengths > limit).sum()) if limit else 0,
        histogram=_histogram(lengths),
        skips=[Skipped(*_place(skip.origin), skip.reason, skip.broken) for skip in corpus.skips],
        remarks=corpus.remarks,
        sample=_shown(corpus, int(corpus.kept[shown - 1]), tokenizer, has_labels=data.objective == "kto"),
    )


def _place(origin: Origin) -> tuple[str, int, int | None]:
    return origin.file, origin.line, origin.row


def _histogram(lengths: NDArray[np.int64]) -> list[Bar]:
    """Count the lengths in bins of equal ratio, since they have a long tail."""
    edges = np.unique(np.geomspace(lengths.min(), lengths.max(), _BARS + 1)[1:].round().astype(np.int64))
    counts = np.bincount(np.searchsorted(edges, lengths), minlength=len(edges))
    return [Bar(int(edge), int(count)) for edge, count in zip(edges, counts, strict=True)]


def _shown(corpus: Corpus, index: int, tokenizer: Any, *, has_labels: bool) -> Shown:
    chosen, rejected, backend = corpus.sample(index), corpus.store.rejected(index), tokenizer.backend_tokenizer
    return Shown(
        *_place(corpus.origin(index)),
        tokens=len(chosen) + len(rejected or ()),
        target_tokens=int(corpus.target_tokens[index]),
        passages=passages_of(chosen, backend),
        rejected=passages_of(rejected, backend) if rejected else None,
        label=corpus.store.is_desirable(index) if has_labels else None,
    )
