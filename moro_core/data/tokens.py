"""Examples to tokens, with the tokens to be learned marked."""

import hashlib
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moro_core.data.examples import Conversation, Example, Gap
from moro_core.data.rendering import Renderer
from moro_core.data.rendering.reasoning import split_off_reasoning
from moro_core.data.rendering.search import Rendering
from moro_core.data.rows import Remarks, Skip, Unusable, Unwanted
from moro_core.errors import BadInput
from moro_core.run.ledger import Origin

_CHARACTERS_AT_ONCE = 1 << 17
Spans = list[tuple[int, int]]


@dataclass
class AddedTokens:
    """Those of a tokenizer's added tokens, such as a chat template's tags, that occur in some rows."""

    inputs: set[int] = field(default_factory=set)
    targets: set[int] = field(default_factory=set)


@dataclass(frozen=True)
class Encoded:
    origin: Origin
    ids: NDArray[np.int32]
    targets: NDArray[np.bool_]
    added_tokens: AddedTokens
    hidden_tokens: int  # of text that the chat template does not show
    last_answer: int  # where it begins; 0 in plain text
    rejected: "Encoded | None" = None
    is_desirable: bool = True


class Encoder:
    def __init__(self, tokenizer: Any, *, train_on_prompt: bool = False) -> None:
        if tokenizer.eos_token_id is None or not tokenizer.is_fast:
            raise BadInput("model.name: moro needs a tokenizer with an end-of-text token and a tokenizer.json.")
        self._tokenizer, self._renderer, self._train_on_prompt = tokenizer, Renderer(tokenizer), train_on_prompt
        self._begin, self._end = tokenizer.bos_token_id, tokenizer.eos_token_id
        added = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._added_ids = set(added)
        self._special = re.compile("|".join(re.escape(each.content) for each in added.values() if each.special) or "$^")
        tokenizer.backend_tokenizer.no_padding()  # tokenizer.json may have switched these on
        tokenizer.backend_tokenizer.no_truncation()

    @property
    def fingerprint(self) -> str:
        tokenizer = self._tokenizer
        parts = (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, tokenizer.special_tokens_map)
        return hashlib.sha256(repr((parts, self._train_on_prompt)).encode()).hexdigest()

    def encode(self, examples: Iterable[Example], remarks: Remarks) -> Iterator[Encoded | Skip]:
        """Tokenize examples a batch at a time, which the tokenizer spreads over the cores."""
        batch: list[tuple[Example, list[Rendering]]] = []
        characters = 0
        for example in examples:
            try:
                renderings = [self._render(each, remarks) for each in (example, example.rejected) if each]
            except Unusable as reason:
                yield reason.at(example.origin)
                continue
            if batch and (characters > _CHARACTERS_AT_ONCE or renderings[0].templated != batch[0][1][0].templated):
                yield from self._encode(batch)
                batch, characters = [], 0
            batch.append((example, renderings))
            characters += sum(len(each.text) for each in renderings)
        if batch:
            yield from self._encode(batch)

    def _render(self, example: Example, remarks: Remarks) -> Rendering:
        rendering = self._renderer.render(example)
        for remark in rendering.remarks:
            remarks.add(example.origin, remark)
        turns = example.turns if isinstance(example, Conversation) and rendering.templated else ()
        texts = (text for turn in turns for text in split_off_reasoning(turn.content, None))
        if token := next(filter(None, map(self._special.search, texts)), None):
            remarks.add(example.origin, f"a message holds {token[0]}, which the model reads as its special token")
        return rendering

    def _encode(self, batch: list[tuple[Example, list[Rendering]]]) -> Iterator[Encoded | Skip]:
        texts, is_templated = [each.text for _, renderings in batch for each in renderings], batch[0][1][0].templated
        encodings = iter(self._tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=not is_templated))
        for example, renderings in batch:
            own = [(rendering, next(encodings)) for rendering in renderings]
            try:
                first, *rejected = (self._encoded(example, *each) for each in own)
            except Unusable as reason:
                yield reason.at(example.origin)
            else:
                yield replace(first, rejected=rejected[0]) if rejected else first

    def _encoded(self, example: Example, rendering: Rendering, encoding: Any) -> Encoded:
        ids, targets, last_answer = self._mark(rendering, encoding.ids, encoding.offsets)
        dropped, backend = "".join(rendering.dropped), self._tokenizer.backend_tokenizer
        hidden_tokens = len(backend.encode(dropped, add_special_tokens=False)) if dropped else 0
        if isinstance(example, Gap):
            targets[:] = False
        added = AddedTokens(*(self._added_ids.intersection(each.tolist()) for each in (ids[:-1], ids[targets])))
        return Encoded(example.origin, ids, targets, added, hidden_tokens, last_answer, None, example.is_desirable)

    def _mark(
        self, rendering: Rendering, ids: list[int], spans: Spans
    ) -> tuple[NDArray[np.int32], NDArray[np.bool_], int]:
        """Return the tokens up to the last answer's stop, which of them are targets, and where that answer begins."""
        if len(ids) > 1 and ids[0] == ids[1] == self._begin:
            ids, spans = ids[1:], spans[1:]
        written = len(ids)
        while written and spans[written - 1] == (0, 0):  # an end token that the tokenizer has added
            written -= 1

        targets = np.zeros(len(ids) + 1, dtype=np.bool_)  # one more, for an end token that may be missing
        first = end = 0
        for first_character, end_character in rendering.answers:
            first = bisect_right(spans, first_character, hi=written, key=itemgetter(1))
            if first >= (end := bisect_left(spans, end_character, hi=written, key=itemgetter(0))):
                raise Unusable("the model's tokenizer makes no token of this text.")
            targets[first:end] = True
        if not end:
            raise Unwanted("the model's chat template shows nothing of its answers.")

        # What follows the last answer cannot affect the loss.
        ids = ids[:end] if rendering.is_stopped or ids[end - 1] == self._end else [*ids[:end], self._end]
        targets = targets[: len(ids)] | self._train_on_prompt
        targets[0], targets[-1] = False, len(ids) > 1
        return np.array(ids, dtype=np.int32), targets, first if first_character else 0
