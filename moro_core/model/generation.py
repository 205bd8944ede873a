"""Greedy generation, with the stop tokens that the model was trained to write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from moro_core.device.errors import classify
from moro_core.gradients import distance
from moro_core.model.language_model import LanguageModel
from moro_core.model.vocabulary import Vocabulary

_PROBE, _LONGER_PROBE = [11, 12, 13], [21, 22, 23, 24, 25, 26, 27]
_ROUNDING = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}

ShouldContinue = Callable[[Tensor], bool]
"""Is given all new tokens so far, a row for each prompt, after each token. False cuts the answers short."""


class Completion(NamedTuple):
    """What a model has written after a prompt."""

    ids: list[int]  # without the stop token
    has_stopped: bool


class Generator:
    """Continues prompts with the likeliest token each time. The model's settings for sampling have no effect."""

    def __init__(self, model: LanguageModel, vocabulary: Vocabulary) -> None:
        self._model, self._tokenizer = model, vocabulary.tokenizer
        self._stop_ids = vocabulary.stop_ids_with(getattr(model.inner, "generation_config", None))

    def complete(
        self, prompts: Sequence[Sequence[int]], most_tokens: int, should_continue: ShouldContinue
    ) -> list[Completion]:
        if len(set(map(len, prompts))) > 1 and not self._ignores_padding:
            return [self.complete([prompt], most_tokens, should_continue)[0] for prompt in prompts]
        width = max(map(len, prompts))

        def is_over(ids: Tensor, _scores: Any, **_others: Any) -> Tensor:
            return torch.full((len(ids),), not should_continue(ids[:, width:]), device=ids.device)

        written = self._generate(prompts, most_tokens, stopping_criteria=transformers.StoppingCriteriaList([is_over]))
        return [self.up_to_the_stop(row) for row in written[:, width:].tolist()]

    def up_to_the_stop(self, ids: Sequence[int]) -> Completion:
        end = next((place for place, token in enumerate(ids) if token in self._stop_ids), len(ids))
        return Completion(list(ids[:end]), end < len(ids))

    def text(self, ids: Sequence[int]) -> str:
        """Return tokens as text. Special ones stay, since tool calls and reasoning are marked by them."""
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    @cached_property
    def _ignores_padding(self) -> bool:
        """Whether padding on the left leaves a prompt's logits as they are. Some recurrent models take it for text."""
        options = {"output_logits": True, "return_dict_in_generate": True}
        batches = ([_PROBE], [_PROBE, _LONGER_PROBE])
        try:
            alone, padded = (self._generate(batch, 1, **options).logits[0][0] for batch in batches)
        except RuntimeError as error:
            if classify(error) != "bug":
                raise
            return False  # its cache cannot take a mask
        return distance(padded, alone) <= _ROUNDING[self._model.dtype]

    @torch.no_grad()
    def _generate(self, prompts: Sequence[Sequence[int]], most_tokens: int, **options: Any) -> Any:
        width, pad, device = max(map(len, prompts)), self._stop_ids[0], self._model.device
        ids = torch.tensor([[pad] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        with self._ready_to_generate():
            return self._model.inner.generate(
                input_ids=ids, attention_mask=mask, max_new_tokens=most_tokens, synced_gpus=False, **options
            )

    @contextmanager
    def _ready_to_generate(self) -> Iterator[None]:
        model, own = self._model, self._model.inner.generation_config
        model.use_dropout(False)
        if model.packer:
            model.packer.leave()
        # `generate` fills in whatever it is not given from the model's settings, such as a repetition penalty.
        model.inner.generation_config = transformers.GenerationConfig(
            do_sample=False, use_cache=True, eos_token_id=self._stop_ids, pad_token_id=self._stop_ids[0]
        )
        try:
            with model.autocast():
                yield
        finally:
            model.inner.generation_config = own
