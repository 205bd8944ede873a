"""Tokens whose embeddings the model has never trained, such as a chat template's in a base model.

An adapter cannot teach a model to write such a token, since the head does not tell it from the other unused ones. So
their rows in the embedding and the head are trained beside the adapter, as peft's trainable tokens.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor

from moro_core.data.tokens import AddedTokens
from moro_core.errors import BadInput
from moro_core.model.adapter import LoraOptions
from moro_core.model.vocabulary import Vocabulary
from moro_core.text import listed

# Unused rows shrink to zero or drift together. In SmolLM2 and Pythia they are within 0.03 of each other, as a share of
# the usual distance between rows, and trained ones at least 0.13 apart.
_INDISTINCT = 0.06
_ROWS_AT_ONCE, _TOKENS_AT_ONCE = 2048, 24
_WIDTH_WITHOUT_A_FACTOR, _LARGEST_FACTOR = 2**14, 30.0


class Untrained(NamedTuple):
    """The tokens that a model has yet to learn."""

    to_train: list[int]  # the blank ones, and those of a borrowed chat template
    blank_in_the_embedding: set[int]
    blank_in_the_head: set[int]


def make_room_for(vocabulary: Vocabulary, model: Any) -> None:
    """Lengthen the embedding and the head, if they have no spare rows for the tokens that were added.

    The new rows are the average, as when the adapter is loaded: not all are saved, such as Gemma 4's for each layer.
    """
    if not vocabulary.new_ids or vocabulary.new_ids[-1] < len(model.get_input_embeddings().weight):
        return
    shapes = {name: weight.shape for name, weight in model.named_parameters()}
    model.resize_token_embeddings(len(vocabulary.tokenizer), mean_resizing=False)  # or it takes their covariance too
    for name, weight in model.named_parameters():
        if (before := shapes.get(name, weight.shape)) != weight.shape:
            weight.data[before[0] :] = _average(weight.data[: before[0]])


def untrained_tokens(model: Any, vocabulary: Vocabulary, used: AddedTokens) -> Untrained:
    """Find the data's untrained tokens. The head matters only for targets, and the embedding only for inputs."""
    embedding, head, new = model.get_input_embeddings(), model.get_output_embeddings(), set(vocabulary.new_ids)
    if head is None or head.weight is embedding.weight:
        in_the_embedding = in_the_head = new | _indistinct(embedding.weight, (used.inputs | used.targets) - new)
    else:
        in_the_embedding = new | _indistinct(embedding.weight, used.inputs - new)
        in_the_head = new | _indistinct(head.weight, used.targets - new)
    borrowed = filter(vocabulary.is_new_to_the_model, used.inputs | used.targets)
    return Untrained(sorted({*in_the_embedding, *in_the_head, *borrowed}), in_the_embedding, in_the_head)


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
def initialize_rows(model: Any, vocabulary: Vocabulary, untrained: Untrained) -> None:
    """Give blank rows that are trained a start: a stop token that of the end of a text, and others the average."""
    for layer, blank in (
        (model.get_input_embeddings(), untrained.blank_in_the_embedding),
        (model.get_output_embeddings(), untrained.blank_in_the_head),
    ):
        if layer is None or not blank:
            continue
        matrix, end_of_text = layer.weight.detach(), vocabulary.stop_ids[0]
        average = _average(matrix[: min([len(matrix), *vocabulary.new_ids])])
        for token in blank:
            is_a_stop = token in vocabulary.stop_ids and end_of_text not in blank
            if (row := _trained_row(layer, token)) is not None:
                row.copy_(matrix[end_of_text] if is_a_stop else average)


def learning_rate_factor(name: str, weight: Tensor) -> float:
    """Return by how much a weight's learning rate is raised, which is only for the rows of untrained tokens.

    At LoRA's learning rate they would hardly move in a short run.
    A step changes a logit in proportion to a row's width.
    """
    if "trainable_tokens_delta" not in name:
        return 1.0
    return min(max(1.0, _WIDTH_WITHOUT_A_FACTOR / weight.shape[1]), _LARGEST_FACTOR)


def report_on(untrained: Untrained, model: Any, vocabulary: Vocabulary) -> tuple[list[str], list[str]]:
    """Return notices and warnings on the untrained tokens. An added token that stays frozen is an error."""

    def names(tokens: list[int]) -> str:
        return listed(vocabulary.tokenizer.convert_ids_to_tokens(tokens))

    frozen = [token for token in untrained.to_train if _trained_row(model.get_output_embeddings(), token) is None]
    fix = "start a new adapter, without adapter.start_from, and with no embedding or head in adapter.target_modules"
    notices, warnings = [], []
    if new := [token for token in frozen if token in vocabulary.new_ids]:
        raise BadInput(f"This adapter cannot train the embeddings of the added tokens {names(new)}: {fix}.")
    if stuck := [token for token in frozen if token in untrained.blank_in_the_embedding | untrained.blank_in_the_head]:
        warnings.append(
            f"{names(stuck)}: the model has untrained embeddings for these, so it may never learn to write them, "
            f"or to stop. To train them, {fix}"
        )
    if trained := sorted(set(untrained.to_train) - set(frozen)):
        notices.append(f"The untrained embeddings of {names(trained)} are trained too")
    return notices, warnings


def _average(matrix: Tensor) -> Tensor:
    return torch.stack([rows.float().sum(0) for rows in matrix.split(_ROWS_AT_ONCE)]).sum(0) / len(matrix)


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


@torch.no_grad()
def _indistinct(matrix: Tensor, tokens: set[int]) -> set[int]:
    """Return the tokens whose row is next to zero, or next to another row."""
    found, ordered = set[int](), sorted(tokens)
    for start in range(0, len(ordered), _TOKENS_AT_ONCE):
        rows = matrix[some := ordered[start : start + _TOKENS_AT_ONCE]].float()
        distances = torch.cat([torch.cdist(rows, others.float()) for others in matrix.split(_ROWS_AT_ONCE)], dim=1)
        nearest = torch.minimum(distances.kthvalue(2).values, rows.norm(dim=1))  # the very nearest is the row itself
        found.update(compress(some, (nearest <= _INDISTINCT * distances.median(dim=1).values).tolist()))
    return found
