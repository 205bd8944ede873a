"""Examples to tokens, with the tokens to be learned marked."""

import os
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from moro_core.data.examples import Conversation, Example, Text
from moro_core.errors import BadInput
from moro_core.text import first_line

Encoded = tuple[NDArray[np.int32], NDArray[np.bool_]]


@dataclass(frozen=True)
class _Rendering:
    text: str
    answers: list[tuple[int, int]]  # spans of characters
    templated: bool = False  # the chat template has placed the special tokens


class Encoder:
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.eos_token_id is None or not tokenizer.is_fast:
            raise BadInput("model.name: moro needs a tokenizer with an end-of-text token and a tokenizer.json.")
        self._tokenizer = tokenizer
        self._marker = f"moro{uuid.uuid4().hex}"
        added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.content.strip()}
        self._control_tokens = added | set(tokenizer.all_special_ids)

    def encode(self, example: Example) -> Encoded:
        rendering = self._render(example)
        encoding = self._tokenizer(
            rendering.text,
            add_special_tokens=not rendering.templated,
            return_offsets_mapping=True,
            return_attention_mask=False,
            verbose=False,
        )
        ids, spans = encoding["input_ids"], np.array(encoding["offset_mapping"]).reshape(-1, 2)
        if len(ids) > 1 and ids[0] == ids[1] == self._tokenizer.bos_token_id:
            ids, spans = ids[1:], spans[1:]

        targets = np.zeros(len(ids) + 1, dtype=np.bool_)  # one more, for an end token that may be missing
        end, stopped = 0, False
        for first_character, end_character in rendering.answers:
            inside = np.flatnonzero((spans[:, 1] > first_character) & (spans[:, 0] < end_character))
            if not len(inside):
                raise BadInput(f"{example.origin}: the model's tokenizer makes no token of this text.")
            end, stopped = self._through_stop_token(rendering.text, ids, spans, int(inside[-1]) + 1)
            targets[inside[0] : end] = True

        # What follows the last answer cannot affect the loss.
        ids = ids[:end] if stopped else [*ids[:end], self._tokenizer.eos_token_id]
        targets = targets[: len(ids)]
        targets[0], targets[-1] = False, len(ids) > 1
        return np.array(ids, dtype=np.int32), targets

    def _through_stop_token(self, text: str, ids: list[int], spans: NDArray[Any], end: int) -> tuple[int, bool]:
        """Where an answer that ends before token `end` really ends, and whether a stop token closes it."""
        if ids[end - 1] == self._tokenizer.eos_token_id:
            return end, True
        for position in range(end, len(ids)):
            if ids[position] in self._control_tokens:
                return position + 1, True
            if text[spans[position, 0] : spans[position, 1]].strip():
                break
        return end, False

    def _render(self, example: Example) -> _Rendering:
        if isinstance(example, Text):
            return _Rendering(example.text, [(0, len(example.text))])
        return self._with_template(example) if self._tokenizer.chat_template else self._without_template(example)

    def _with_template(self, conversation: Conversation) -> _Rendering:
        """Render once, with a marker after each answer: in some templates a prefix renders differently."""
        messages, answers = [], []
        for turn in conversation.turns:
            content = turn.content
            if turn.role == "assistant":
                answers.append(content.rstrip())
                content = answers[-1] + self._marker + content[len(answers[-1]) :]
            messages.append({"role": turn.role, "content": content})
        try:
            parts = self._tokenizer.apply_chat_template(messages, tokenize=False).split(self._marker)
        except Exception as error:  # a template is a program, and may raise anything
            raise BadInput(
                f"{conversation.origin}: the model's chat template refuses it: {first_line(error)}"
            ) from None
        if len(parts) != len(answers) + 1:
            raise BadInput(f"{conversation.origin}: the model's chat template does not show each answer exactly once.")

        spans, end = [], 0
        for part, answer in zip(parts, answers, strict=False):
            end += len(part)
            # A template may trim an answer's start.
            shown = os.path.commonprefix([part[::-1], answer[::-1]])  # noqa: RUF071 (text, not paths)
            spans.append((end - len(shown), end))
        return _Rendering("".join(parts), spans, templated=True)

    def _without_template(self, conversation: Conversation) -> _Rendering:
        text, spans = "", []
        for turn in conversation.turns:
            content = turn.content if conversation.is_pair else f" {turn.content}"
            if text and not text[-1].isspace() and not (conversation.is_pair and content[0].isspace()):
                text += "\n"
            if not conversation.is_pair:
                text += f"{turn.role.capitalize()}:"
            if turn.role == "assistant":
                spans.append((len(text), len(text) + len(content)))
                content += self._tokenizer.eos_token
            text += content
        return _Rendering(text, spans)
