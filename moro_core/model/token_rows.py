"""An embedding or a head with a few trained rows, without the copy of the whole matrix that peft makes in each call."""

from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn


def avoid_copies_of_the_embedding(model: nn.Module) -> None:
    """Give peft's layers for trainable tokens a forward that touches only those rows. The model must not move later."""
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            [tokens], [rows] = layer.token_indices.values(), layer.trainable_tokens_delta.values()
            compute = _embed if isinstance(layer.base_layer, nn.Embedding) else _logits
            layer.forward = partial(compute, layer, torch.tensor(tokens, device=rows.device), rows)


def _embed(layer: Any, tokens: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
    frozen, is_token, scale = layer.base_layer(ids), ids[..., None] == tokens, layer._get_embed_scale()
    trained = nn.functional.embedding(is_token.byte().argmax(-1), rows).to(frozen.dtype)
    trained = trained if scale is None else trained * scale.to(frozen.dtype)
    return torch.where(is_token.any(-1, keepdim=True), trained, frozen)


def _logits(layer: Any, tokens: Tensor, rows: Tensor, hidden: Tensor) -> Tensor:
    logits: Tensor = layer.base_layer(hidden)
    bias = None if layer.base_layer.bias is None else layer.base_layer.bias[tokens]
    return logits.index_copy(-1, tokens, nn.functional.linear(hidden, rows, bias).to(logits.dtype))
