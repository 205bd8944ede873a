"""Two things that transformers' causal language models do not all do: hide the future, and shift their labels."""

from typing import Any

import torch
from torch import Tensor

from moro_core.errors import BadInput
from moro_core.model.inputs import IGNORED
from moro_core.model.language_model import LanguageModel
from moro_core.model.loss import OwnLoss

_TOKENS = [[11, 12, 13, 14]]
_SEEN = 1e-3  # of the gradient that the earlier tokens get


def check_forward(model: LanguageModel, name: str, *, refuses: bool) -> None:
    """Run a few tokens, and give the model the labels that its loss expects.

    If it `refuses`, a model that sees later tokens is an error: it would learn to copy them, at a loss near zero.
    """
    embedded: list[Tensor] = []

    def note(_layer: Any, _inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    ids = torch.tensor(_TOKENS, device=model.device) % len(model.inner.get_input_embeddings().weight)
    only_the_first = torch.where(ids == ids[0, 0], ids, IGNORED)  # a loss that shifts its labels finds none
    model.use_dropout(False)
    with model.inner.get_input_embeddings().register_forward_hook(note), model.autocast(), torch.enable_grad():
        outputs = model.inner(
            input_ids=ids, attention_mask=torch.ones_like(ids), labels=only_the_first, use_cache=False
        )
    first_loss = torch.nn.functional.cross_entropy(outputs.logits[0, 0].float(), ids[0, 0])
    if outputs.loss is not None and torch.isclose(outputs.loss.float(), first_loss, rtol=0.02):
        model.criterion = OwnLoss(model.inner, shifts_labels=False)
    if not refuses or not embedded or embedded[0].shape[:2] != ids.shape:
        return
    [gradient] = torch.autograd.grad(outputs.logits[0, 1, ids[0, 2]], embedded[0])
    if gradient[0, 2:].float().norm() > _SEEN * gradient[0, :2].float().norm():
        raise BadInput(
            f"model.name: {name} lets each token see the later ones, so it cannot learn to predict them. "
            "Name a model that generates text."
        )
