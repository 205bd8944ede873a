"""A sample as text, in passages that are trained or not. Nothing here needs more than the cache and `tokenizers`."""

from contextlib import suppress
from functools import cached_property
from itertools import dropwhile, groupby
from operator import itemgetter
from pathlib import Path

import msgspec
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from moro_core.data.preview import preview
from moro_core.data.samples import Sample
from moro_core.data.token_store import TOKENIZER, TokenStore
from moro_core.run.directory import RunDirectory
from moro_core.run.events import SampleLoss
from moro_core.run.ledger import Origin
from moro_core.run.sample_losses import sources_of
from moro_core.run.state import RunState

_MOST_TOKENS = 4096


class Passage(msgspec.Struct):
    text: str
    trained: bool


def passages_of(sample: Sample, tokenizer: Tokenizer) -> list[Passage]:
    # One stream for all, since a token's text depends on those before it, and may be only a part of a character.
    stream = DecodeStream(skip_special_tokens=False)
    pieces = (stream.step(tokenizer, token) or "" for token in sample.ids.tolist())
    runs = groupby(zip(sample.targets.tolist(), pieces, strict=True), key=itemgetter(0))
    return [Passage("".join(piece for _, piece in run), trained) for trained, run in runs]


def _shortened(whole: Sample, tokenizer: Tokenizer) -> list[Passage]:
    if len(whole) <= _MOST_TOKENS:
        return passages_of(whole, tokenizer)
    half = _MOST_TOKENS // 2
    start, end = (Sample(whole.index, whole.ids[at], whole.targets[at]) for at in (slice(half), slice(-half, None)))
    gap = Passage(f" [... {len(whole) - _MOST_TOKENS:,} tokens ...] ", trained=False)
    return [*passages_of(start, tokenizer), gap, *passages_of(end, tokenizer)]


class SampleTexts:
    """A run's samples as its model has read them, for as long as their tokens are in the cache."""

    def __init__(self, run: RunDirectory, state: RunState) -> None:
        self._run, self._encoding = run, str(state.settings.get("dataset.encoding", "auto"))

    def in_the_file(self, loss: SampleLoss) -> str:
        return preview(Origin(*loss.place), self._encoding)

    def passages(self, loss: SampleLoss) -> list[Passage] | None:
        """Return a sample's text, without the middle if it is very long. None means that the cache has lost it."""
        if not self._opened:
            return None
        store, tokenizer = self._opened
        if loss.sample >= len(store.rows) or store.origin(loss.sample).line != loss.line:
            return None
        passages = _shortened(store.sample(loss.sample), tokenizer)
        if rejected := store.rejected(loss.sample):
            answer = dropwhile(lambda passage: not passage.trained, _shortened(rejected, tokenizer))
            passages += [Passage("\n[rejected answer:]\n", trained=False), *answer]
        if not store.is_desirable(loss.sample):
            passages.append(Passage("\n[labelled as a bad answer]", trained=False))
        return passages

    @cached_property
    def _opened(self) -> tuple[TokenStore, Tokenizer] | None:
        if folder := sources_of(self._run).tokens:
            with suppress(Exception):  # `tokenizers` raises nothing more exact
                return TokenStore.at(Path(folder)), Tokenizer.from_file(str(Path(folder, TOKENIZER)))
        return None
