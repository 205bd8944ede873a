"""Tokens whose embeddings the model has never trained, such as a chat template's in a base model.

An adapter cannot teach a model to write such a token, since the head does not tell it from the other unused ones. So
their rows in the embedding and the head are trained beside the adapter, as peft's trainable tokens.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor

from moro_core.model.adapter import LoraOptions
from moro_core.model.vocabulary import Vocabulary

# Unused rows shrink to zero or drift together. In SmolLM2 and Pythia they are within 0.03 of each other, as a share of
# the usual distance between rows, and trained ones at least 0.13 apart.
_INDISTINCT = 0.06
_ROWS_AT_ONCE = 2048


def make_room_for(vocabulary: Vocabulary, model: Any) -> None:
    """Lengthen the embedding and the head, if they have no spare rows for the tokens that were added."""
    if vocabulary.new_ids and vocabulary.new_ids[-1] >= len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(vocabulary.tokenizer), mean_resizing=False)


def untrained_tokens(model: Any, vocabulary: Vocabulary, used: Iterable[int]) -> tuple[list[int], list[int]]:
    """Return the tokens whose rows have to be trained, and those of them whose rows hold nothing yet."""
    tokens = sorted({*used, *vocabulary.new_ids})
    blank = set(vocabulary.new_ids)
    for layer in _matrices(model).values():
        blank |= _indistinct(layer.weight.detach(), tokens) if tokens else set()
    return sorted(blank.union(filter(vocabulary.is_new_to_the_model, tokens))), sorted(blank)


def with_token_rows(options: LoraOptions, model: Any, tokens: Sequence[int]) -> LoraOptions:
    """Return options that train these tokens' rows too, in each matrix that the adapter does not already change."""
    targets = options["target_modules"]
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, layer in model.named_modules() if layer in layers]
    if not tokens or options.get("ensure_weight_tying") or any(name.rpartition(".")[2] in targets for name in names):
        return options
    rows = {name: list(tokens) for name in _matrices(model) if name not in options.get("modules_to_save", ())}
    return options | {"trainable_token_indices": rows or None}


@torch.no_grad()
def start_rows(model: Any, vocabulary: Vocabulary, tokens: Sequence[int]) -> None:
    """Give blank rows that are trained a start: a stop token that of the end of a text, and others the average."""
    for layer in _trained_layers(model):
        matrix, end_of_text = layer.weight.detach(), vocabulary.stop_ids[0]
        known = matrix[: min([len(matrix), *vocabulary.new_ids])]
        average = torch.stack([rows.float().sum(0) for rows in known.split(_ROWS_AT_ONCE)]).sum(0) / len(known)
        for token in tokens:
            is_a_stop = token in vocabulary.stop_ids and end_of_text not in tokens
            if (row := _trained_row(layer, token)) is not None:
                row.copy_(matrix[end_of_text] if is_a_stop else average)


def left_frozen(model: Any, tokens: Sequence[int]) -> list[int]:
    """Return those of the tokens whose row in the head is not trained."""
    return [token for token in tokens if _trained_row(model.get_output_embeddings(), token) is None]


def _trained_layers(model: Any) -> list[Any]:
    return [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]


def _trained_row(layer: Any, token: int) -> Tensor | None:
    if not isinstance(layer, TrainableTokensWrapper):
        return layer.weight[token] if layer is not None and layer.weight.requires_grad else None
    [tokens], [rows] = layer.token_adapter.token_indices.values(), layer.token_adapter.trainable_tokens_delta.values()
    return rows[tokens.index(token)] if token in tokens else None


def _matrices(model: Any) -> dict[str, Any]:
    """Return the embedding by its name, and the head too unless they share a matrix."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = (embedding,) if head is None or head.weight is embedding.weight else (embedding, head)
    return {name: layer for name, layer in model.named_modules() if layer in layers}


def _indistinct(matrix: Tensor, tokens: list[int]) -> set[int]:
    """Return the tokens whose row is next to zero, or next to another row."""
    rows = matrix[tokens].float()
    distances = torch.cat([torch.cdist(rows, others.float()) for others in matrix.split(_ROWS_AT_ONCE)], dim=1)
    nearest = torch.minimum(distances.kthvalue(2).values, rows.norm(dim=1))  # the very nearest is the row itself
    are_indistinct = nearest <= _INDISTINCT * distances.median(dim=1).values
    return {token for token, is_indistinct in zip(tokens, are_indistinct.tolist(), strict=True) if is_indistinct}
